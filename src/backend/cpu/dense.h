/* Arithmetic on dense, row-major matrices, for the work of hooks and gradients. */
#ifndef BACKEND_CPU_DENSE_H
#define BACKEND_CPU_DENSE_H

#include "backend/cpu/kernels.h"

#include <string.h>

static inline float dot(const float *a, const float *b, size_t n)
{
    enum { LANES = 16 }; /* Separate sums, which the compiler can keep in vectors. */
    float sums[LANES] = {0}, total = 0;
    size_t i = 0;
    for (; i + LANES <= n; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            sums[lane] += a[i + lane] * b[i + lane];
    for (; i < n; i++)
        total += a[i] * b[i];
    for (size_t lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

/* out = matrix x */
static inline void apply(float *out, const float *matrix, const float *x, size_t rows,
                         size_t columns)
{
    for (size_t i = 0; i < rows; i++)
        out[i] = dot(matrix + i * columns, x, columns);
}

/* out = matrix^T x */
static inline void apply_transposed(const Kernels *kernels, float *out, const float *matrix,
                                    const float *x, size_t rows, size_t columns)
{
    memset(out, 0, columns * sizeof *out);
    for (size_t i = 0; i < rows; i++)
        kernels->add_scaled(out, matrix + i * columns, x[i], columns);
}

/* out = a b^T */
static inline void outer(const Kernels *kernels, float *out, const float *a, const float *b,
                         size_t rows, size_t columns)
{
    for (size_t i = 0; i < rows; i++)
        kernels->scale(out + i * columns, b, a[i], columns);
}

static inline void add_product(float *sums, const float *a, const float *b, size_t n)
{
    for (size_t i = 0; i < n; i++)
        sums[i] += a[i] * b[i];
}

#endif
