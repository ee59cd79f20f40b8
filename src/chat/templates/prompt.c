/* From variables to the ids of a prompt, and what they mean for the reply. */
#include "chat/templates/rwkv.h"
#include "chat/templates/template.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

/* Takes `suffix` off the end of `text`, if it is there and is the template's own. */
static bool take_own_suffix(Text *text, const Rendering *rendering, const char *suffix)
{
    size_t length = strlen(suffix), start = text->length - length;
    if (length > text->length || !text_equals(text_from(*text, start), text_of(suffix)) ||
        memchr(rendering->own.bytes + start, 0, length))
        return false;
    text->length = start;
    return true;
}

static gander_prompt read_ending(const Rendering *rendering)
{
    Text text = text_trim_end(text_buffer_view(&rendering->text));
    bool is_whole = take_own_suffix(&text, rendering, ">");
    bool opens = take_own_suffix(&text, rendering, "<think");
    bool is_tag = opens || take_own_suffix(&text, rendering, "</think");
    return (gander_prompt){.opens_thought = opens, .ends_in_tag = is_tag && !is_whole};
}

static gander_status close_thought(Rendering *rendering, bool ends_in_tag, gander_error *err)
{
    Text closing = text_of(ends_in_tag ? ">\n</think" : "\n</think>\n\n");
    text_buffer_append(&rendering->text, closing);
    for (size_t i = 0; i < closing.length; i++)
        text_buffer_append_byte(&rendering->own, 1);
    TRY(text_buffer_status(&rendering->text, err));
    return text_buffer_status(&rendering->own, err);
}

gander_status prompt_render(const gander_template *chat_template, Variables variables,
                            Rendering *out, gander_error *err)
{
    if (chat_template->is_rwkv)
        TRY(rwkv_tidy_messages(json_member_of_type(variables.json, "messages", json_type_array),
                               err));
    TRY(template_render(chat_template, variables, out, err));
    gander_prompt ending = read_ending(out);
    if (ending.opens_thought && !json_member_bool(variables.json, "enable_thinking", true))
        return close_thought(out, ending.ends_in_tag, err);
    return GANDER_OK;
}

/* A prompt is one block, which may outlive its template. */
typedef struct PromptBlock {
    gander_prompt prompt;
    const char *stops[1];
    TurnEnd stop;
    int32_t ids[];
} PromptBlock;

static gander_status hand_over(const gander_template *chat_template, gander_prompt prompt,
                               IdList ids, gander_prompt **out, gander_error *err)
{
    size_t size = ids.count * sizeof *ids.ids;
    PromptBlock *block = mem_alloc(1, sizeof *block + size);
    if (!block)
        return FAIL_MEMORY(err);
    *block = (PromptBlock){prompt, {block->stop.text}, chat_template->stop};
    if (size)
        memcpy(block->ids, ids.ids, size);
    *out = &block->prompt;
    (*out)->tokens = block->ids;
    (*out)->n_tokens = ids.count;
    (*out)->stops = chat_template->is_rwkv ? rwkv_stops : block->stops;
    (*out)->n_stops = chat_template->is_rwkv ? N_RWKV_STOPS : block->stop.text[0] != '\0';
    return GANDER_OK;
}

gander_status prompt_encode(const gander_template *chat_template, const Rendering *rendering,
                            gander_prompt **out, gander_error *err)
{
    IdList ids = {0};
    gander_status status =
        tokenizer_encode_chat(chat_template->tokenizer, text_buffer_view(&rendering->text),
                              (const uint8_t *)rendering->own.bytes, &ids, err);
    if (status == GANDER_OK)
        status = hand_over(chat_template, read_ending(rendering), ids, out, err);
    free(ids.ids);
    return status;
}

gander_status gander_template_encode(const gander_template *chat_template,
                                     const gander_variables *variables, gander_prompt **out,
                                     gander_error *err)
{
    *out = NULL;
    if (!chat_template->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a template with no tokenizer cannot give ids");
    Variables parsed;
    TRY(variables_read(variables, &parsed, err));
    Rendering rendering = {0};
    gander_status status = prompt_render(chat_template, parsed, &rendering, err);
    json_object_put(parsed.json);
    if (status == GANDER_OK)
        status = prompt_encode(chat_template, &rendering, out, err);
    rendering_free(&rendering);
    return status;
}
