/* Grouped-query attention with RoPE, and optionally a window, norms on each head and a gate. */
#ifndef MODELS_BLOCKS_ATTENTION_H
#define MODELS_BLOCKS_ATTENTION_H

#include "models/blocks/rope.h"

typedef struct Attention {
    size_t width, heads, kv_heads, head_size;
    size_t queries, keys; /* The sizes of all heads together. */
    size_t window;        /* How many positions a query sees, or 0 for all. */
    bool lacks_rope;      /* Only the causal mask tells it of positions. */
    Rope rope;
    float scale, epsilon;
    Presence qkv_bias, output_bias, qk_norm, gated, gate_bias;
    Presence gated_by_head; /* The gate has one number for each head, and not for each value. */
    Linear q, gate, k, v, o;
    const Weight *head_gate;
    const Weight *output_scale; /* A vector that multiplies the result, or NULL. */
    Norm q_norm, k_norm;
} Attention;

extern const WeightTable attention_weights;

/* `angles` are rope_angles() of w->rope, which the layers that turn alike share; or NO_VALUE if it
 * lacks that. */
Value attention(Plan *p, const Attention *w, Value x, Value angles);

/* The same, but each query sees only the blocks that an indexer has chosen for it. */
Value attention_to_blocks(Plan *p, const Attention *w, Value x, Value angles, Value chosen,
                          size_t block_size);

/* The caller has set `qk_norm`, the gate's kind, and `qkv_bias` if every model of its kind has one,
 * and may have set `lacks_rope` and a default `head_size`.
 * It sets `window` afterwards. `rotated_share` is as for rope_configure(). */
gander_status attention_configure(Network *n, Attention *w, float rotated_share, gander_error *err);

/* Sets *out to each layer's window, or 0, in the network's memory. A list of layer_types says
 * which layers slide, and may also name `other_type` unless that is NULL. GGUF has a pattern
 * instead. Without either, those from `first_sliding` on do. */
gander_status attention_read_windows(Network *n, size_t first_sliding, const char *other_type,
                                     const size_t **out, gander_error *err);

/* For a model whose windows are unknown: limits the context to sliding_window, if layers have one.
 * A list of layer_types overrides `slides`, and may name only full attention and `other_type`. */
gander_status attention_limit_window(Network *n, bool slides, const char *other_type,
                                     gander_error *err);

/* Adds it to the fingerprint, after rope_load(). `state_heads` are those of a hybrid's recurrent
 * layers, or 0. */
void attention_hash(Network *n, const Attention *w, size_t state_heads);

#endif
