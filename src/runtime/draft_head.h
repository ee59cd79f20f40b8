/* Running a model's draft head, to guess the tokens that follow those of a state. */
#ifndef RUNTIME_DRAFT_HEAD_H
#define RUNTIME_DRAFT_HEAD_H

#include "runtime/state.h"

/* One sequence's part in a pass of the head. */
typedef struct HeadInput {
    gander_state *state; /* It does not advance. The head's cache gains an entry beyond its end. */
    size_t depth;        /* How many passes came before this one since the state's last token. */
    int32_t token;       /* At depth 0 the token that was sampled last, and then the last guess. */
    float *hidden;       /* Room for head_floats(), which each pass leaves for the next. */
    const float *logits; /* The result. It lasts until the next pass. */
} HeadInput;

typedef struct HeadRunner HeadRunner;

gander_status head_runner_create(const gander_model *model, HeadRunner **out, gander_error *err);
void head_runner_free(HeadRunner *runner);

/* Reading the whole output matrix would cost more than the head itself. Vocabularies are ordered
 * roughly by frequency, so a pass scores only the first ids. This gives how many are needed to
 * include `token`, rounded up to one of a few sizes. */
size_t head_logits_for(const gander_model *model, int32_t token);

/* `n_logits` comes from head_logits_for(). Each state must have room for `depth` + 1 more tokens.
 */
gander_status head_run(HeadRunner *runner, HeadInput *inputs, size_t n_inputs, size_t n_logits,
                       gander_error *err);

#endif
