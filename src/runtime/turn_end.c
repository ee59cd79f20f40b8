#include "runtime/turn_end.h"

#include "text/tokenizer.h"
#include "text/unicode.h"

#define REPLY "Probing reply."
#define QUESTION "Probing question."

static const char sample[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"},"
    "{\"role\": \"assistant\", \"content\": \"" REPLY "\"},"
    "{\"role\": \"user\", \"content\": \"" QUESTION "\"}],"
    "\"tools\": null, \"documents\": null, \"add_generation_prompt\": true}";

static gander_status add_named_tokens(json_object *variables, const gander_tokenizer *tokenizer,
                                      gander_error *err)
{
    for (size_t i = 0; i < N_NAMED_TOKENS; i++) {
        Text spelling = tokenizer_chat_settings(tokenizer)->named_tokens[i];
        if (!spelling.bytes)
            continue;
        json_object *value = json_object_new_string_len(spelling.bytes, (int)spelling.length);
        if (!value || json_object_object_add(variables, named_token_keys[i], value) != 0) {
            json_object_put(value);
            return FAIL_MEMORY(err);
        }
    }
    return GANDER_OK;
}

static gander_status render_sample(const Jinja *chat_template, const gander_tokenizer *tokenizer,
                                   Rendering *out, gander_error *err)
{
    static const char *const no_words[] = {NULL};
    static const JinjaLimits limits = {.steps = 1000000, .depth = 200, .output = 1 << 20};
    JinjaInput input = {.own_words = no_words, .limits = limits};
    TRY(json_parse(sample, strlen(sample), "the sample conversation", &input.data, err));
    gander_status status = add_named_tokens(input.data, tokenizer, err);
    if (status == GANDER_OK)
        status = jinja_render(chat_template, &input, out, err);
    json_object_put(input.data);
    return status;
}

static Text between_turns(Text text)
{
    const char *reply = text_search(text, text_of(REPLY));
    if (!reply)
        return text_of("");
    text = text_from(text, (size_t)(reply - text.bytes) + strlen(REPLY));
    const char *question = text_search(text, text_of(QUESTION));
    return text_slice(text, 0, question ? (size_t)(question - text.bytes) : 0);
}

static Text token_text(const gander_tokenizer *tokenizer, int32_t token)
{
    Text text;
    text.bytes = gander_token_bytes(tokenizer, token, &text.length);
    return text;
}

/* Finds the first added token, but skips one like </answer>, which only closes part of a reply. */
static int32_t choose_token(const gander_tokenizer *tokenizer, const IdList *ids)
{
    for (size_t i = 0; i < ids->count; i++) {
        int32_t id = ids->ids[i];
        Text text = text_trim_start(token_text(tokenizer, id));
        bool is_marker = tokenizer_is_added(tokenizer, id) && text.length &&
                         !text_starts_with(text, text_of("</"));
        if (is_marker || tokenizer_is_special(tokenizer, id) || tokenizer_is_end(tokenizer, id))
            return id;
    }
    return -1;
}

/* A tag such as <|im_end|> is enough. Other text, such as "\n\n### Instruction:", counts only as a
 * whole, and not if it is so short that any reply might hold it. */
static Text choose_text(Text between)
{
    enum { SHORTEST = 4 };
    Text visible = text_trim_end(text_trim_start(between));
    const char *close = memchr(visible.bytes, '>', visible.length);
    if (close && visible.bytes[0] == '<' && close - visible.bytes >= SHORTEST - 1)
        return text_slice(visible, 0, (size_t)(close - visible.bytes) + 1);
    return visible.length >= SHORTEST ? text_trim_end(between) : text_of("");
}

gander_status turn_end_find(const Jinja *chat_template, const gander_tokenizer *tokenizer,
                            TurnEnd *out, gander_error *err)
{
    *out = (TurnEnd){-1};
    Rendering rendering = {0};
    IdList ids = {0};
    gander_status status = render_sample(chat_template, tokenizer, &rendering, NULL);
    Text between = between_turns(text_buffer_view(&rendering.text));
    if (status == GANDER_OK)
        status = tokenizer_encode_chat(tokenizer, between, NULL, &ids, NULL);
    if (status == GANDER_OK) {
        out->token = choose_token(tokenizer, &ids);
        Text text = out->token < 0 ? choose_text(between) : token_text(tokenizer, out->token);
        if (text.length < sizeof out->text)
            memcpy(out->text, text.bytes, text.length);
    }
    free(ids.ids);
    rendering_free(&rendering);
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}
