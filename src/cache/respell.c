/* Matching on text. A model may sample other tokens than the tokenizer makes of the same text. */
#include "cache/cache.h"
#include "text/tokenizer.h"

/* A prompt as symbols, which are its bytes. A special token is one symbol, which no text matches.
 */
typedef struct Spelling {
    const gander_tokenizer *tokenizer;
    int32_t *symbols;
    size_t
        *tokens_before; /* At each boundary between tokens, how many lie before it; elsewhere 0. */
    size_t length;
} Spelling;

/* Empty for a token that is a symbol by itself. */
static Text bytes_of(const gander_tokenizer *tokenizer, int32_t token)
{
    Text text;
    text.bytes = gander_token_bytes(tokenizer, token, &text.length);
    text.length = tokenizer_is_special(tokenizer, token) ? 0 : text.length;
    return text;
}

static int32_t symbol_of(Text text, int32_t token, size_t index)
{
    return text.length ? (uint8_t)text.bytes[index] : -1 - token;
}

static bool spell(Spelling *s, const int32_t *tokens, size_t n_tokens)
{
    size_t length = 0;
    for (size_t i = 0; i < n_tokens; i++)
        length += max_size(bytes_of(s->tokenizer, tokens[i]).length, 1);
    s->symbols = mem_alloc(length, sizeof *s->symbols);
    s->tokens_before = mem_alloc(length + 1, sizeof *s->tokens_before);
    if (!s->symbols || !s->tokens_before)
        return false;
    for (size_t i = 0; i < n_tokens; i++) {
        Text text = bytes_of(s->tokenizer, tokens[i]);
        for (size_t j = 0; j < max_size(text.length, 1); j++)
            s->symbols[s->length++] = symbol_of(text, tokens[i], j);
        s->tokens_before[s->length] = i + 1;
    }
    return true;
}

static bool follow(const Spelling *s, int32_t token, size_t *at)
{
    Text text = bytes_of(s->tokenizer, token);
    for (size_t j = 0; j < max_size(text.length, 1); j++, ++*at)
        if (*at == s->length || s->symbols[*at] != symbol_of(text, token, j))
            return false;
    return true;
}

/* The first `depth` tokens on the path to `node` have the same text as the prompt's first
 * `replaced` tokens. */
typedef struct Match {
    const Node *node;
    size_t depth, replaced;
} Match;

static Match longest_match(const Node *root, const Spelling *s, size_t to_beat)
{
    Match best = {.replaced = to_beat};
    bool whole = true;
    for (Node *node = root->child; node; node = tree_next(root, node, whole)) {
        node->spelled = node->parent->spelled;
        size_t i = 0;
        for (; i < node->length && follow(s, node->tokens[i], &node->spelled); i++)
            if (s->tokens_before[node->spelled] > best.replaced)
                best = (Match){node, node->parent->depth + i + 1, s->tokens_before[node->spelled]};
        whole = i == node->length;
    }
    return best;
}

gander_status cache_respell(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens,
                            IdList *out, size_t *replaced, gander_error *err)
{
    size_t matched;
    tree_match(&cache->tree, salt, tokens, n_tokens, &matched);
    Spelling spelling = {cache->model->tokenizer};
    bool is_spelled = spell(&spelling, tokens, n_tokens);
    Match match =
        is_spelled ? longest_match(tree_root(&cache->tree, salt), &spelling, matched) : (Match){0};
    free(spelling.symbols);
    free(spelling.tokens_before);
    if (!match.node)
        return is_spelled ? GANDER_OK : FAIL_MEMORY(err);
    size_t rest = n_tokens - match.replaced;
    if (!RESERVE(out->ids, out->capacity, match.depth + rest))
        return FAIL_MEMORY(err);
    for (const Node *node = match.node; node->parent; node = node->parent)
        memcpy(out->ids + node->parent->depth, node->tokens,
               (min_size(node->depth, match.depth) - node->parent->depth) * sizeof *out->ids);
    memcpy(out->ids + match.depth, tokens + match.replaced, rest * sizeof *tokens);
    out->count = match.depth + rest;
    *replaced = match.replaced;
    return GANDER_OK;
}
