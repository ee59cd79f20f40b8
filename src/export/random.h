/* Weights for an invented network, scaled so that its activations stay near 1. */
#ifndef EXPORT_RANDOM_H
#define EXPORT_RANDOM_H

#include "models/loading/binding.h"

/* As binding_read(). A value depends only on the seed and on which value it is, so neither the
 * file's layout nor the number of threads changes the model. */
void random_read(const Network *network, uint64_t seed, const Binding *b, size_t entry,
                 size_t first_row, size_t n_rows, float *out);

#endif
