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
    bool has_logits;
    bool invalid;
    bool in_step; /* To notice a state that is given twice. */
};

/* Gets all the memory that `n_tokens` more need, and sole use of the pages that they go in. */
gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err);

gander_status state_check_valid(const gander_state *state, gander_error *err);

#endif
