/* The functions that models are written in. Each op_ function records an op, and returns its
 * result. */
#ifndef PLAN_OPS_H
#define PLAN_OPS_H

#include "plan/plan.h"

typedef struct Norm {
    const Weight *gain, *bias; /* The bias may be NULL, or both may. */
} Norm;

Value op_embed(Plan *p, const Weight *table);
/* See LookupOp. `ngrams` may be NULL, and otherwise outlives the plan. */
Value op_lookup(Plan *p, const Weight *table, const NgramHash *ngrams);
Value op_matmul(Plan *p, const Weight *matrix, Value x);
Value op_bias(Plan *p, Value x, const Weight *bias);     /* Returns `x` for a NULL bias. */
Value op_scale(Plan *p, Value x, const Weight *factors); /* Returns `x` for NULL factors. */
Value op_activate(Plan *p, Activation activation, Value x);
Value op_add(Plan *p, Value a, Value b);
Value op_multiply(Plan *p, Value a, Value b);
Value op_lerp(Plan *p, Value from, Value to, Value fraction);
Value op_tile_heads(Plan *p, Value x, size_t heads, size_t key_heads);

Value op_times(Plan *p, Value x, float factor);               /* Returns `x` for a factor of 1. */
Value op_scale_heads(Plan *p, Value x, Value factors);        /* One factor for each head. */
Value op_gather(Plan *p, const Weight *vector, Value chosen); /* Each chosen expert's number. */

Value op_slice(Plan *p, Value x, size_t first, size_t count);
Value op_repeat(Plan *p, Value x, size_t copies);
Value op_sum_heads(Plan *p, Value x, size_t heads); /* One number for each head. */
Value op_sum_parts(Plan *p, Value x, size_t parts); /* As wide as one part. */

/* Each of `heads` is normalised by itself. */
Value op_rms_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon);
Value op_layer_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon);

/* Blends each token with the one before, once for each of `n` mixes; a NULL mix gives the one
 * before. The sequence keeps its last token as the tensor `name`. */
void op_shift_mix(Plan *p, const char *name, Value x, const Weight *const *mixes, size_t n,
                  Value *mixed);

/* The rotation of each token's position, for op_rope() in every layer. */
Value op_angles(Plan *p, AnglesOp angles);
Value op_rope(Plan *p, Value x, Value angles, size_t heads);

/* A cache, once this step's entries are in it. Any later layer may attend to it. */
typedef struct Cached {
    size_t cache;
    Value written;
} Cached;

/* Gives the sequence a cache, and puts each token's keys and values in it. A `window` of 0 keeps
 * every token. Its group is the first from Plan.cache_group on that has no other window. */
Cached op_cache(Plan *p, Value k, Value v, size_t kv_heads, size_t window);

/* Replaces this step's entries, so that all layers of an encoder need only one cache. `k` and `v`
 * must depend on every attention that read the old entries. */
Cached op_cache_again(Plan *p, Cached old, Value k, Value v);

/* A cache as op_cache() gives it, for op_cache_again() to write later. */
Cached empty_cache(Plan *p, size_t kv_heads, size_t key_size, size_t value_size);

/* The next cache of SOURCE_GROUP, which an encoder writes and its decoder reads. A decoder declares
 * these after all of its own. */
Cached source_cache(Plan *p, size_t kv_heads, size_t key_size, size_t value_size);

/* Caches `k` at the last token of each block, and returns the numbers of the `n_chosen` blocks
 * that the heads of `q` score best. It adds the hook point of that choice. */
Value op_choose_blocks(Plan *p, Value q, Value k, size_t block_size, size_t n_chosen);

/* See AttentionOp. All but the first two may be left out. */
typedef struct AttentionOptions {
    size_t heads;
    float scale;
    bool unmasked;
    const Weight *position_bias;
    Value chosen_blocks;
    size_t block_size;
} AttentionOptions;

/* It adds the hook points of its scores and pattern. */
Value op_attend(Plan *p, Value q, Cached cached, AttentionOptions options);

/* Causal attention over all that the sequence has seen: op_cache(), and then op_attend(). */
Value op_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads, float scale);

/* The same, where every head's keys and values are linear maps of one cached latent. */
typedef struct LatentInputs {
    Value q, rotated_q, latent, rotated_k;
    const Weight *query_to_latent, *latent_to_value; /* A matrix for each head. */
} LatentInputs;

Value op_latent_attention(Plan *p, const LatentInputs *x, float scale);

/* Says that RoPE turned the keys of the latest cache, so that a context shift can turn them
 * back. */
void note_cache_rotation(Plan *p, const Weight *frequencies);

/* activation(a causal convolution of each channel + bias). `taps` has a row for each token that it
 * spans, oldest first, and `bias` may be NULL. The sequence keeps its last inputs as `name`. */
Value op_convolve(Plan *p, const char *name, Value x, const Weight *taps, const Weight *bias,
                  Activation activation);

/* The same, with taps that are `dilation` tokens apart. */
Value op_convolve_dilated(Plan *p, const char *name, Value x, const Weight *taps,
                          const Weight *bias, Activation activation, size_t dilation);

/* What a recurrence reads. The delta rule's q is `r`. Its beta, and RWKV-7's a, are `rate`.
 * Mamba-2's C, B, x and step are `r`, `k`, `v` and `rate`. */
typedef struct Recurrence {
    Value r, log_decay, k, v, rate, erase_key;
} Recurrence;

/* Turns the projection x->k into the keys that write and erase, given x->rate. */
void op_rwkv7_keys(Plan *p, Recurrence *x, const Weight *k_k, const Weight *k_a, size_t heads);

/* Keeps `heads` states, which share the `key_heads` of r and k. It adds the hook points of its
 * state and its result. */
Value op_recurrence(Plan *p, RecurrenceRule rule, const Recurrence *x, size_t heads,
                    size_t key_heads);
Value op_wkv_bonus(Plan *p, const Recurrence *x, const Weight *bonus, size_t heads);

/* Returns the chosen experts' numbers, best first, and adds its hook points. `bias` may be NULL. */
Value op_route(Plan *p, Value logits, const Weight *bias, Routing routing, Value *shares);

/* The result has a part for each chosen expert. `x` is one input for all, or has a part for
 * each. */
Value op_experts(Plan *p, const Weight *matrices, Value x, Value chosen);
Value op_combine(Plan *p, Value parts, Value shares);

/* ---- Hook points ----
 *
 * Each is named within the current layer. Unhooked, a tap function records nothing, and returns
 * what it was given. Hooked, it records a tap and its Probe, which src/hooks serves on the host. So
 * a backend knows one op for all hooks, and its own kernels compute the same bits either way. */

/* How a point shows a value. */
typedef enum PointFlags {
    BY_HEADS = 1 << 0, /* The first axis counts heads. */
    HEADS_FIRST = 1 << 1 | BY_HEADS,
    OVER_KEYS = 1 << 2,
    READ_ONLY = 1 << 3,
    ON_REQUEST = 1 << 4,
    STEPWISE = 1 << 5,
    INTEGERS = 1 << 6,
    OVER_SOURCE = 1 << 7 | OVER_KEYS,
} PointFlags;

Value tap(Plan *p, const char *name, Value x);
Value tap_on_request(Plan *p, const char *name, Value x); /* Read-only, and computed on request. */
Value tap_heads(Plan *p, const char *name, Value x, size_t heads); /* Shown as [heads, size]. */
Value tap_gates(Plan *p, const char *name, Value x);               /* One number for each head. */
Value tap_parts(Plan *p, const char *name, Value x, size_t parts, unsigned flags);

/* A plan's named inputs and outputs: taps that are always recorded, at which the host gives a row
 * of floats for each token, or takes one. The name must outlive the plan. */
Value plan_input(Plan *p, const char *name, size_t width);
void plan_output(Plan *p, const char *name, Value x);

/* All rows go through the ops so far, a chunk at a time, before any goes through the next ones.
 * Only outputs and caches last into the next pass. */
void plan_next_pass(Plan *p);

/* Adds the hook points of the norm that was just recorded, and returns that norm's result. */
Value tap_norm(Plan *p, const char *name);

/* Each head's share of matrix x, times `factors` unless NULL. The heads of `x` are in the order of
 * tiled_head(). */
void tap_results(Plan *p, const char *name, const Weight *matrix, const Weight *factors, Value x,
                 size_t heads, size_t key_heads);

/* Shows latent attention's two-part queries as one, and the keys and values that it never forms. */
void tap_latent_heads(Plan *p, LatentInputs *x);

#endif
