/* /tokenize, /detokenize and /tokenizer_info, in vLLM's shapes. */
#include "generation.h"
#include "http/routes.h"
#include "tokens.h"

void serve_tokenize(Exchange *x)
{
    TextBuffer ids = {0}, out = {0};
    gander_turn *turn = NULL;
    if (json_member(x->json.value, "messages")) {
        gander_thinking thinking = settings_default_thinking(x, ON_CHAT);
        settings_check_chat(x);
        turn = turn_create(x, (gander_turn_options){.thinking = thinking, .count_only = true});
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
