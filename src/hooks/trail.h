/* Effective attention. Every recurrence here is, with S as [key, value],
 *
 *     S_t = A_t S_t-1 + write_t v_t^T,   A_t = diag(decay_t) - removal_t erase_t^T,
 *
 * so token i reads token j's value with the weight q_i^T A_i ... A_j+1 write_j. A trail keeps those
 * four vectors for one head of one sequence, back to a state that it takes as given. */
#ifndef HOOKS_TRAIL_H
#define HOOKS_TRAIL_H

#include "plan/plan.h"

enum { TRAIL_DECAY, TRAIL_REMOVAL, TRAIL_ERASE, TRAIL_WRITE, TRAIL_VECTORS };

typedef struct HeadShape {
    size_t keys, values;
} HeadShape;

typedef struct Trail {
    HeadShape shape;
    size_t start, count; /* In tokens. */
    float *numbers;      /* The state at the start, and then each token's vectors. */
    size_t capacity;
    uint64_t seal; /* A hash of the state at the end. */
} Trail;

/* A sequence's, by Probe.first_head plus the head. */
typedef struct Trails {
    Trail *items;
    size_t count, capacity;
} Trails;

static inline HeadShape head_shape(const RecurrenceOp *op)
{
    return (HeadShape){op->key_size, op->value_size};
}

bool trail_reserve(Trails *trails, size_t index, HeadShape shape, size_t n_tokens);
void trails_free(Trails *trails);

/* Goes on if the trail ended at this position with this state, and otherwise starts anew. So it
 * needs no word of a rewind, a load, an edit between steps, or a step without the hook. */
void trail_resume(Trail *trail, size_t position, const float *state);
void trail_restart(Trail *trail, size_t position, const float *state);
void trail_append(Trail *trail, const float *vectors);
void trail_seal(Trail *trail, const float *state);

/* How `query` reads the state at the trail's end: `weights` for each of `keys` positions, and what
 * is `carried` from the start. Either may be NULL. `scratch` holds a key. */
struct Kernels;
void trail_attend(const Trail *trail, const struct Kernels *kernels, const float *query,
                  float *weights, size_t keys, float *carried, float *scratch);

#endif
