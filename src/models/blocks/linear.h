/* A matrix with a bias that may be NULL, and its two rows of a table. */
#ifndef MODELS_BLOCKS_LINEAR_H
#define MODELS_BLOCKS_LINEAR_H

#include "models/block.h"

typedef struct Linear {
    const Weight *matrix, *bias;
} Linear;

static inline Value linear(Plan *p, Linear w, Value x)
{
    return op_bias(p, op_matmul(p, w.matrix, x), w.bias);
}

/* For a file that defines FIELD(). */
/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define LINEAR(field, rows, columns, hf, gguf, flags, bias_feature) \
    {FIELD(field.matrix), ROLE_MATRIX, rows, columns, {hf ".weight", gguf ".weight"}, flags}, \
    {FIELD(field.bias), ROLE_VECTOR, rows, DIM_ONE, {hf ".bias", gguf ".bias"}, flags, bias_feature}
/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

#endif
