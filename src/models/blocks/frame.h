/* What all architectures share: an embedding, a residual stream to which each layer adds a mix of
 * tokens and a feed-forward, each after a norm, and a head. */
#ifndef MODELS_BLOCKS_FRAME_H
#define MODELS_BLOCKS_FRAME_H

#include "models/architecture.h"

/* Reads the settings of a frame with RMS norms, or with RWKV's layer norms, and makes its layers.
 */
gander_status transformer_frame(Network *network, const Block *mixer, const Block *feed_forward,
                                gander_error *err);
gander_status rwkv_frame(Network *network, const Block *mixer, const Block *feed_forward,
                         gander_error *err);

/* Returns the logits. */
Value frame_record(Plan *p, const Network *network);

/* Only the final norm and the head, after one hook point at which the residuals go in. */
Value frame_record_lens(Plan *p, const Network *network);

typedef struct NamedWeight {
    const char *name;
    const Weight *weight; /* NULL after the last. */
} NamedWeight;

NamedWeight frame_weight(const Network *network, size_t index);

/* GGUF's form of scalings that differ by pair: those that the file has, or room for some to be
 * written. */
const Weight *frame_rope_divisors(const Network *network);
float *frame_add_rope_divisors(Network *network);

#endif
