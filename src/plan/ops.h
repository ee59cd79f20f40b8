/* The words that models are written in. Each records an op and returns its result. */
#ifndef PLAN_OPS_H
#define PLAN_OPS_H

#include "plan/plan.h"

typedef struct Norm {
    const Weight *gain, *bias; /* The bias may be NULL. */
} Norm;

/* A hook point, named within the current layer. Unhooked, it returns `x` and records nothing. */
Value tap(Plan *p, const char *name, Value x);
Value tap_heads(Plan *p, const char *name, Value x, size_t heads); /* Shown as [heads, size]. */

Value op_embed(Plan *p, const Weight *table);
Value op_matmul(Plan *p, const Weight *matrix, Value x);
Value op_bias(Plan *p, Value x, const Weight *bias); /* Returns `x` for a NULL bias. */
Value op_activate(Plan *p, Activation activation, Value x);
Value op_add(Plan *p, Value a, Value b);
Value op_multiply(Plan *p, Value a, Value b);
Value op_lerp(Plan *p, Value from, Value to, Value fraction);

Value op_rms_norm(Plan *p, Value x, Norm norm, float epsilon);
Value op_layer_norm(Plan *p, Value x, Norm norm, float epsilon);
Value op_group_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon);

/* Blends each token with the one before, once for each of `n` mixes. The sequence keeps its last
 * token as the tensor `name`. */
void op_shift_mix(Plan *p, const char *name, Value x, const Weight *const *mixes, size_t n,
                  Value *mixed);

/* The rotation of each token's position, for op_rope() in every layer. */
Value op_angles(Plan *p, const Weight *frequencies, float amplitude);
Value op_rope(Plan *p, Value x, Value angles, size_t heads);

/* Causal attention over all that the sequence has seen. Keys and values enter its cache. */
Value op_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads, float scale);

typedef struct Wkv7Inputs {
    Value r, log_decay, k, v, erase_key, a;
} Wkv7Inputs;

/* Turns the projection x->k into the keys that write and erase, given x->a. */
void op_rwkv7_keys(Plan *p, Wkv7Inputs *x, const Weight *k_k, const Weight *k_a, size_t heads);
Value op_wkv7(Plan *p, const Wkv7Inputs *x, size_t heads);
Value op_wkv_bonus(Plan *p, Value r, Value k, Value v, const Weight *r_k, size_t heads);

#endif
