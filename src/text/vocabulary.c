#include "text/vocabulary.h"

#include <inttypes.h>

static gander_status store(Vocabulary *vocabulary, Text text, StoredText *out, gander_error *err)
{
    if (text.length > MAX_TOKEN_LENGTH || vocabulary->store.length > INT32_MAX)
        return FAIL_MISWRITTEN(err, "the token \"%.*s\" is too long", TEXT_SHOWN(text));
    *out = (StoredText){(uint32_t)vocabulary->store.length, (uint32_t)text.length};
    text_buffer_append(&vocabulary->store, text);
    return text_buffer_status(&vocabulary->store, err);
}

static Text stored(const Vocabulary *vocabulary, StoredText text)
{
    return text_slice(text_buffer_view(&vocabulary->store), text.start, text.start + text.length);
}

gander_status vocabulary_set(Vocabulary *vocabulary, int64_t id, TokenKind kind, Text text,
                             gander_error *err)
{
    if (id < 0 || id >= MAX_TOKENS)
        return FAIL_MISWRITTEN(err, "the token \"%.*s\" has no id from 0 to %d", TEXT_SHOWN(text),
                               MAX_TOKENS - 1);
    if (!RESERVE(vocabulary->tokens, vocabulary->capacity, (size_t)id + 1))
        return FAIL_MEMORY(err);
    while (vocabulary->count <= (size_t)id)
        vocabulary->tokens[vocabulary->count++] = (Token){.kind = TOKEN_PADDING};
    vocabulary->tokens[id].kind = kind;
    vocabulary->longest_text = max_size(vocabulary->longest_text, text.length);
    return store(vocabulary, text, &vocabulary->tokens[id].text, err);
}

gander_status vocabulary_add(Vocabulary *vocabulary, int64_t id, Text text, Text key,
                             gander_error *err)
{
    if (vocabulary_kind(vocabulary, id) != TOKEN_PADDING)
        return FAIL_MISWRITTEN(err, "two tokens have id %" PRId64, id);
    TRY(vocabulary_set(vocabulary, id, TOKEN_NORMAL, text, err));
    Token *token = &vocabulary->tokens[id];
    token->key = token->text;
    return text_equals(key, text) ? GANDER_OK : store(vocabulary, key, &token->key, err);
}

static Token token_at(const Vocabulary *vocabulary, int64_t id)
{
    return (uint64_t)id < vocabulary->count ? vocabulary->tokens[id]
                                            : (Token){.kind = TOKEN_PADDING};
}

TokenKind vocabulary_kind(const Vocabulary *vocabulary, int64_t id)
{
    return token_at(vocabulary, id).kind;
}

Text vocabulary_text(const Vocabulary *vocabulary, int64_t id)
{
    return stored(vocabulary, token_at(vocabulary, id).text);
}

Text vocabulary_key(const Vocabulary *vocabulary, int64_t id)
{
    return stored(vocabulary, token_at(vocabulary, id).key);
}

static uint32_t fnv1a_hash(Text text)
{
    uint32_t hash = 0x811c9dc5;
    for (size_t i = 0; i < text.length; i++)
        hash = (hash ^ (uint8_t)text.bytes[i]) * 0x01000193;
    return hash;
}

/* The key's slot, or the free one where it belongs. The index's size is a power of two. */
static int32_t *find_slot(const Vocabulary *vocabulary, Text key)
{
    for (size_t at = fnv1a_hash(key);; at++) {
        int32_t *slot = &vocabulary->index[at & (vocabulary->index_size - 1)];
        if (*slot < 0 || text_equals(vocabulary_key(vocabulary, *slot), key))
            return slot;
    }
}

gander_status vocabulary_index(Vocabulary *vocabulary, gander_error *err)
{
    size_t size = 1;
    while (size <= 2 * vocabulary->count)
        size *= 2;
    vocabulary->index = mem_alloc(size, sizeof *vocabulary->index);
    if (!vocabulary->index)
        return FAIL_MEMORY(err);
    vocabulary->index_size = size;
    memset(vocabulary->index, -1, size * sizeof *vocabulary->index);
    for (int32_t id = (int32_t)vocabulary->count - 1; id >= 0; id--) {
        Text key = vocabulary_key(vocabulary, id);
        if (key.length)
            *find_slot(vocabulary, key) = id;
    }
    return GANDER_OK;
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Text key)
{
    return vocabulary->index ? *find_slot(vocabulary, key) : -1;
}

void vocabulary_free(Vocabulary *vocabulary)
{
    free(vocabulary->tokens);
    free(vocabulary->store.bytes);
    free(vocabulary->index);
    *vocabulary = (Vocabulary){0};
}
