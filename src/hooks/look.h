/* Serving one tap. What hooks want and the step never formed is computed here, on the side, and
 * takes the place of the step's own result only where a hook has edited it. */
#ifndef HOOKS_LOOK_H
#define HOOKS_LOOK_H

#include "backend/cpu/kernels.h"
#include "hooks/hooks.h"

typedef struct Look {
    Hooks *hooks;
    const Plan *plan;
    const Probe *probe;
    const Op *op; /* The one that is looked into. */
    const Kernels *kernels;
    uint8_t *memory;
    size_t used;

    /* Without these, a probe only takes its memory and returns: that is how it is measured. */
    float *const *values;
    const Rows *rows;
    size_t n_spans;
} Look;

/* Not zeroed, and the same each time that a probe asks in the same order. */
void *look_take(Look *look, size_t count, size_t size);
#define TAKE(look, type, count) ((type *)look_take(look, count, sizeof(type)))

gander_status look_at_norm(Look *look, gander_error *err);
gander_status look_at_router(Look *look, gander_error *err);
gander_status look_at_results(Look *look, gander_error *err);
gander_status look_at_latent_heads(Look *look, gander_error *err);
gander_status look_at_attention(Look *look, gander_error *err);
gander_status look_before_recurrence(Look *look, gander_error *err);
gander_status look_after_recurrence(Look *look, gander_error *err);

/* The matrix that one head has in a stack, as dense floats. */
gander_status read_head_matrix(const Look *look, const Weight *stack, size_t head, float *out,
                               gander_error *err);

/* Whether some hook on one of a probe's points, from `first` to `last`, wants this head. */
bool probe_wants_head(const Hooks *hooks, const Probe *probe, size_t first, size_t last,
                      size_t head);

#endif
