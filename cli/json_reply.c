#include "json_reply.h"

#include "base/json_write.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TOKENS = 256 };

gander_generate_options generate_options(const Arguments *a, const gander_sampling *sampling)
{
    return (gander_generate_options){
        .size = sizeof(gander_generate_options),
        .max_tokens = a->n_tokens < 0 ? 0 : size_or(a->n_tokens, DEFAULT_TOKENS),
        .sampling = sampling,
        .stops = a->stops.items,
        .n_stops = a->stops.count,
        .ignore_eos = a->ignore_eos,
        .logprobs = a->json,
        .force_close = a->force_close,
    };
}

bool json_reply_add(JsonReply *reply, const gander_piece *piece)
{
    text_buffer_add(&reply->text, piece->text, piece->length);
    text_buffer_printf(&reply->logprobs, "%s%.9g", reply->tokens.count ? ", " : "",
                       fmaxf(piece->logprob, -1e30f)); /* JSON has no infinity. */
    reply->finish = piece->finish;
    return !id_list_append(&reply->tokens, piece->token, NULL) && !reply->text.failed &&
           !reply->logprobs.failed;
}

int json_reply_print(const JsonReply *reply, size_t prompt_tokens)
{
    TextBuffer json = {0};
    json_printf(&json, "'tokens': [");
    for (size_t i = 0; i < reply->tokens.count; i++)
        json_printf(&json, i ? ", %d" : "%d", reply->tokens.ids[i]);
    json_printf(&json, "], 'logprobs': [");
    text_buffer_join(&json, &reply->logprobs);
    json_printf(&json, "], 'text': ");
    /* Batch results have only these escapes by letter, and a resumed file must go on as it began.
     */
    json_write_escaped(&json, text_buffer_view(&reply->text), "\"\\\n");
    json_printf(&json, ", 'finish': %s, 'prompt_tokens': %zu", finish_name(reply->finish),
                prompt_tokens);
    return print_buffer(&json);
}

void json_reply_free(JsonReply *reply)
{
    free(reply->tokens.ids);
    text_buffer_free(&reply->logprobs);
    text_buffer_free(&reply->text);
}
