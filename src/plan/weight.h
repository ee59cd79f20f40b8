/* A model's weights, as ops and backends see them. */
#ifndef PLAN_WEIGHT_H
#define PLAN_WEIGHT_H

#include "base/memory.h"
#include "quant/quant.h"

enum { WEIGHT_ROW_GROUP = 32 }; /* Rows reach a backend in groups that start at multiples of it. */

/* NVFP4 and FP8 have too little range to do without factors for their stored values. There is one
 * for each matrix or, in FP8, for each block of it. A block has 1 or WEIGHT_ROW_GROUP rows. Its
 * columns are all of the matrix's, or a power of two from FEWEST_SCALED_COLUMNS. */
typedef struct WeightScales {
    size_t rows, columns; /* That share a factor. Both are 0 if the weight has none. */
    const float *values;  /* [entries][blocks down][blocks across], once the weight is loaded. */
} WeightScales;

enum { FEWEST_SCALED_COLUMNS = 16 };

/* `count` matrices [rows, columns] in their backend's layout, `stride` bytes apart: one, or one for
 * each expert or head. Or else vectors: rows of plain F32. */
typedef struct Weight {
    size_t rows, columns;
    DataType type;
    bool is_vector;
    void *data;
    size_t count, stride;
    /* Set if the matrices stay in their file, as dense rows. Then this says where each begins. */
    const uint8_t *const *mapped;
    struct Replicas *replicas; /* Private to the backends. */
    bool has_replica;          /* Some device has a copy in its own memory. */
    bool device_only;          /* Only devices have it, so there is no `data`. */
    size_t entry;              /* Its index in its stack. */
    WeightScales scales;
} Weight;

static inline size_t scales_in_row(const Weight *w)
{
    return w->scales.columns ? divide_up(w->columns, w->scales.columns) : 0;
}

static inline size_t scales_in_matrix(const Weight *w)
{
    return w->scales.rows ? divide_up(w->rows, w->scales.rows) * scales_in_row(w) : 0;
}

/* The factors along one row of a matrix that has any. */
static inline const float *row_scales(const Weight *matrix, size_t row)
{
    return matrix->scales.values + matrix->entry * scales_in_matrix(matrix) +
           row / matrix->scales.rows * scales_in_row(matrix);
}

/* The factor of a matrix that has exactly one, and otherwise 1. */
static inline float weight_scale(const Weight *matrix)
{
    return scales_in_matrix(matrix) == 1 ? *row_scales(matrix, 0) : 1;
}

/* Multiplies a decoded row by its factors. */
static inline void apply_row_scales(const Weight *matrix, size_t row, float *values)
{
    for (size_t block = 0, i = 0; block < scales_in_row(matrix); block++) {
        float scale = row_scales(matrix, row)[block];
        for (size_t end = min_size(i + matrix->scales.columns, matrix->columns); i < end; i++)
            values[i] *= scale;
    }
}

/* The floats of a vector, or NULL if there is no such weight. */
static inline const float *vector_floats(const Weight *vector)
{
    return vector ? (const float *)vector->data : NULL;
}

static inline Weight weight_entry(const Weight *stack, size_t index)
{
    Weight entry = *stack;
    if (!stack->device_only)
        entry.data = stack->mapped ? (void *)stack->mapped[index]
                                   : (uint8_t *)stack->data + index * stack->stride;
    entry.entry = index;
    entry.count = 1;
    return entry;
}

#endif
