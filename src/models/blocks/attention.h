/* Grouped-query attention with RoPE, and optionally norms on each head and a gate. */
#ifndef MODELS_BLOCKS_ATTENTION_H
#define MODELS_BLOCKS_ATTENTION_H

#include "models/blocks/rope.h"

typedef struct Attention {
    size_t width, heads, kv_heads, head_size;
    size_t queries, keys; /* The sizes of all heads together. */
    Rope rope;
    float scale, epsilon;
    Presence qkv_bias, output_bias, qk_norm, gated, gate_bias;
    Linear q, gate, k, v, o;
    Norm q_norm, k_norm;
} Attention;

extern const WeightTable attention_weights;

/* `angles` are rope_angles() of w->rope, which the layers that turn alike share. */
Value attention(Plan *p, const Attention *w, Value x, Value angles);

/* The caller has set `qk_norm`, `gated`, and `qkv_bias` if every model of its kind has one.
 * `rotated_share` is as for rope_configure(). */
gander_status attention_configure(Network *n, Attention *w, float rotated_share, gander_error *err);

/* Limits the context to the sliding window, if layers have one. A list of layer_types overrides
 * `slides`, and may name only full attention and `other_type`. */
gander_status attention_limit_window(Network *n, bool slides, const char *other_type,
                                     gander_error *err);

/* Adds it to the fingerprint, after rope_load(). `state_heads` are those of a hybrid's recurrent
 * layers, or 0. */
void attention_hash(Network *n, const Attention *w, size_t state_heads);

#endif
