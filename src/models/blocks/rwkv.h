/* What the generations of RWKV share. */
#ifndef MODELS_BLOCKS_RWKV_H
#define MODELS_BLOCKS_RWKV_H

#include "models/architecture.h"

typedef struct LowRank {
    const Weight *down, *up, *bias;
} LowRank;

Value low_rank(Plan *p, LowRank w, Value x, Activation inner, Activation outer);

/* The channel mix, after its token shift. */
Value squared_relu_network(Plan *p, const Weight *up, const Weight *down, Value x);

/* Hook points for a recurrence's r, k, v and decay. */
void tap_recurrence(Plan *p, Recurrence *in, size_t heads);

/* `by_head` is a tensor of shape [heads, size], or NULL. */
gander_status rwkv_configure_heads(Network *network, const Tensor *by_head, gander_error *err);
gander_status rwkv_complete(Network *network, gander_error *err);

/* The defaults of the authors' `rwkv` package. */
#define RWKV_SAMPLING                                                                          \
    {                                                                                          \
        .temperature = 1, .top_p = 0.85f, .presence_penalty = 0.2f, .frequency_penalty = 0.2f, \
        .penalty_decay = 0.996f                                                                \
    }

#endif
