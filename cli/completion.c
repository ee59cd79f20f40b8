#include "completion.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TOKENS = 256 };

gander_generate_options completion_options(const Arguments *a, const gander_sampling *sampling)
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

static bool append(void *array, size_t *capacity, size_t used, const void *bytes, size_t size)
{
    char *data;
    memcpy(&data, array, sizeof data);
    if (!data || used + size > *capacity) {
        size_t larger = 2 * (used + size) + 4096;
        if (!(data = realloc(data, larger)))
            return false;
        memcpy(array, &data, sizeof data);
        *capacity = larger;
    }
    memcpy(data + used, bytes, size);
    return true;
}

bool completion_add(Completion *c, const gander_piece *piece)
{
    if (!append(&c->tokens, &c->token_capacity, c->n_tokens * sizeof *c->tokens, &piece->token,
                sizeof *c->tokens) ||
        !append(&c->logprobs, &c->logprob_capacity, c->n_tokens * sizeof *c->logprobs,
                &piece->logprob, sizeof *c->logprobs) ||
        !append(&c->text, &c->text_capacity, c->length, piece->text, piece->length))
        return false;
    c->n_tokens++;
    c->length += piece->length;
    c->finish = piece->finish;
    return true;
}

void completion_print(const Completion *c, size_t prompt_tokens)
{
    fputs("\"tokens\": ", stdout);
    print_json_ids(c->tokens, c->n_tokens);
    fputs(", \"logprobs\": [", stdout);
    for (size_t i = 0; i < c->n_tokens; i++) /* JSON has no infinity. */
        printf("%s%.9g", i ? ", " : "", fmaxf(c->logprobs[i], -1e30f));
    fputs("], \"text\": \"", stdout);
    print_json_text(c->text ? c->text : "", c->length);
    printf("\", \"finish\": \"%s\", \"prompt_tokens\": %zu", finish_name(c->finish), prompt_tokens);
}

void completion_free(Completion *c)
{
    free(c->tokens);
    free(c->logprobs);
    free(c->text);
}
