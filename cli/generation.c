/* What `run` and `chat` share: the sampling options, and showing what a model says. */
#include "cli.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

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

static void override(float *setting, double given)
{
    if (!isnan(given))
        *setting = (float)given;
}

gander_sampling choose_sampling(const Arguments *a, const Choices *choices,
                                const gander_model *model)
{
    gander_sampling s = {.size = sizeof s};
    gander_model_sampling(model, &s);
    if (a->temperature == 0) /* Whoever asks for the likeliest token means the model's own. */
        s.repetition_penalty = s.presence_penalty = s.frequency_penalty = 0;
    override(&s.temperature, a->temperature);
    override(&s.top_p, a->top_p);
    override(&s.min_p, a->min_p);
    override(&s.repetition_penalty, a->repetition_penalty);
    override(&s.presence_penalty, a->presence_penalty);
    override(&s.frequency_penalty, a->frequency_penalty);
    override(&s.penalty_decay, a->penalty_decay);
    s.top_k = a->top_p == 0 ? 1 : (int32_t)size_or(a->top_k, (size_t)s.top_k);
    s.seed = choices->seed;
    s.biases = choices->biases;
    s.n_biases = a->biases.count;
    return s;
}

/* A model's control characters must not drive a terminal. A pipe gets every byte. */
void print_text(FILE *out, const char *text, size_t length)
{
    bool terminal = isatty(fileno(out));
    for (const char *c = text; length--; c++)
        fputc(terminal && iscntrl((unsigned char)*c) && !isspace((unsigned char)*c) ? '?' : *c,
              out);
}

const char *finish_name(gander_finish finish)
{
    static const char *const names[] = {"interrupted", "eos", "stop", "length", "context"};
    return names[finish];
}
