/* An n-gram embedding: hashes of the last few tokens choose rows of a very large table. Each
 * residual stream takes as much of those rows as it agrees with them. */
#ifndef MODELS_BLOCKS_NGRAM_EMBEDDING_H
#define MODELS_BLOCKS_NGRAM_EMBEDDING_H

#include "models/blocks/streams.h"

typedef struct NgramEmbedding {
    size_t width, streams, all; /* `all` is the width of the streams together. */
    size_t heads, row_size;     /* Each head reads one row. */
    size_t embedded;            /* The size of all heads' rows together. */
    size_t table_rows, taps;
    float epsilon;
    NgramHash hash;
    const Weight *table, *key, *value, *convolution;
    Norm key_norm, query_norm, convolution_norm;
} NgramEmbedding;

/* Returns what is added to the streams. */
Value ngram_embedding(Plan *p, const NgramEmbedding *w, Value streams);

/* Reads the settings, and binds the weights. */
gander_status ngram_embedding_load(Network *n, NgramEmbedding *w, size_t layer, gander_error *err);

#endif
