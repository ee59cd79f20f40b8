/* Reading the embedding, the final norm and the head, as F32. They are never folded or centred. */
#ifndef GANDER_WEIGHTS_H
#define GANDER_WEIGHTS_H

#include "gander/runner.h"

/* `embed.weight` and `unembed.weight` are [vocabulary, width]. `ln_final.weight`, and in a model
 * with layer norms `ln_final.bias`, are [width]. `out` gets the shape, and no data. */
GANDER_API gander_status gander_weight_describe(const gander_model *model, const char *name,
                                                gander_tensor *out, gander_error *err);

/* Reads some rows of such a weight. A vector is a single row. */
GANDER_API gander_status gander_weight_read(const gander_model *model, const char *name,
                                            size_t first_row, size_t n_rows, float *values,
                                            gander_error *err);

/* The logit lens: passes residuals [n_rows, width] through the final norm and the head, with the
 * arithmetic of a step, to logits [n_rows, vocabulary]. No hook fires. In a model with several
 * streams, the residuals are [n_rows, streams, width]. */
GANDER_API gander_status gander_unembed(gander_runner *runner, const float *residuals,
                                        size_t n_rows, float *logits, gander_error *err);

#endif
