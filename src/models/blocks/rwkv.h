/* What the generations of RWKV share. */
#ifndef MODELS_BLOCKS_RWKV_H
#define MODELS_BLOCKS_RWKV_H

#include "models/blocks/decoder.h"

/* The norm that follows the embedding. */
typedef struct FirstNorm {
    size_t width;
    Norm norm;
} FirstNorm;

typedef struct RwkvHeads {
    size_t size;
    float epsilon; /* Of the group norm. */
} RwkvHeads;

typedef struct LowRank {
    const Weight *down, *up, *bias;
} LowRank;

Value low_rank(Plan *p, LowRank w, Value x, Activation inner, Activation outer);

/* The channel mix, after its token shift. */
Value squared_relu_network(Plan *p, const Weight *up, const Weight *down, Value x);

/* Hook points for a recurrence's r, k, v and decay. */
void tap_recurrence(Plan *p, Recurrence *in, size_t heads);

gander_status rwkv_configure(Network *n, Norms *norms, gander_error *err);
gander_status rwkv_bind_ends(Network *n, FirstNorm *first, gander_error *err);
extern const WeightTable layer_norms; /* For Norms. */

/* `by_head` is a tensor of shape [heads, size], or NULL. */
gander_status rwkv_configure_heads(Network *n, RwkvHeads *heads, const Tensor *by_head,
                                   gander_error *err);

/* Checks that the heads fill the width, and adds them to the fingerprint. It comes after binding,
 * since a misshapen tensor is the likelier cause, and has the better message. */
gander_status rwkv_check_heads(Network *n, const RwkvHeads *heads, gander_error *err);

/* The defaults of the authors' `rwkv` package. */
#define RWKV_SAMPLING                                                                          \
    {                                                                                          \
        .temperature = 1, .top_p = 0.85f, .presence_penalty = 0.2f, .frequency_penalty = 0.2f, \
        .penalty_decay = 0.996f                                                                \
    }

#endif
