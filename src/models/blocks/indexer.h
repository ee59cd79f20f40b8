/* An indexer chooses which blocks of earlier tokens each query of an attention may see. It keeps
 * one small key for each block, and scores those with a few heads of its own. */
#ifndef MODELS_BLOCKS_INDEXER_H
#define MODELS_BLOCKS_INDEXER_H

#include "models/blocks/rope.h"

typedef struct Indexer {
    size_t width, heads, head_size;
    size_t queries;            /* The size of all heads together. */
    size_t block_size, budget; /* In tokens. */
    float epsilon;
    const Weight *q, *k;
    Norm q_norm, k_norm;
    const Weight *mean_taps; /* A convolution with these gives the mean over a block. */
} Indexer;

/* Returns the chosen blocks. `rope` and `angles` are the attention's. */
Value indexer(Plan *p, const Indexer *w, Value x, const Rope *rope, Value angles);

gander_status indexer_configure(Network *n, Indexer *w, const Rope *rope, gander_error *err);
gander_status indexer_bind(Network *n, Indexer *w, size_t layer, gander_error *err);

#endif
