/* Named arrays, and the safetensors files that carry them to other programs. */
#ifndef GANDER_TENSOR_H
#define GANDER_TENSOR_H

#include "gander/base.h"

#define GANDER_MAX_RANK 6

typedef enum gander_element { GANDER_F32, GANDER_I32 } gander_element;

/* A view of dense, row-major values. It owns nothing. */
typedef struct gander_tensor {
    const char *name;
    gander_element element;
    size_t rank;
    size_t shape[GANDER_MAX_RANK];
    void *data;
} gander_tensor;

/* Writes a safetensors file, whole or not at all: after a failure `path` is as it was.
 * `progress` may be NULL. */
GANDER_API gander_status gander_tensors_save(const char *path, const gander_tensor *tensors,
                                             size_t n_tensors, const gander_progress *progress,
                                             gander_error *err);

#endif
