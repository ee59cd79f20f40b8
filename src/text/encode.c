/* Text to ids. The text flows through a chain of stages, a piece at a time:
 *
 *     added tokens -> normaliser -> normalised added tokens -> pre-tokenizer -> World, BPE, Unigram
 *
 * Each stage finishes with one piece before it cuts the next, so the ids come out in order. */
#include "text/tokenizer_parts.h"

/* The stage that appends added tokens to `out`, and hands the text between them to `next`. */
typedef struct AddedStage {
    const AddedTokens *added;
    unsigned flags; /* GANDER_ENCODE_* */
    IdList *out;
    Stage next;
    bool takes_data; /* A piece without `own` flags comes wholly from a message. */
} AddedStage;

/* Whether the text of `token`, between `before` and `after`, is encoded as that token. */
static bool counts(const AddedToken *token, unsigned flags, Text before, Text after)
{
    if (token->special && (flags & GANDER_ENCODE_PLAIN_TEXT))
        return false;
    if (token->template_only && !(flags & GANDER_ENCODE_TEMPLATE))
        return false;
    return !token->single_word || !((before.length && unicode_is_word(utf8_last(before).code)) ||
                                    (after.length && unicode_is_word(utf8_first(after).code)));
}

/* Whether a token shapes a conversation. DeepSeek does not mark its turn tokens as special, so they
 * are recognised by their vertical bars. */
static bool is_control(const AddedToken *token, Text spelling)
{
    return token->special || text_starts_with(spelling, text_of("<|")) ||
           text_starts_with(spelling, text_of("<\xef\xbd\x9c")); /* U+FF5C, the wide bar. */
}

/* Whether `text` spells, anywhere, a token that a message must not produce. */
static bool added_tokens_spell_control(const AddedTokens *added, Text text)
{
    for (; added->count && text.length; text = text_from(text, 1)) {
        TrieMatch match = trie_longest(&added->by_spelling, text);
        if (match.length && is_control(&added->items[match.value], text))
            return true;
    }
    return false;
}

static gander_status added_stage_take(void *self, Piece piece, gander_error *err)
{
    const AddedStage *stage = self;
    const Text text = piece.text;
    size_t done = 0;
    for (size_t at = 0; stage->added->count && at < text.length;) {
        TrieMatch match = trie_longest(&stage->added->by_spelling, text_from(text, at));
        size_t start = at;
        at += max_size(match.length, 1);
        if (match.length == 0)
            continue;
        const AddedToken *token = &stage->added->items[match.value];
        if (!counts(token, stage->flags, text_slice(text, 0, start), text_from(text, at)))
            continue;
        bool has_data =
            piece.own ? memchr(piece.own + start, 0, match.length) != NULL : stage->takes_data;
        if (has_data && is_control(token, text_slice(text, start, at)))
            continue;
        if (token->lstrip)
            start = done + text_trim_end(text_slice(text, done, start)).length;
        if (token->rstrip)
            at = text.length - text_trim_start(text_from(text, at)).length;
        TRY(stage_give(stage->next, piece, done, start, err));
        TRY(id_list_append(stage->out, (int32_t)token->id, err));
        done = at;
    }
    return stage_give(stage->next, piece, done, text.length, err);
}

typedef struct WorldStage {
    const Trie *tokens;
    IdList *out;
} WorldStage;

/* RWKV's World tokenizer takes the longest token at each place. Every byte is a token. */
static gander_status world_stage_take(void *self, Piece piece, gander_error *err)
{
    const WorldStage *stage = self;
    for (Text rest = piece.text; rest.length;) {
        TrieMatch match = trie_longest(stage->tokens, rest);
        TRY(id_list_append(stage->out, match.value, err));
        rest = text_from(rest, match.length);
    }
    return GANDER_OK;
}

/* The normaliser loses track of which bytes a message supplied, but some control tokens are looked
 * for only after it. So this stage sends any message text that would spell one through separately,
 * marked as data. */
typedef struct GuardStage {
    const gander_tokenizer *tokenizer;
    AddedStage *guarded;
    Stage next;
} GuardStage;

static gander_status spells_control(const gander_tokenizer *tokenizer, Text text, bool *out,
                                    gander_error *err)
{
    TextBuffer normal = {0};
    gander_status status = tokenizer_normalize(tokenizer, text, &normal, err);
    *out = added_tokens_spell_control(&tokenizer->added_normalized, text_buffer_view(&normal));
    free(normal.bytes);
    return status;
}

static gander_status guard_stage_take(void *self, Piece piece, gander_error *err)
{
    const GuardStage *stage = self;
    size_t done = 0;
    for (size_t start = 0, end; start < piece.text.length; start = end + 1) {
        const uint8_t *next_own = memchr(piece.own + start, 1, piece.text.length - start);
        bool spells_one = false;
        end = next_own ? (size_t)(next_own - piece.own) : piece.text.length;
        if (end > start)
            TRY(spells_control(stage->tokenizer, text_slice(piece.text, start, end), &spells_one,
                               err));
        if (!spells_one)
            continue;
        TRY(stage_give(stage->next, piece, done, start, err));
        stage->guarded->takes_data = true;
        TRY(stage_give(stage->next, piece, start, end, err));
        stage->guarded->takes_data = false;
        done = end;
    }
    return stage_give(stage->next, piece, done, piece.text.length, err);
}

static gander_status encode_text(const gander_tokenizer *tokenizer, Piece whole, unsigned flags,
                                 IdList *out, gander_error *err)
{
    /* The chain is built from its end. */
    WorldStage world = {&tokenizer->world, out};
    BpeStage bpe = {&tokenizer->bpe, &tokenizer->vocabulary, out};
    UnigramStage unigram = {&tokenizer->unigram, &tokenizer->vocabulary, out};
    StepChain pre_tokenizer, normalizer;
    Stage next = tokenizer->kind == TOKENIZER_WORLD ? (Stage){world_stage_take, &world}
                 : tokenizer->unigram.is_used       ? (Stage){unigram_stage_take, &unigram}
                                                    : (Stage){bpe_stage_take, &bpe};
    next = step_chain_start(&pre_tokenizer, &tokenizer->pre_tokenizer, next);
    AddedStage added_normalized = {&tokenizer->added_normalized, flags, out, next};
    next = (Stage){added_stage_take, &added_normalized};
    next = step_chain_start(&normalizer, &tokenizer->normalizer, next);
    GuardStage guard = {tokenizer, &added_normalized, next};
    if (whole.own && tokenizer->normalizer.count && tokenizer->added_normalized.count)
        next = (Stage){guard_stage_take, &guard};
    AddedStage added = {&tokenizer->added, flags, out, next};

    gander_status status = added_stage_take(&added, whole, err);
    step_chain_free(&normalizer);
    step_chain_free(&pre_tokenizer);
    bpe_stage_free(&bpe);
    free(unigram.paths);
    return status;
}

static gander_status append_ids(IdList *out, const IdList *more, gander_error *err)
{
    for (size_t i = 0; i < more->count; i++)
        TRY(id_list_append(out, more->ids[i], err));
    return GANDER_OK;
}

static gander_status encode_framed(const gander_tokenizer *tokenizer, Text text, unsigned flags,
                                   IdList *out, gander_error *err)
{
    if (!RESERVE(out->ids, out->capacity, 1)) /* So that an empty result is not NULL. */
        return FAIL_MEMORY(err);
    const Piece whole = {text, .is_first = true};
    if (flags & GANDER_ENCODE_NO_BOS)
        return encode_text(tokenizer, whole, flags, out, err);
    TRY(append_ids(out, &tokenizer->before, err));
    TRY(encode_text(tokenizer, whole, flags, out, err));
    return append_ids(out, &tokenizer->after, err);
}

gander_status gander_encode(const gander_tokenizer *tokenizer, const char *text, size_t length,
                            unsigned flags, int32_t **tokens, size_t *n_tokens, gander_error *err)
{
    const unsigned known = GANDER_ENCODE_NO_BOS | GANDER_ENCODE_PLAIN_TEXT | GANDER_ENCODE_TEMPLATE;
    *tokens = NULL;
    *n_tokens = 0;
    if (!tokenizer || (!text && length) || (flags & ~known))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "gander_encode() needs a tokenizer, a text, and flags from GANDER_ENCODE_*");
    IdList out = {0};
    gander_status status =
        encode_framed(tokenizer, (Text){text ? text : "", length}, flags, &out, err);
    if (status != GANDER_OK) {
        free(out.ids);
        return status;
    }
    *tokens = out.ids;
    *n_tokens = out.count;
    return GANDER_OK;
}

gander_status tokenizer_encode_chat(const gander_tokenizer *tokenizer, Text text,
                                    const uint8_t *own, IdList *out, gander_error *err)
{
    return encode_text(tokenizer, (Piece){text, true, own}, GANDER_ENCODE_TEMPLATE, out, err);
}

static gander_status collect(void *buffer, Piece piece, gander_error *err)
{
    text_buffer_append(buffer, piece.text);
    return text_buffer_status(buffer, err);
}

gander_status tokenizer_normalize(const gander_tokenizer *tokenizer, Text text, TextBuffer *out,
                                  gander_error *err)
{
    StepChain chain;
    Stage first = step_chain_start(&chain, &tokenizer->normalizer, (Stage){collect, out});
    gander_status status = stage_give(first, (Piece){text, .is_first = true}, 0, text.length, err);
    step_chain_free(&chain);
    return status;
}
