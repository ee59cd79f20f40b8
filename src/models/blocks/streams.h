/* Hyper-connections: the residual is several streams, each as wide as the model. A sublayer reads a
 * gated mean of the streams, and adds its result to each with a weight of its own. */
#ifndef MODELS_BLOCKS_STREAMS_H
#define MODELS_BLOCKS_STREAMS_H

#include "models/architecture.h"

enum { MAX_STREAMS = 32 };

typedef struct StreamMixer {
    size_t count, all; /* The streams, and their width together. */
    size_t rank;       /* Of the gates that read. */
    float epsilon;
    Norm norm;
    const Weight *down, *up;
    const Weight *inject; /* NULL in a final mixer, which writes nothing. */
} StreamMixer;

/* For a layer's token mixer and its feed-forward, and for the end of a trunk and a draft head. */
extern const WeightTable attention_mixer_weights, feed_forward_mixer_weights, final_mixer_weights,
    draft_mixer_weights;

typedef struct Reading {
    Value input;  /* For the sublayer. */
    Value shares; /* How much of its result each stream will get. */
} Reading;

/* `name` is that of the norm whose place it takes, and begins its hook points. */
Reading streams_read(Plan *p, const StreamMixer *w, const char *name, Value streams);
Value streams_write(Plan *p, Value streams, Reading reading, Value result);

/* Reads the sizes, and sets the network's number of streams. */
gander_status streams_configure(Network *n, StreamMixer *w, gander_error *err);

#endif
