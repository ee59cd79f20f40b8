/* What decoders have in common: an embedding, a residual stream, and a head. Each layer adds a mix
 * of tokens and then a feed-forward to the stream, and each of the two reads it through a norm. */
#ifndef MODELS_BLOCKS_DECODER_H
#define MODELS_BLOCKS_DECODER_H

#include "models/blocks/feed_forward.h"

/* A layer's two norms. They are layer norms if they have a bias, and otherwise RMS norms. */
typedef struct Norms {
    size_t width;
    float epsilon;
    Norm mixer, feed_forward;
} Norms;

Value normalize(Plan *p, Norm norm, float epsilon, Value x);

/* The parts of a pre-norm layer around its two blocks, with their hook points. */
Value mixer_norm(Plan *p, const Norms *w, Value x);
Value add_mixer(Plan *p, Value x, Value mixed);
Value feed_forward_norm(Plan *p, const Norms *w, Value x);
Value add_feed_forward(Plan *p, Value x, Value fed);

/* Ends the layers, so that what follows is recorded outside them. */
Value final_norm(Plan *p, const Network *n, Value x);

/* The head's results for the final norm's, with the network's `logit_divisor`. */
Value head_logits(Plan *p, const Network *n, Value x);

/* Reads the settings that every transformer has: the network's own, and those of its norms and its
 * dense feed-forward. */
gander_status transformer_configure(Network *n, Norms *norms, Dense *dense, gander_error *err);

/* The same for a family that reads GGUF's constant factors, which the others refuse. */
gander_status scaled_transformer_configure(Network *n, Norms *norms, Dense *dense,
                                           gander_error *err);

/* A transformer's embedding, final norm and head, whose `self` is the Network; and its Norms. */
extern const WeightTable transformer_ends, ends_without_norm, rms_norms;

/* For other decoders. Reads the number of layers, and of those of a draft head. */
gander_status count_layers(Network *n, gander_error *err);

/* Reads the width, the vocabulary and whether the head is tied, once the layers
 * are counted. `embedding` is the table that has that weight. */
gander_status decoder_configure(Network *n, const WeightTable *embedding, gander_error *err);

#endif
