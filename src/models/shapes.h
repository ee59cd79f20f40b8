/* Holding tensors to the shapes and types that a model needs. */
#ifndef MODELS_SHAPES_H
#define MODELS_SHAPES_H

#include "models/binding.h"

enum { SHAPE_SIZE = 24 * GANDER_MAX_RANK };

/* Refuses sizes so large that arithmetic on them could overflow. */
gander_status check_dims(const Network *network, gander_error *err);

/* Takes the sizes that are still unknown from a weight's tensor. */
void learn_dims(Network *network, const Form *form, const Tensor *tensor);

gander_status check_tensor(const Tensor *tensor, const Place *place, gander_error *err);

/* Also sets the source's block size. */
gander_status check_scales(const Network *network, Source *source, gander_error *err);

void spell_expected_shape(const Place *place, char out[SHAPE_SIZE]);

#endif
