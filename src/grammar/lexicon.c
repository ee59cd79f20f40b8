#include "grammar/lexicon.h"

#include "runtime/model.h"
#include "text/tokenizer.h"

#include <stdatomic.h>

/* A node of a trie. Its descendants follow it, so a walk reads memory in order. */
typedef struct Twig {
    uint32_t end;   /* Of its descendants. */
    int32_t token;  /* That ends here, or -1. */
    uint16_t depth; /* The bytes before this one. */
    uint8_t byte;
} Twig;

enum { LONGEST_TOKEN = 1024 }; /* Longer ones are left out. */

/* One block, released with free(). */
struct Lexicon {
    const gander_model *model;
    int32_t *signals; /* The special tokens, and those that end a text. */
    size_t n_signals, n_twigs;
    Twig twigs[];
};

static Text token_text(const gander_model *model, int32_t token)
{
    Text text;
    text.bytes = gander_token_bytes(model->tokenizer, token, &text.length);
    return text;
}

static bool is_signal(const gander_model *model, int32_t token)
{
    return tokenizer_is_special(model->tokenizer, token) || model_is_end(model, token);
}

typedef struct Word {
    Text text;
    int32_t token;
} Word;

static int by_text(const void *first, const void *second)
{
    const Word *a = first, *b = second;
    int order = text_compare(a->text, b->text);
    return order ? order : b->token - a->token;
}

/* The twigs that a word has from the one before. The last is its own, even if the two are equal. */
static size_t n_shared(const Word *words, size_t i)
{
    size_t n = 0, most = i ? min_size(words[i - 1].text.length, words[i].text.length - 1) : 0;
    while (n < most && words[i - 1].text.bytes[n] == words[i].text.bytes[n])
        n++;
    return n;
}

static void grow_twigs(Lexicon *lexicon, const Word *words, size_t n_words)
{
    uint32_t branch[LONGEST_TOKEN] = {0}, count = 0;
    for (size_t i = 0; i < n_words; i++) {
        Text text = words[i].text;
        for (size_t depth = n_shared(words, i); depth < text.length; depth++) {
            branch[depth] = count;
            lexicon->twigs[count++] = (Twig){0, -1, (uint16_t)depth, (uint8_t)text.bytes[depth]};
        }
        lexicon->twigs[count - 1].token = words[i].token;
        for (size_t depth = 0; depth < text.length; depth++)
            lexicon->twigs[branch[depth]].end = count;
    }
}

static Lexicon *build(const gander_model *model, Word *words)
{
    size_t n_words = 0, n_signals = 0, n_twigs = 0;
    for (int32_t token = 0; (size_t)token < model->info.vocabulary; token++) {
        Text text = token_text(model, token);
        if (is_signal(model, token))
            n_signals++;
        else if (text.length && text.length <= LONGEST_TOKEN)
            words[n_words++] = (Word){text, token};
    }
    qsort(words, n_words, sizeof *words, by_text);
    for (size_t i = 0; i < n_words; i++)
        n_twigs += words[i].text.length - n_shared(words, i);
    Lexicon *lexicon =
        mem_alloc(1, sizeof *lexicon + n_twigs * sizeof(Twig) + n_signals * sizeof(int32_t));
    if (!lexicon)
        return NULL;
    *lexicon = (Lexicon){model, (int32_t *)(lexicon->twigs + n_twigs), .n_twigs = n_twigs};
    grow_twigs(lexicon, words, n_words);
    for (int32_t token = 0; (size_t)token < model->info.vocabulary; token++)
        if (is_signal(model, token))
            lexicon->signals[lexicon->n_signals++] = token;
    return lexicon;
}

gander_status lexicon_of(const gander_model *model, const Lexicon **out, gander_error *err)
{
    Lexicon *_Atomic *kept = &((gander_model *)model)->lexicon;
    if ((*out = atomic_load(kept)))
        return GANDER_OK;
    Word *words = mem_alloc(model->info.vocabulary, sizeof *words);
    Lexicon *lexicon = words ? build(model, words) : NULL, *none = NULL;
    free(words);
    if (!lexicon)
        return FAIL_MEMORY(err);
    if (!atomic_compare_exchange_strong(kept, &none, lexicon))
        free(lexicon); /* Another thread was quicker. */
    *out = atomic_load(kept);
    return GANDER_OK;
}

bool lexicon_read(const Lexicon *lexicon, Reader *reader, Bookmark *at, int32_t token)
{
    Text text = token_text(lexicon->model, token);
    bool is_special = tokenizer_is_special(lexicon->model->tokenizer, token);
    Bookmark after = *at;
    /* Asking the tables first saves time where a special token cannot be. */
    if (!text.length || !matcher_step(&reader->matcher, at->position, (uint8_t)text.bytes[0]) ||
        !reader_read(reader, &after, text, is_special) || !reader_can_go_on(reader, after))
        return false;
    *at = after;
    return true;
}

bool lexicon_allow(const Lexicon *lexicon, Reader *reader, Bookmark at, bool *allowed)
{
    size_t n_logits = lexicon->model->info.vocabulary;
    memset(allowed, false, n_logits);
    Position before[LONGEST_TOKEN + 1] = {at.position};
    for (size_t i = 0; i < lexicon->n_twigs;) {
        Twig twig = lexicon->twigs[i];
        Position after = matcher_step(&reader->matcher, before[twig.depth], twig.byte);
        if (!after) {
            i = twig.end;
            continue;
        }
        before[twig.depth + 1] = after;
        if (twig.token >= 0)
            allowed[twig.token] = true;
        i++;
    }
    for (size_t i = 0; i < lexicon->n_signals; i++) {
        int32_t token = lexicon->signals[i];
        Bookmark tried = at;
        allowed[token] = model_is_end(lexicon->model, token)
                             ? matcher_set(&reader->matcher, at.position)->is_complete
                             : lexicon_read(lexicon, reader, &tried, token);
    }
    return memchr(allowed, true, n_logits);
}

/* The best way found to spell a text up to some byte. */
typedef struct Split {
    size_t n_tokens, start;
    int32_t token; /* The last, which begins at `start`. */
} Split;

static void offer(Split *splits, size_t start, size_t end, int32_t token)
{
    if (!splits[end].n_tokens || splits[start].n_tokens + 1 < splits[end].n_tokens)
        splits[end] = (Split){splits[start].n_tokens + 1, start, token};
}

static void offer_words(const Lexicon *lexicon, Text text, size_t start, Split *splits)
{
    for (size_t i = 0, depth = 0; i < lexicon->n_twigs;) {
        Twig twig = lexicon->twigs[i];
        size_t at = start + twig.depth;
        if (twig.depth + 1u < depth)
            break;
        if (at >= text.length || twig.byte != (uint8_t)text.bytes[at]) {
            i = twig.end;
            continue;
        }
        if (twig.token >= 0)
            offer(splits, start, at + 1, twig.token);
        depth = twig.depth + 1u;
        i++;
    }
}

/* A special token will do if it leads where its spelling does. */
static void offer_signals(const Lexicon *lexicon, Reader *reader, Bookmark at, Text text,
                          size_t start, Split *splits)
{
    for (size_t i = 0; i < lexicon->n_signals; i++) {
        int32_t token = lexicon->signals[i];
        Text spelling = token_text(lexicon->model, token);
        Bookmark special = at, plain = at;
        if (spelling.length && text_starts_with(text_from(text, start), spelling) &&
            !model_is_end(lexicon->model, token) &&
            lexicon_read(lexicon, reader, &special, token) &&
            reader_read(reader, &plain, spelling, false) && plain.position == special.position)
            offer(splits, start, start + spelling.length, token);
    }
}

static bool spell(const Lexicon *lexicon, Reader *reader, Bookmark at, Text text, Split *splits,
                  IdList *tokens)
{
    for (size_t start = 0; start < text.length; start++) {
        Position next = matcher_step(&reader->matcher, at.position, (uint8_t)text.bytes[start]);
        if (start == 0 || splits[start].n_tokens) {
            offer_words(lexicon, text, start, splits);
            if (matcher_set(&reader->matcher, next)->marks & MARK_MARKUP)
                offer_signals(lexicon, reader, at, text, start, splits);
        }
        reader_read(reader, &at, text_slice(text, start, start + 1), false);
    }
    for (size_t end = text.length; end > 0; end = splits[end].start) {
        if (!splits[end].n_tokens)
            return false;
        if (id_list_append(tokens, splits[end].token, NULL))
            reader->matcher.is_out_of_memory = true;
    }
    return true;
}

bool lexicon_complete(const Lexicon *lexicon, Reader *reader, Bookmark at, size_t most,
                      IdList *tokens)
{
    tokens->count = 0;
    TextBuffer text = {0};
    bool found = reader_complete(reader, at, min_size(most, UNBOUNDED) * LONGEST_TOKEN, &text);
    Split *splits = mem_alloc(text.length + 1, sizeof *splits);
    if (text.failed || !splits)
        reader->matcher.is_out_of_memory = true;
    else if (found)
        found = spell(lexicon, reader, at, text_buffer_view(&text), splits, tokens);
    free(splits);
    free(text.bytes);
    return found && tokens->count <= most;
}
