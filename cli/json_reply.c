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

bool json_reply_add(JsonReply *c, const gander_piece *piece)
{
    text_buffer_add(&c->text, piece->text, piece->length);
    text_buffer_printf(&c->logprobs, "%s%.9g", c->tokens.count ? ", " : "",
                       fmaxf(piece->logprob, -1e30f)); /* JSON has no infinity. */
    c->finish = piece->finish;
    return !id_list_append(&c->tokens, piece->token, NULL) && !c->text.failed &&
           !c->logprobs.failed;
}

int json_reply_print(const JsonReply *c, size_t prompt_tokens)
{
    TextBuffer json = {0};
    json_printf(&json, "'tokens': [");
    for (size_t i = 0; i < c->tokens.count; i++)
        json_printf(&json, i ? ", %d" : "%d", c->tokens.ids[i]);
    json_printf(&json, "], 'logprobs': [");
    text_buffer_join(&json, &c->logprobs);
    json_printf(&json, "], 'text': ");
    /* Batch results have only these escapes by letter, and a resumed file must go on as it began.
     */
    json_write_escaped(&json, text_buffer_view(&c->text), "\"\\\n");
    json_printf(&json, ", 'finish': %s, 'prompt_tokens': %zu", finish_name(c->finish),
                prompt_tokens);
    return print_buffer(&json);
}

void json_reply_free(JsonReply *c)
{
    free(c->tokens.ids);
    text_buffer_free(&c->logprobs);
    text_buffer_free(&c->text);
}
