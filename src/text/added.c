#include "text/added.h"

#include "gander/tokenizer.h"
#include "text/unicode.h"

gander_status added_tokens_add(AddedTokens *added, Text spelling, AddedToken token,
                               gander_error *err)
{
    if (!RESERVE(added->items, added->capacity, added->count + 1))
        return FAIL_MEMORY(err);
    added->items[added->count] = token;
    return trie_insert(&added->by_spelling, spelling, (int32_t)added->count++, err);
}

void added_tokens_free(AddedTokens *added)
{
    free(added->items);
    trie_free(&added->by_spelling);
    *added = (AddedTokens){0};
}

/* Whether a spelling of `token`, between `before` and `after`, is that token. */
static bool counts(const AddedToken *token, unsigned flags, Text before, Text after)
{
    if (token->special && (flags & GANDER_ENCODE_PLAIN_TEXT))
        return false;
    if (token->template_only && !(flags & GANDER_ENCODE_TEMPLATE))
        return false;
    return !token->single_word || !((before.length && unicode_is_word(utf8_last(before).code)) ||
                                    (after.length && unicode_is_word(utf8_first(after).code)));
}

/* DeepSeek does not call the tokens that mark its turns special, so their bars must tell. */
static bool is_control(const AddedToken *token, Text spelling)
{
    return token->special || text_starts_with(spelling, text_of("<|")) ||
           text_starts_with(spelling, text_of("<\xef\xbd\x9c")); /* U+FF5C, the wide bar. */
}

bool added_tokens_spell_control(const AddedTokens *added, Text text)
{
    for (; added->count && text.length; text = text_from(text, 1)) {
        TrieMatch match = trie_longest(&added->by_spelling, text);
        if (match.length && is_control(&added->items[match.value], text))
            return true;
    }
    return false;
}

gander_status added_stage_take(void *self, Piece piece, gander_error *err)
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
