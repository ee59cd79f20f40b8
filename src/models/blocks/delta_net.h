/* Gated DeltaNet: each head keeps a matrix that decays, and whose value at a key is moved towards a
 * new one. (Yang, Kautz and Hatamizadeh, 2024, arXiv:2412.06464.) */
#ifndef MODELS_BLOCKS_DELTA_NET_H
#define MODELS_BLOCKS_DELTA_NET_H

#include "models/architecture.h"

typedef struct DeltaNet {
    size_t width, heads, key_heads, value_size, taps;
    size_t keys, values; /* The sizes of all heads together. */
    size_t tile_groups;  /* The key heads if the columns of `o` are tiled, and otherwise 1. */
    float epsilon;
    Activation gate;              /* Of the output. */
    Presence grouped_projections; /* Files hold them key head by key head. */
    const Weight *q, *k, *v, *z, *beta, *alpha, *o;
    const Weight *q_taps, *k_taps, *v_taps;
    const Weight *step_bias, *decay_rate; /* The rate is negative. */
    Norm q_norm, k_norm, norm;            /* The first two have constant gains. */
} DeltaNet;

Value delta_net(Plan *p, const DeltaNet *w, Value x);

/* `tiled` says that the architecture's GGUF files tile the value heads. */
gander_status delta_net_configure(Network *n, DeltaNet *w, bool tiled, gander_error *err);
gander_status delta_net_bind(Network *n, DeltaNet *w, size_t layer, gander_error *err);

#endif
