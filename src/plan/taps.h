/* Hook points, named within the current layer. Unhooked, these record nothing, and return what they
 * were given. Hooked, each records a tap and its Probe, which src/hooks serves on the host. So a
 * backend knows of one op for all hooks, and its own kernels compute the same bits either way. */
#ifndef PLAN_TAPS_H
#define PLAN_TAPS_H

#include "plan/plan.h"

/* How a point shows a value. */
typedef enum PointFlags {
    BY_HEADS = 1 << 0, /* The first axis counts heads. */
    HEADS_FIRST = 1 << 1 | BY_HEADS,
    OVER_KEYS = 1 << 2,
    READ_ONLY = 1 << 3,
    ON_REQUEST = 1 << 4,
    STEPWISE = 1 << 5,
    INTEGERS = 1 << 6,
} PointFlags;

Value tap(Plan *p, const char *name, Value x);
Value tap_heads(Plan *p, const char *name, Value x, size_t heads); /* Shown as [heads, size]. */
Value tap_gates(Plan *p, const char *name, Value x);               /* One number for each head. */
Value tap_parts(Plan *p, const char *name, Value x, size_t parts, unsigned flags);

/* The named inputs and outputs of a side plan: taps that are always recorded, at which the host
 * gives a row of floats for each token, or takes one. */
Value plan_input(Plan *p, const char *name, size_t width);
void plan_output(Plan *p, const char *name, Value x);

/* Each of these four follows the op that it looks into, and returns that op's result. */
Value tap_norm(Plan *p, const char *name);
Value tap_attention(Plan *p);
Value tap_router(Plan *p, Value *shares);
Value tap_recurrence_out(Plan *p, size_t index);

/* Comes before a recurrence, which is not yet recorded, and gives the `index` for its result. */
size_t tap_recurrence_in(Plan *p, const Op *op);

/* Each head's share of matrix x, times `factors` unless NULL. The heads of `x` are in the order of
 * tiled_head(). */
void tap_results(Plan *p, const char *name, const Weight *matrix, const Weight *factors, Value x,
                 size_t heads, size_t key_heads);

/* Shows latent attention's two-part queries as one, and the keys and values that it never forms. */
struct LatentInputs;
void tap_latent_heads(Plan *p, struct LatentInputs *x);

#endif
