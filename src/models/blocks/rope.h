/* Rotary position embeddings: their settings, in every spelling, and their frequencies. */
#ifndef MODELS_BLOCKS_ROPE_H
#define MODELS_BLOCKS_ROPE_H

#include "models/architecture.h"

/* Sets DIM_PAIRS from DIM_HEAD_SIZE, of which `share` turns. A config can only change a share
 * below 1. */
gander_status rope_configure(Network *network, float share, gander_error *err);

/* Sets the frequencies and their amplitude, after binding. YaRN also lengthens the context, and in
 * latent attention sharpens attention_scale. */
gander_status rope_complete(Network *network, gander_error *err);

#endif
