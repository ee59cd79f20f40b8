#include "tokens.h"

Text token_text(const Model *model, int32_t token)
{
    Text text = {""};
    if (model->tokenizer && token >= 0)
        text.bytes = gander_token_bytes(model->tokenizer, token, &text.length);
    return text;
}

bool has_tokenizer(Exchange *x)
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
