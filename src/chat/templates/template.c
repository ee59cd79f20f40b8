/* Finding a model's chat template, and rendering it. */
#include "chat/templates/template.h"

#include "base/file.h"
#include "base/json_text.h"
#include "base/utf8.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

#include <stdio.h>

enum { DEFAULT_STEPS = 20000000, DEFAULT_DEPTH = 1000, DEFAULT_OUTPUT = 16 << 20 };

/* Makes the variables that transformers defines for every template. */
static gander_status read_settings(gander_template *t, gander_error *err)
{
    TextBuffer json = {0};
    text_buffer_append_byte(&json, '{');
    for (size_t i = 0; t->tokenizer && i < N_NAMED_TOKENS; i++) {
        Text spelling = tokenizer_chat_settings(t->tokenizer)->named_tokens[i];
        if (spelling.bytes)
            json_write_member(&json, named_token_keys[i], spelling);
    }
    text_buffer_append(
        &json, text_of("\"tools\": null, \"documents\": null, \"add_generation_prompt\": false}"));
    gander_status status = text_buffer_status(&json, err);
    if (status == GANDER_OK)
        status = json_parse(json.bytes, json.length, t->name, &t->settings, err);
    free(json.bytes);
    return status;
}

static bool quotes(Text source, const char *word)
{
    char single[16], twice[16];
    snprintf(single, sizeof single, "'%s'", word);
    snprintf(twice, sizeof twice, "\"%s\"", word);
    return text_search(source, text_of(single)) || text_search(source, text_of(twice));
}

static gander_status parse(gander_template *t, Text source, Jinja **out, gander_error *err)
{
    source = utf8_skip_mark(source);
    TRY(utf8_check(source, t->name, err));
    if (text_equals(source, text_of(GANDER_TEMPLATE_RWKV))) {
        t->is_rwkv = true;
        source = text_of(rwkv_template);
    }
    for (Effort effort = EFFORT_NONE; effort <= EFFORT_MAX; effort++)
        t->quoted_efforts |= (EffortSet)quotes(source, effort_name(effort)) << effort;
    if (text_search(source, text_of(CHANNEL_MARKER)) &&
        text_search(source, text_of(CHANNEL_CLOSING)))
        t->thought_tags = THOUGHT_CHANNEL;
    t->names_thought |= text_search(source, text_of(thought_closing(t->thought_tags))) != NULL;
    t->joins_empty_thought |= text_search(source, text_of(THINK_OPENING THINK_CLOSING)) != NULL;
    return error_at(err, jinja_parse(source, out, err), t->name);
}

static gander_status parse_both(gander_template *t, const ChatSettings *found, gander_error *err)
{
    if (!found->source.bytes)
        return FAIL(err, GANDER_ERROR_FORMAT, "%s holds no chat template", t->name);
    TRY(parse(t, found->source, &t->usual, err));
    return found->tool_source.bytes ? parse(t, found->tool_source, &t->for_tools, err) : GANDER_OK;
}

static gander_status parse_file(gander_template *t, const char *path, gander_error *err)
{
    if (strcmp(path, GANDER_TEMPLATE_RWKV) == 0 && !path_exists(path))
        return parse(t, text_of(path), &t->usual, err);
    ChatSettings found = {0};
    gander_status status = chat_settings_read_file(&found, path, err);
    if (status == GANDER_OK)
        status = parse_both(t, &found, err);
    arena_free(&found.arena);
    return status;
}

static gander_status parse_the_models(gander_template *t, gander_error *err)
{
    const ChatSettings *found = tokenizer_chat_settings(t->tokenizer);
    if (found->source.bytes)
        return parse_both(t, found, err);
    if (t->is_rwkv)
        return parse(t, text_of(rwkv_template), &t->usual, err);
    return FAIL(err, GANDER_ERROR_NOT_FOUND,
                "this model has no chat template, so it may not be trained to chat; use "
                "`gander run`, or give one with --chat-template FILE");
}

/* Finds the text that ends a turn. It needs no stop string if the model already stops at it. */
static gander_status find_stop(gander_template *t, bool is_the_models, gander_error *err)
{
    TRY(turn_end_find(t->usual, t->tokenizer, &t->stop, err));
    if (t->stop.token >= 0 && (is_the_models || tokenizer_is_end(t->tokenizer, t->stop.token)))
        t->stop.text[0] = '\0';
    return GANDER_OK;
}

static gander_status prepare(gander_template *t, const gander_template_options *given,
                             gander_error *err)
{
    gander_template_options o;
    TRY(options_read(&o, sizeof o, given, err));
    if ((o.file && o.text) || (!o.file && !o.text && !o.tokenizer))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a template comes from a file, or a text, or else a tokenizer");
    t->tokenizer = o.tokenizer;
    t->is_rwkv = o.tokenizer && tokenizer_is_world(o.tokenizer);
    t->limits = (JinjaLimits){
        o.max_steps ? o.max_steps : DEFAULT_STEPS, o.max_depth ? o.max_depth : DEFAULT_DEPTH,
        o.max_output ? min_size(o.max_output, SIZE_MAX / 16) : DEFAULT_OUTPUT};
    if (!(t->name = mem_printf("%s", o.file ? o.file : "the chat template")))
        return FAIL_MEMORY(err);
    TRY(read_settings(t, err));
    TRY(o.text   ? parse(t, text_of(o.text), &t->usual, err)
        : o.file ? parse_file(t, o.file, err)
                 : parse_the_models(t, err));
    return t->tokenizer && !t->is_rwkv ? find_stop(t, !o.text && !o.file, err) : GANDER_OK;
}

gander_status gander_template_create(const gander_template_options *options, gander_template **out,
                                     gander_error *err)
{
    if (!(*out = mem_alloc(1, sizeof **out)))
        return FAIL_MEMORY(err);
    gander_status status = prepare(*out, options, err);
    if (status != GANDER_OK) {
        gander_template_free(*out);
        *out = NULL;
    }
    return status;
}

void gander_template_free(gander_template *chat_template)
{
    if (!chat_template)
        return;
    jinja_free(chat_template->usual);
    jinja_free(chat_template->for_tools);
    json_object_put(chat_template->settings);
    free(chat_template->name);
    free(chat_template);
}

static gander_status variables_read(const gander_variables *given, Variables *out,
                                    gander_error *err)
{
    gander_variables v;
    *out = (Variables){0};
    TRY(options_read(&v, sizeof v, given, err));
    const char *name = v.name ? v.name : "the variables";
    Text json = v.json ? (Text){v.json, v.length} : text_of("{}");
    TRY(utf8_check(json, name, err));
    out->now = v.time ? (time_t)v.time : time(NULL);
    TRY(json_parse(json.bytes, json.length, name, &out->json, err));
    if (json_object_is_type(out->json, json_type_object))
        return GANDER_OK;
    json_object_put(out->json);
    out->json = NULL;
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s: expected an object, as in {\"messages\": [...]}, but found a list", name);
}

/* The caller frees `out`, even after a failure. */
static gander_status template_render(const gander_template *chat_template, Variables variables,
                                     Rendering *out, gander_error *err)
{
    /* Some templates spell their tokens as "<|" + role + "|>". */
    static const char *const roles[] = {"system",  "developer", "user",        "assistant", "tool",
                                        "ipython", "function",  "observation", NULL};
    const gander_template *t = chat_template;
    const Jinja *jinja =
        t->for_tools && json_member(variables.json, "tools") ? t->for_tools : t->usual;
    JinjaInput input = {variables.json, t->settings, roles, variables.now, t->limits};
    return error_at(err, jinja_render(jinja, &input, out, err), t->name);
}

gander_status gander_template_render(const gander_template *chat_template,
                                     const gander_variables *variables, char **text, size_t *length,
                                     gander_error *err)
{
    *text = NULL;
    *length = 0;
    Variables parsed;
    TRY(variables_read(variables, &parsed, err));
    Rendering out = {0};
    gander_status status = template_render(chat_template, parsed, &out, err);
    json_object_put(parsed.json);
    text_buffer_append_byte(&out.text, '\0');
    if (status == GANDER_OK && (status = text_buffer_status(&out.text, err)) == GANDER_OK) {
        *text = out.text.bytes;
        *length = out.text.length - 1;
        out.text.bytes = NULL;
    }
    rendering_free(&out);
    return status;
}

/* From variables to the ids of a prompt, and what its ending means for the reply. */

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
    if (take_own_suffix(&text, rendering, CHANNEL_OPENING))
        return (gander_prompt){.opens_thought = true};
    bool is_whole = take_own_suffix(&text, rendering, ">");
    bool opens = take_own_suffix(&text, rendering, "<think");
    bool is_tag = opens || take_own_suffix(&text, rendering, "</think");
    return (gander_prompt){.opens_thought = opens, .ends_in_tag = is_tag && !is_whole};
}

static gander_status close_thought(const gander_template *t, Rendering *rendering, bool ends_in_tag,
                                   gander_error *err)
{
    Text closing = text_of(ends_in_tag ? ">\n</think" : "\n</think>\n\n");
    if (t->thought_tags == THOUGHT_CHANNEL) {
        closing = text_of(CHANNEL_CLOSING);
    } else if (t->joins_empty_thought && !ends_in_tag) { /* As Nemotron does for "/no_think". */
        rendering->text.length = rendering->own.length =
            text_trim_end(text_buffer_view(&rendering->text)).length;
        closing = text_of(THINK_CLOSING);
    }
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
        return close_thought(chat_template, out, ending.ends_in_tag, err);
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
