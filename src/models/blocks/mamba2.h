/* Mamba-2: each head keeps a matrix that decays, and gains an outer product at each token. A step
 * that depends on the token sets both how far it decays and how much it gains. (Dao and Gu, 2024,
 * arXiv:2405.21060.) */
#ifndef MODELS_BLOCKS_MAMBA2_H
#define MODELS_BLOCKS_MAMBA2_H

#include "models/architecture.h"

typedef struct Mamba2 {
    size_t width, heads, head_size, state_size, taps;
    size_t groups; /* The heads of a group share B and C, and are normalised together. */
    size_t inner, group_size, keys; /* The channels of all heads, of one group, and of all B. */
    float epsilon;
    Presence conv_bias;
    const Weight *z, *o;
    const Weight *x, *x_taps, *x_bias, *b, *b_taps, *b_bias, *c, *c_taps, *c_bias;
    const Weight *step, *step_bias, *decay_rate; /* The rate is the paper's A, and negative. */
    const Weight *skip, *skip_by_channel;        /* The paper's D, for each head or channel. */
    const Weight *output_scale;                  /* A vector that multiplies the result, or NULL. */
    Norm norm;
} Mamba2;

Value mamba2(Plan *p, const Mamba2 *w, Value u);

/* A family's names in config.json for the settings. */
typedef struct Mamba2Keys {
    const char *heads, *head_size, *state_size, *groups, *taps, *conv_bias;
} Mamba2Keys;

/* With no key for the head's size, the caller has set w->inner. */
gander_status mamba2_configure(Network *n, Mamba2 *w, Mamba2Keys keys, gander_error *err);
gander_status mamba2_bind(Network *n, Mamba2 *w, size_t layer, gander_error *err);

#endif
