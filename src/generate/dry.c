#include "generate/dry.h"

#include "base/text.h"

#include <math.h>

enum { LONGEST_WINDOW = 16384, MAX_BREAKERS = 64, LONGEST_BREAKER = 64 };

typedef enum TokenKind { KIND_UNKNOWN, KIND_PLAIN, KIND_BREAKER } TokenKind;

struct Dry {
    double multiplier, base;
    size_t allowed_length, window, n_logits;
    const gander_tokenizer *tokenizer;
    Text breakers[MAX_BREAKERS];
    size_t n_breakers;

    /* The window is the `count` tokens from `newest` on, latest first. It slides down through an
     * array of twice its size, and is moved back up when it reaches the start. */
    int32_t *tokens;
    size_t newest, count;
    size_t since_breaker;       /* How many tokens have come after the latest breaker. */
    char tail[LONGEST_BREAKER]; /* The text's last bytes, since a breaker may span tokens. */

    uint16_t *matches; /* [window]: how many of the latest tokens also came that far back. */
    uint16_t *longest; /* [n_logits]: the longest run that each token extends, plus one. */
    uint8_t *kinds;    /* [n_logits]: a TokenKind. */
};

static gander_status check_breakers(const gander_sampling *s, gander_error *err)
{
    if (s->n_dry_breakers && !s->dry_breakers)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_dry_breakers is set, but dry_breakers is NULL");
    if (s->n_dry_breakers > MAX_BREAKERS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "there are %zu DRY breakers; give at most %d",
                    s->n_dry_breakers, MAX_BREAKERS);
    for (size_t i = 0; i < s->n_dry_breakers; i++)
        if (!s->dry_breakers[i] || !*s->dry_breakers[i] ||
            strlen(s->dry_breakers[i]) > LONGEST_BREAKER)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "a DRY breaker must have from 1 to %d bytes",
                        LONGEST_BREAKER);
    return GANDER_OK;
}

static bool copy_breakers(Dry *d, const gander_sampling *s, Arena *arena)
{
    static const char *const usual[] = {"\n", ":", "\"", "*"};
    const char *const *given = s->dry_breakers ? s->dry_breakers : usual;
    d->n_breakers = s->dry_breakers ? s->n_dry_breakers : COUNT_OF(usual);
    for (size_t i = 0; i < d->n_breakers; i++) {
        size_t length = strlen(given[i]);
        d->breakers[i] = (Text){arena_string(arena, given[i], length), length};
        if (!d->breakers[i].bytes)
            return false;
    }
    return true;
}

gander_status dry_create(const gander_sampling *settings, size_t n_logits,
                         const gander_tokenizer *tokenizer, Arena *arena, Dry **out,
                         gander_error *err)
{
    *out = NULL;
    TRY(check_breakers(settings, err));
    if (settings->dry_multiplier == 0 || settings->dry_base < 1 || settings->dry_last_n == 0)
        return GANDER_OK;
    Dry *d = arena_alloc(arena, 1, sizeof *d);
    if (!d)
        return FAIL_MEMORY(err);
    size_t window = settings->dry_last_n < 0
                        ? LONGEST_WINDOW
                        : min_size((size_t)settings->dry_last_n, LONGEST_WINDOW);
    *d = (Dry){
        .multiplier = settings->dry_multiplier,
        .base = settings->dry_base,
        .allowed_length = (size_t)settings->dry_allowed_length,
        .window = window,
        .n_logits = n_logits,
        .tokenizer = tokenizer,
        .newest = 2 * window,
    };
    d->tokens = arena_alloc(arena, 2 * window, sizeof *d->tokens);
    d->matches = arena_alloc(arena, window, sizeof *d->matches);
    d->longest = arena_alloc(arena, n_logits, sizeof *d->longest);
    d->kinds = arena_alloc(arena, n_logits, sizeof *d->kinds);
    if (!d->tokens || !d->matches || !d->longest || !d->kinds ||
        (tokenizer && !copy_breakers(d, settings, arena)))
        return FAIL_MEMORY(err);
    *out = d;
    return GANDER_OK;
}

static Text token_text(const Dry *d, int32_t token)
{
    Text text = text_of("");
    if (d->n_breakers)
        text.bytes = gander_token_bytes(d->tokenizer, token, &text.length);
    return text;
}

/* Appends the token's bytes to the tail, and returns whether a breaker ends among them. */
static bool completes_breaker(Dry *d, int32_t token)
{
    Text text = token_text(d, token), tail = {d->tail, LONGEST_BREAKER};
    bool found = false;
    for (size_t at = 0; at < text.length; at++) {
        memmove(d->tail, d->tail + 1, LONGEST_BREAKER - 1);
        d->tail[LONGEST_BREAKER - 1] = text.bytes[at];
        for (const Text *b = d->breakers; !found && b < d->breakers + d->n_breakers; b++)
            found = b->bytes[b->length - 1] == text.bytes[at] &&
                    text_equals(text_from(tail, tail.length - b->length), *b);
    }
    return found;
}

void dry_add(Dry *d, const int32_t *tokens, size_t n_tokens)
{
    for (size_t i = n_tokens - min_size(n_tokens, d->window); i < n_tokens; i++) {
        if (tokens[i] < 0 || (size_t)tokens[i] >= d->n_logits)
            continue;
        if (d->newest == 0) {
            memcpy(d->tokens + d->window, d->tokens, d->window * sizeof *d->tokens);
            d->newest = d->window;
        }
        d->tokens[--d->newest] = tokens[i];
        d->count = min_size(d->count + 1, d->window);
        d->since_breaker = completes_breaker(d, tokens[i]) ? 0 : d->since_breaker + 1;
    }
}

static bool holds_breaker(Dry *d, int32_t token)
{
    if (d->kinds[token] == KIND_UNKNOWN) {
        Text text = token_text(d, token);
        d->kinds[token] = KIND_PLAIN;
        for (size_t i = 0; text.length && i < d->n_breakers; i++)
            if (text_search(text, d->breakers[i]))
                d->kinds[token] = KIND_BREAKER;
    }
    return d->kinds[token] == KIND_BREAKER;
}

/* The Z-algorithm. The match that reaches furthest, from `start` to `end`, is a copy of the latest
 * tokens, so the matches within it begin as those already found did. */
static void find_matches(Dry *d, const int32_t *text)
{
    for (size_t back = 1, start = 0, end = 0; back < d->count; back++) {
        size_t length = back < end ? min_size(d->matches[back - start], end - back) : 0;
        while (back + length < d->count && text[length] == text[back + length])
            length++;
        d->matches[back] = (uint16_t)length;
        if (back + length > end) {
            start = back;
            end = back + length;
        }
    }
}

void dry_penalize(Dry *d, float *scores)
{
    if (d->since_breaker < d->allowed_length)
        return;
    const int32_t *text = d->tokens + d->newest;
    find_matches(d, text);
    for (size_t back = 1; back < d->count; back++) {
        size_t length = min_size(d->matches[back], d->since_breaker);
        uint16_t *longest = &d->longest[text[back - 1]]; /* That token came after the match. */
        if (length >= d->allowed_length && length >= *longest)
            *longest = (uint16_t)(length + 1);
    }
    for (size_t back = 1; back < d->count; back++) {
        int32_t token = text[back - 1];
        if (d->longest[token] && !holds_breaker(d, token)) {
            double excess = (double)(d->longest[token] - 1u - d->allowed_length);
            /* A finite penalty leaves a token to choose, if a grammar allows no other. */
            scores[token] -= (float)fmin(d->multiplier * pow(d->base, excess), 1e30);
        }
        d->longest[token] = 0;
    }
}
