/* /tokenize, /detokenize and /tokenizer_info, in vLLM's shapes. */
#include "tokens.h"

#include "generation.h"
#include "http/routes.h"

Text token_text(const Model *model, int32_t token)
{
    Text text = {""};
    if (model->tokenizer && token >= 0)
        text.bytes = gander_token_bytes(model->tokenizer, token, &text.length);
    return text;
}

static bool has_tokenizer(Exchange *x)
{
    gander_error err;
    if (!gander_model_tokenizer(x->model->model, &err))
        refuse(&x->problem, PROBLEM_INVALID, "this server takes only token ids: %s", err.message);
    return x->model->tokenizer;
}

void encode_text(Exchange *x, Text text, unsigned flags, TextBuffer *out)
{
    int32_t *tokens;
    size_t count;
    gander_error err;
    if (!has_tokenizer(x) || has_problem(&x->problem))
        return;
    if (gander_encode(x->model->tokenizer, text.bytes, text.length, flags, &tokens, &count, &err)) {
        refuse_for(&x->problem, &err);
        return;
    }
    text_buffer_add(out, tokens, count * sizeof *tokens);
    gander_free(tokens);
    if (out->failed)
        refuse_for_memory(&x->problem);
}

void read_tokens(Exchange *x, json_object *list, const char *key, TextBuffer *out)
{
    size_t limit = x->model->info->vocabulary;
    for (size_t i = 0; !has_problem(&x->problem) && i < json_object_array_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        int32_t token = json_object_is_type(item, json_type_int) ? json_object_get_int(item) : -1;
        if (token < 0 || (size_t)token >= limit)
            refuse(&x->problem, PROBLEM_INVALID, "\"%s[%zu]\" must be a token id from 0 to %zu",
                   key, i, limit - 1);
        text_buffer_add(out, &token, sizeof token);
    }
    if (out->failed)
        refuse_for_memory(&x->problem);
}

/* SentencePiece puts a space before a text, which its decoder drops. */
static bool drops_first_space(const Model *model, int32_t token)
{
    Text text = token_text(model, token);
    gander_decoder *decoder;
    if (!text.length || *text.bytes != ' ' ||
        gander_decoder_create(model->tokenizer, true, &decoder, NULL))
        return false;
    bool drops = *gander_decoder_push(decoder, token, &text.length) != ' ';
    gander_decoder_free(decoder);
    return drops;
}

void spell_tokens(const Model *model, const int32_t *tokens, size_t n_tokens, TextBuffer *out)
{
    for (size_t i = 0; i < n_tokens; i++) {
        Text text = token_text(model, tokens[i]);
        size_t skipped = i == 0 && drops_first_space(model, tokens[i]);
        if (text.length)
            text_buffer_add(out, text.bytes + skipped, text.length - skipped);
    }
}

void write_tokens(TextBuffer *out, const int32_t *tokens, size_t n_tokens)
{
    json_printf(out, "[");
    for (size_t i = 0; i < n_tokens; i++)
        json_printf(out, i ? ",%d" : "%d", tokens[i]);
    json_printf(out, "]");
}

void serve_tokenize(Exchange *x)
{
    TextBuffer ids = {0}, out = {0};
    gander_turn *turn = NULL;
    if (json_member(x->json.value, "messages")) {
        Settings s = {.thinking = x->server->options.thinking};
        settings_read_chat(x, &s);
        turn = turn_create(x, (gander_turn_options){.thinking = s.thinking, .count_only = true});
    } else {
        Text text = field_required_text(x->json, "prompt");
        bool adds_special = field_flag(x->json, "add_special_tokens", true);
        encode_text(x, text, adds_special ? 0 : GANDER_ENCODE_NO_BOS, &ids);
    }
    gander_turn_prompt prompt = {(const int32_t *)ids.bytes, ids.length / sizeof(int32_t)};
    if (turn)
        prompt = *gander_turn_describe(turn);
    json_printf(&out, "{'count':%zu,'tokens':", prompt.n_tokens);
    write_tokens(&out, prompt.tokens, prompt.n_tokens);
    json_printf(&out, "}");
    gander_turn_free(turn);
    text_buffer_free(&ids);
    exchange_answer(x, &out);
}

void serve_detokenize(Exchange *x)
{
    TextBuffer ids = {0}, text = {0}, out = {0};
    json_object *list = field_required(x->json, "tokens", json_type_array).value;
    if (has_tokenizer(x))
        read_tokens(x, list, "tokens", &ids);
    if (!has_problem(&x->problem))
        spell_tokens(x->model, (const int32_t *)ids.bytes, ids.length / sizeof(int32_t), &text);
    json_printf(&out, "{'prompt':%.*s}", SPAN(text_buffer_view(&text)));
    out.failed |= text.failed;
    text_buffer_free(&ids);
    text_buffer_free(&text);
    exchange_answer(x, &out);
}

/* What the tokenizer's files call it, or else the spelling of `token`. */
static void write_setting(const Model *model, const char *key, int32_t token, TextBuffer *out)
{
    Text text = {0};
    text.bytes = gander_tokenizer_setting(model->tokenizer, key, &text.length);
    if (!text.bytes && token_text(model, token).length)
        text = token_text(model, token);
    json_printf(out, ",%s:%.*s", key, SPAN(text));
}

void serve_tokenizer_info(Exchange *x)
{
    const gander_tokenizer *tokenizer = x->model->tokenizer;
    TextBuffer out = {0};
    if (has_tokenizer(x)) {
        json_printf(&out, "{'tokenizer_class':%s,'vocab_size':%zu",
                    gander_tokenizer_kind(tokenizer), gander_tokenizer_size(tokenizer));
        write_setting(x->model, "bos_token", gander_tokenizer_bos(tokenizer), &out);
        write_setting(x->model, "eos_token", gander_tokenizer_eos(tokenizer), &out);
        write_setting(x->model, "pad_token", -1, &out);
        write_setting(x->model, "chat_template", -1, &out);
        json_printf(&out, "}");
    }
    exchange_answer(x, &out);
}
