/* A tokenizer's lifetime, and the questions that it answers. */
#include "text/tokenizer_parts.h"

gander_tokenizer *tokenizer_create(void)
{
    gander_tokenizer *tokenizer = mem_alloc(1, sizeof *tokenizer);
    if (tokenizer) {
        bpe_init(&tokenizer->bpe);
        tokenizer->bos = tokenizer->eos = -1;
    }
    return tokenizer;
}

gander_status added_tokens_add(AddedTokens *added, Text spelling, AddedToken token,
                               gander_error *err)
{
    if (!RESERVE(added->items, added->capacity, added->count + 1))
        return FAIL_MEMORY(err);
    added->items[added->count] = token;
    return trie_insert(&added->by_spelling, spelling, (int32_t)added->count++, err);
}

static void added_tokens_free(AddedTokens *added)
{
    free(added->items);
    trie_free(&added->by_spelling);
}

void gander_tokenizer_free(gander_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    vocabulary_free(&tokenizer->vocabulary);
    added_tokens_free(&tokenizer->added);
    steps_free(&tokenizer->normalizer);
    added_tokens_free(&tokenizer->added_normalized);
    steps_free(&tokenizer->pre_tokenizer);
    trie_free(&tokenizer->world);
    trie_free(&tokenizer->unigram.pieces);
    bpe_free(&tokenizer->bpe);
    free(tokenizer->before.ids);
    free(tokenizer->after.ids);
    free(tokenizer->ends.ids);
    arena_free(&tokenizer->chat.arena);
    free(tokenizer);
}

const char *gander_tokenizer_kind(const gander_tokenizer *tokenizer)
{
    static const char *const names[] = {
        [TOKENIZER_WORLD] = "RWKV World",
        [TOKENIZER_BYTE_LEVEL] = "byte-level BPE",
        [TOKENIZER_SENTENCEPIECE] = "SentencePiece BPE",
    };
    return tokenizer->unigram.is_used ? "SentencePiece Unigram" : names[tokenizer->kind];
}

size_t gander_tokenizer_size(const gander_tokenizer *tokenizer)
{
    return tokenizer->vocabulary.count;
}

int32_t gander_tokenizer_bos(const gander_tokenizer *tokenizer)
{
    return tokenizer->bos;
}

int32_t gander_tokenizer_eos(const gander_tokenizer *tokenizer)
{
    return tokenizer->eos;
}

const char *gander_token_bytes(const gander_tokenizer *tokenizer, int32_t token, size_t *length)
{
    Text text = vocabulary_text(&tokenizer->vocabulary, token);
    *length = text.length;
    return text.bytes;
}

const char *gander_tokenizer_setting(const gander_tokenizer *tokenizer, const char *key,
                                     size_t *length)
{
    Text text = strcmp(key, "chat_template") == 0 ? tokenizer->chat.source : (Text){0};
    for (size_t i = 0; i < N_NAMED_TOKENS; i++)
        if (strcmp(key, named_token_keys[i]) == 0)
            text = tokenizer->chat.named_tokens[i];
    *length = text.length;
    return text.bytes;
}

const ChatSettings *tokenizer_chat_settings(const gander_tokenizer *tokenizer)
{
    return &tokenizer->chat;
}

bool tokenizer_is_world(const gander_tokenizer *tokenizer)
{
    return tokenizer->kind == TOKENIZER_WORLD;
}

bool tokenizer_is_end(const gander_tokenizer *tokenizer, int32_t token)
{
    for (size_t i = 0; i < tokenizer->ends.count; i++)
        if (tokenizer->ends.ids[i] == token)
            return true;
    return false;
}

bool tokenizer_is_padding(const gander_tokenizer *tokenizer, int32_t token)
{
    return vocabulary_kind(&tokenizer->vocabulary, token) == TOKEN_PADDING;
}

bool tokenizer_is_added(const gander_tokenizer *tokenizer, int32_t token)
{
    return vocabulary_kind(&tokenizer->vocabulary, token) >= TOKEN_ADDED;
}

bool tokenizer_is_special(const gander_tokenizer *tokenizer, int32_t token)
{
    return vocabulary_kind(&tokenizer->vocabulary, token) == TOKEN_SPECIAL;
}
