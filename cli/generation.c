/* What `run` and `chat` share: the sampling options, and showing what a model says. */
#include "cli.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

int choices_read(const Arguments *a, Choices *choices)
{
    if (!(choices->biases = calloc(a->biases.count + 1, sizeof *choices->biases)))
        return out_of_memory();
    choices->seed = GANDER_SEED_FRESH;
    int status = parse_seed(a, &choices->seed);
    if (status)
        return status;
    for (size_t i = 0; i < a->biases.count; i++) {
        const char *rest;
        double id, bias;
        if (!parse_number(a->biases.items[i], &rest, &id) || id != floor(id) ||
            fabs(id) > INT32_MAX || *rest != '=' || !parse_number(rest + 1, NULL, &bias))
            return usage_error(a->command, "--logit-bias takes ID=X, as in 13=-2.5, not \"%s\"",
                               a->biases.items[i]);
        choices->biases[i] = (gander_logit_bias){(int32_t)id, (float)bias};
    }
    return 0;
}

gander_sampling choose_sampling(const Arguments *a, const Choices *choices,
                                const gander_model *model)
{
    gander_sampling s = {
        .size = sizeof s,
        .temperature = (float)a->temperature,
        .top_k = isnan(a->top_k) ? -1 : (int32_t)a->top_k,
        .top_p = (float)a->top_p,
        .min_p = (float)a->min_p,
        .repetition_penalty = (float)a->repetition_penalty,
        .presence_penalty = (float)a->presence_penalty,
        .frequency_penalty = (float)a->frequency_penalty,
        .penalty_decay = (float)a->penalty_decay,
        .seed = choices->seed,
        .biases = choices->biases,
        .n_biases = a->biases.count,
    };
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
