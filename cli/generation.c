#include "cli.h"

#include "base/json_write.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

int parse_sampling(const Arguments *a, ParsedSampling *parsed)
{
    if (!(parsed->biases = arena_alloc(a->arena, a->biases.count + 1, sizeof *parsed->biases)))
        return out_of_memory();
    parsed->seed = GANDER_SEED_FRESH;
    CHECK(parse_seed(a, &parsed->seed));
    for (size_t i = 0; i < a->biases.count; i++) {
        const char *rest;
        double id, bias;
        if (!parse_number(a->biases.items[i], &rest, &id) || id != floor(id) ||
            fabs(id) > INT32_MAX || *rest != '=' || !parse_number(rest + 1, NULL, &bias))
            return usage_error(a->command, "--logit-bias takes ID=X, as in 13=-2.5, not \"%s\"",
                               a->biases.items[i]);
        parsed->biases[i] = (gander_logit_bias){(int32_t)id, (float)bias};
    }
    return 0;
}

gander_sampling given_sampling(const Arguments *a)
{
    return (gander_sampling){
        .size = sizeof(gander_sampling),
        .temperature = (float)a->temperature,
        .top_k = isnan(a->top_k) ? -1 : (int32_t)a->top_k,
        .top_p = (float)a->top_p,
        .min_p = (float)a->min_p,
        .repetition_penalty = (float)a->repetition_penalty,
        .presence_penalty = (float)a->presence_penalty,
        .frequency_penalty = (float)a->frequency_penalty,
        .penalty_decay = (float)a->penalty_decay,
        .dry_multiplier = (float)a->dry_multiplier,
        .dry_base = (float)a->dry_base,
        .dry_allowed_length = isnan(a->dry_allowed_length) ? -1 : (int32_t)a->dry_allowed_length,
        .dry_last_n = isnan(a->dry_last_n) ? -1 : (int32_t)a->dry_last_n,
        .dry_breakers = a->dry_breakers.count ? a->dry_breakers.items : NULL,
        .n_dry_breakers = a->dry_breakers.count,
        .xtc_probability = (float)a->xtc_probability,
        .xtc_threshold = (float)a->xtc_threshold,
    };
}

gander_sampling choose_sampling(const Arguments *a, const ParsedSampling *parsed,
                                const gander_model *model)
{
    gander_sampling s = given_sampling(a);
    s.seed = parsed->seed;
    s.biases = parsed->biases;
    s.n_biases = a->biases.count;
    gander_sampling_resolve(model, &s);
    return s;
}

/* A model's control characters must not drive a terminal. A pipe gets every byte. */
void print_text(FILE *out, const char *text, size_t length)
{
    bool terminal = is_terminal(out);
    for (const char *c = text; length--; c++)
        fputc(terminal && iscntrl((unsigned char)*c) && !isspace((unsigned char)*c) ? '?' : *c,
              out);
}

const char *finish_name(gander_finish finish)
{
    static const char *const names[] = {"interrupted", "eos", "stop", "length", "context"};
    return names[finish];
}

Softmax softmax_of(const float *logits, size_t n)
{
    size_t likeliest = 0;
    for (size_t i = 1; i < n; i++)
        if (logits[i] > logits[likeliest])
            likeliest = i;
    double total = 0;
    for (size_t i = 0; i < n; i++)
        total += expf(logits[i] - logits[likeliest]);
    return (Softmax){likeliest, logits[likeliest] + log(total)};
}

gander_generate_options generate_options(const Arguments *a, const gander_sampling *sampling,
                                         size_t usual_tokens)
{
    return (gander_generate_options){
        .size = sizeof(gander_generate_options),
        .max_tokens = a->n_tokens < 0 ? 0 : size_or(a->n_tokens, usual_tokens),
        .sampling = sampling,
        .stops = a->stops.items,
        .n_stops = a->stops.count,
        .ignore_eos = a->ignore_eos,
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
    /* A resumed batch file must match its start, so only these characters are escaped by letter. */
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
