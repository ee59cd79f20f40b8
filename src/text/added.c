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

static size_t leading_space(Text text)
{
    Text rest = text;
    while (rest.length && unicode_is_space(utf8_first(rest).code))
        rest = text_from(rest, utf8_first(rest).length);
    return text.length - rest.length;
}

static size_t trailing_space(Text text)
{
    Text rest = text;
    while (rest.length && unicode_is_space(utf8_last(rest).code))
        rest.length -= utf8_last(rest).length;
    return text.length - rest.length;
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
        if (token->lstrip)
            start -= trailing_space(text_slice(text, done, start));
        if (token->rstrip)
            at += leading_space(text_from(text, at));
        TRY(stage_give(stage->next, piece, done, start, err));
        TRY(id_list_append(stage->out, (int32_t)token->id, err));
        done = at;
    }
    return stage_give(stage->next, piece, done, text.length, err);
}
