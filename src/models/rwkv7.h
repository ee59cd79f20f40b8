/* RWKV-7's time mix, which ARWKV borrows. */
#ifndef MODELS_RWKV7_H
#define MODELS_RWKV7_H

#include "models/blocks/rwkv.h"

enum { MIX_R, MIX_W, MIX_K, MIX_V, MIX_A, MIX_G, MIX_COUNT };

typedef struct TimeMix {
    size_t width, decay_rank, rate_rank, value_rank, gate_rank;
    RwkvHeads heads;
    Presence gated, normed; /* ARWKV may lack the gate and the group norm. */
    const Weight *mix[MIX_COUNT], *r, *k, *v, *o, *k_k, *k_a, *r_k;
    LowRank decay, rate, value, gate;
    Norm group_norm;
} TimeMix;

extern const WeightTable rwkv7_time_mix_weights;

/* Layer 0 sets *first_v to its value, towards which every later layer moves its own. */
Value rwkv7_time_mix(Plan *p, const TimeMix *w, Value x, Value *first_v);

/* The caller has set `gated` and `normed`. */
gander_status rwkv7_configure_time_mix(Network *n, TimeMix *w, gander_error *err);

#endif
