/* The inputs of the runner's next step, to which prefill and decode each add theirs. */
#ifndef SCHEDULE_INPUTS_H
#define SCHEDULE_INPUTS_H

#include "schedule/request.h"

typedef struct StepInputs {
    gander_input *items;
    Draw **draws;       /* For each input, the token that a GPU may draw after it, or NULL. */
    Request **requests; /* For each input, whose it is. */
    size_t count, capacity;
    float *logits; /* [most_logit_rows, vocabulary], for inputs that need every token's. */
    size_t n_logit_rows, most_logit_rows, vocabulary;
} StepInputs;

static inline size_t free_logit_rows(const StepInputs *inputs)
{
    return inputs->most_logit_rows - inputs->n_logit_rows;
}

static inline float *take_logit_rows(StepInputs *inputs, size_t count)
{
    inputs->n_logit_rows += count;
    return inputs->logits + (inputs->n_logit_rows - count) * inputs->vocabulary;
}

static inline void add_input(StepInputs *inputs, Request *r, gander_input input, Draw *draw)
{
    input.size = sizeof input;
    input.state = r->state;
    input.sequence = r->given.sequence;
    r->has_input = true;
    inputs->requests[inputs->count] = r;
    inputs->draws[inputs->count] = draw;
    inputs->items[inputs->count++] = input;
}

#endif
