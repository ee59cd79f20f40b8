/* The vision tower of Qwen3.5 and its successors. It is a network of its own, whose rows are the
 * patches of one image, and whose plan has several passes; see plan_next_pass(). */
#ifndef MODELS_QWEN_TOWER_H
#define MODELS_QWEN_TOWER_H

#include "models/architecture.h"

/* The ports of its plan. The host computes the first three, from a Patching. */
#define PORT_PIXELS "pixels"
#define PORT_PLACES "places"
#define PORT_ANGLES "angles"
/* It keeps the next two for each patch, from one pass to the next. */
#define PORT_RESIDUAL "residual"
#define PORT_QUERIES "queries"
#define PORT_EMBEDDINGS "embeddings" /* The last pass has a row for each token, and gives this. */

enum { COLOURS = 3 };

/* How an image becomes the tower's rows. */
typedef struct Patching {
    size_t patch_side; /* In pixels. */
    size_t token_side; /* In patches. */
    size_t min_pixels, max_pixels;
    float mean[COLOURS], deviation[COLOURS];
    size_t head_size;
    size_t table_side; /* The learned positions are a square table of rows. */
    const Weight *table;
    size_t out_width;
} Patching;

extern const Architecture qwen_tower_architecture;

static inline const Patching *tower_patching(const Network *tower)
{
    return tower->model; /* The tower's struct begins with it. */
}

#endif
