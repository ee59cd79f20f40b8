/* Finding an architecture's weights in a checkpoint. */
#ifndef MODELS_BINDING_H
#define MODELS_BINDING_H

#include "models/architecture.h"

gander_status bind_weights(Network *network, gander_error *err);

/* The tensor of the weight at `field` of a layer's struct, or NULL. */
const Tensor *layer_tensor(const Network *network, size_t field, size_t layer);

/* Adds a vector that is computed and not read, and returns its values to be filled in. */
float *bind_computed(Network *network, size_t size, const Weight **out);

/* Decodes a bound vector while the checkpoint is open. */
void read_bound_vector(const Weight *vector, float *out);

#endif
