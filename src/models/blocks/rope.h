/* Rotary position embeddings: their settings, in every spelling, and their frequencies. */
#ifndef MODELS_BLOCKS_ROPE_H
#define MODELS_BLOCKS_ROPE_H

#include "models/architecture.h"

/* Some models give their full layers one RoPE, and their sliding layers another. */
typedef enum RopeLayers { ROPE_OF_ALL, ROPE_OF_FULL, ROPE_OF_SLIDING } RopeLayers;

typedef struct Rope {
    RopeLayers layers;            /* The architecture sets these two. */
    bool default_is_proportional; /* Its configs say rope_type "default" for that. */
    size_t pairs;                 /* Of each head's dimensions, that turn. */
    /* YaRN sharpens attention by an amplitude on the dimensions that turn. Where the architecture
     * sets `sharpens_scores`, as DeepSeek does, it also gives a factor for the whole score. */
    bool sharpens_scores;
    float amplitude, score_factor;
    RopeSections sections; /* For a family that takes images. */
    Presence divided;
    const Weight *frequencies;
    const Weight *divisors; /* GGUF's form of a scaling that differs by pair, or NULL. */
} Rope;

/* Decides how many pairs turn: those in `share` of a head. A config can change a share below 1. */
gander_status rope_configure(Network *n, Rope *w, size_t head_size, float share, gander_error *err);

/* Reads the scaling, which may lengthen or limit the context, and computes the frequencies. */
gander_status rope_load(Network *n, Rope *w, gander_error *err);

/* Reads which pairs turn by which of an image token's three positions. */
gander_status rope_read_sections(Network *n, Rope *w, gander_error *err);

/* The rotation of the position `lag` tokens back. */
static inline Value rope_earlier_angles(Plan *p, const Rope *w, size_t lag)
{
    return op_angles(p, (AnglesOp){w->frequencies, w->amplitude, (uint32_t)lag, w->sections});
}

static inline Value rope_angles(Plan *p, const Rope *w)
{
    return rope_earlier_angles(p, w, 0);
}

#endif
