#include "chat/turns/overlap.h"

#include "text/tokenizer.h"

/* Where a token begins. */
typedef struct Anchor {
    size_t token, byte;
} Anchor;

/* The first place from `from` on where the template itself spells `part`, within `end` bytes. */
static bool find_own(const Rendering *r, Text part, size_t from, size_t end, size_t *at)
{
    for (; from < end; from = *at + 1) {
        const char *found = text_search(text_slice(text_buffer_view(&r->text), from, end), part);
        if (!found)
            return false;
        *at = (size_t)(found - r->text.bytes);
        if (!memchr(r->own.bytes + *at, 0, part.length))
            return true;
    }
    return false;
}

/* The last special token within `end` bytes. Encoding starts afresh at each, so what comes before
 * it need not be encoded again. */
static Anchor last_anchor(const gander_tokenizer *tokenizer, RenderedPrompt known, size_t end)
{
    Anchor anchor = {0};
    for (size_t i = 0, from = 0, at; i < known.prompt->n_tokens; i++) {
        if (!tokenizer_is_special(tokenizer, known.prompt->tokens[i]))
            continue;
        Text spelling;
        spelling.bytes = gander_token_bytes(tokenizer, known.prompt->tokens[i], &spelling.length);
        if (!find_own(known.rendering, spelling, from, end, &at))
            break;
        anchor = (Anchor){i, at};
        from = at + spelling.length;
    }
    return anchor;
}

static gander_status compare(const gander_tokenizer *tokenizer, const Rendering *other,
                             RenderedPrompt known, size_t *count)
{
    Text text = text_buffer_view(&other->text),
         known_text = text_buffer_view(&known.rendering->text);
    size_t same = 0, most = min_size(text.length, known_text.length);
    while (same < most && text.bytes[same] == known_text.bytes[same])
        same++;
    if (same == 0)
        return GANDER_OK;
    Anchor anchor = last_anchor(tokenizer, known, same);
    IdList rest = {0};
    gander_status status =
        tokenizer_encode_chat(tokenizer, text_from(text, anchor.byte),
                              (const uint8_t *)other->own.bytes + anchor.byte, &rest, NULL);
    most = min_size(anchor.token + rest.count, known.prompt->n_tokens);
    *count = anchor.token;
    while (*count < most && rest.ids[*count - anchor.token] == known.prompt->tokens[*count])
        ++*count;
    free(rest.ids);
    return status;
}

gander_status count_shared(const Variation *variation, RenderedPrompt known, size_t *count,
                           gander_error *err)
{
    *count = 0;
    Rendering other = {0};
    gander_status status = variation_render(variation, &other, NULL);
    if (status == GANDER_OK)
        status = compare(variation->traits->chat_template->tokenizer, &other, known, count);
    rendering_free(&other);
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}

size_t before_merges(const TemplateTraits *traits, const int32_t *tokens, size_t count)
{
    return count - (count && traits->tokens_merge &&
                    !tokenizer_is_added(traits->chat_template->tokenizer, tokens[count - 1]));
}
