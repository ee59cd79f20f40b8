#ifndef RUNTIME_STATE_H
#define RUNTIME_STATE_H

#include "gander/state.h"
#include "runtime/model.h"

struct gander_state {
    const gander_model *model;
    float *slot;     /* The recurrent tensors. */
    uint8_t **pages; /* Of the KV cache. Forks share them until one writes. */
    int32_t *tokens;
    float *logits;
    size_t position, n_pages, page_capacity, token_capacity;
    size_t dropped, keep; /* See shift.c. */
    size_t shifted_at;    /* The position at the latest shift. */
    bool has_logits;
    bool invalid;
    bool in_step; /* To notice a state that is given twice. */
};

/* Gets all the memory that `n_tokens` more need, and sole use of the pages that they go in. */
gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err);

gander_status state_check_valid(const gander_state *state, gander_error *err);

/* The tokens that the KV cache holds. */
static inline size_t state_cached(const gander_state *state)
{
    return state->position - state->dropped;
}

/* How many more tokens fit before the context is full. */
static inline size_t state_room(const gander_state *state)
{
    size_t context = state->model->info.context;
    return context ? context - state_cached(state) : SIZE_MAX;
}

/* shift.c. A shift needs the pages that state_reserve() gets for the tokens that cause it. */
size_t state_kept(const gander_state *state);
size_t shift_scratch_floats(const gander_model *model);
void state_shift(gander_state *state, float *scratch);

#endif
