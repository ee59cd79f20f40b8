/* Multi-head latent attention (MLA): every head's keys and values are maps of one small latent,
 * beside a rotated key that all heads share. Only those two are cached. (DeepSeek-AI, 2024,
 * arXiv:2405.04434.) */
#ifndef MODELS_BLOCKS_LATENT_H
#define MODELS_BLOCKS_LATENT_H

#include "models/blocks/rope.h"

typedef struct Latent {
    size_t width, heads, latent;
    size_t query_rank; /* The width, where queries are projected in one step. */
    size_t plain_size, rotated_size, value_size;   /* Of one head. A key has the first two. */
    size_t plain_queries, rotated_queries, values; /* Of all heads together. */
    bool lacks_rope; /* The "rotated" parts stay as they are projected. */
    Rope rope;
    Presence low_rank_queries;
    const Weight *q_down, *q, *rotated_q, *down, *rotated_k, *query_to_latent, *latent_to_value, *o;
    Norm q_norm, norm;
} Latent;

extern const WeightTable latent_weights;

/* `angles` are rope_angles() of w->rope, or NO_VALUE if it lacks that. */
Value latent_attention(Plan *p, const Latent *w, Value x, Value angles);

/* The caller has set `lacks_rope`. `layer` is one that attends, whose tensors tell the queries'
 * rank. */
gander_status latent_configure(Network *n, Latent *w, size_t layer, gander_error *err);

/* As attention_hash(). */
void latent_hash(Network *n, const Latent *w, size_t state_heads);

#endif
