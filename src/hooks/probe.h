/* Serving one tap. What hooks want and the step never formed is computed here, on the side, and
 * takes the place of the step's own result only where a hook has edited it. */
#ifndef HOOKS_PROBE_H
#define HOOKS_PROBE_H

#include "backend/cpu/kernels.h"
#include "hooks/hooks.h"

typedef struct ProbeCall {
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
} ProbeCall;

/* Not zeroed, and the same each time that a probe asks in the same order. */
static inline void *probe_take(ProbeCall *call, size_t count, size_t size)
{
    size_t at = call->used;
    call->used = plus(at, plus(times(count, size), CACHE_LINE) / CACHE_LINE * CACHE_LINE);
    return call->memory ? call->memory + at : NULL;
}

#define TAKE(call, type, count) ((type *)probe_take(call, count, sizeof(type)))

gander_status probe_norm(ProbeCall *call, gander_error *err);
gander_status probe_router(ProbeCall *call, gander_error *err);
gander_status probe_results(ProbeCall *call, gander_error *err);
gander_status probe_latent_heads(ProbeCall *call, gander_error *err);
gander_status probe_attention(ProbeCall *call, gander_error *err);
gander_status probe_before_recurrence(ProbeCall *call, gander_error *err);
gander_status probe_after_recurrence(ProbeCall *call, gander_error *err);

/* The matrix that one head has in a stack, as dense floats. */
gander_status read_head_matrix(const ProbeCall *call, const Weight *stack, size_t head, float *out,
                               gander_error *err);

/* Whether some hook on one of a probe's points, from `first` to `last`, wants this head. */
static inline bool probe_wants_head(const Hooks *hooks, const Probe *probe, size_t first,
                                    size_t last, size_t head)
{
    for (size_t i = first, count; i <= last; i++) {
        const Hook *hook = hooks_at(hooks, probe->points[i], &count);
        for (; count > 0; count--, hook++)
            if (indices_have(hook->client->heads, head))
                return true;
    }
    return false;
}

#endif
