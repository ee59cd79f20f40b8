/* Rotary position embeddings: their settings, in every spelling, and their frequencies. */
#ifndef MODELS_ROPE_H
#define MODELS_ROPE_H

#include "models/architecture.h"

/* Sets network->rotated, once network->head_size is known. */
gander_status rope_configure(Network *network, gander_error *err);

/* Binds the frequency of each pair. `divisors` is GGUF's form of llama3 scaling, or NULL. */
gander_status rope_frequencies(Network *network, const Weight *divisors, const Weight **out,
                               gander_error *err);

#endif
