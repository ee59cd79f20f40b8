/* Choosing the evenly spaced levels that stand for a group of values.
 *
 * Rounding errors change erratically with the spacing, so the best of several near-equal grids is
 * clearly better than the one that just spans the values. Every search tries TRIALS grids side by
 * side: its loops vectorise with no sum reordered, and all machines give the same bytes. */
#ifndef QUANT_GRID_H
#define QUANT_GRID_H

#include "quant/blocks.h"

#include <math.h>

enum { TRIALS = 8 };

/* A code stands for scale code + min. */
typedef struct Grid {
    float scale, min;
} Grid;

/* A format's groups: how many values, 16 or 32, and the range of their codes. */
typedef struct Coding {
    size_t n;
    float lowest, highest;
} Coding;

typedef struct Group {
    Coding coding;
    float low, high, extreme; /* The extreme is whichever of the two is further from 0. */
    float values[QUANT_BLOCK];
    float weights[QUANT_BLOCK]; /* What each value's squared error counts for. */
} Group;

/* Where to look for a grid around zero: the extreme is put at `first`, at
 * `first + step` and so on, in `rounds` of TRIALS. */
typedef struct Sweep {
    float first, step;
    int rounds;
} Sweep;

/* Unlike fminf() and fmaxf(), these are single instructions. NaN in `a` gives `b`. */
static inline float lesser(float a, float b)
{
    return a < b ? a : b;
}

static inline float greater(float a, float b)
{
    return a > b ? a : b;
}

/* NaN gives `low`, so that a cast of the result is always defined. */
static inline float clamp(float x, float low, float high)
{
    return lesser(greater(x, low), high);
}

/* The nearest whole number in a range. The sum has no bits left for a fraction. */
static inline float round_within(float x, float low, float high)
{
    return clamp(x, low, high) + 0x1.8p23f - 0x1.8p23f;
}

/* Always finite: a number too small for any format counts as 0. */
static inline float reciprocal_or_zero(float x)
{
    return fabsf(x) > 0x1p-60f ? 1 / x : 0;
}

static inline uint16_t f16_saturated(float x)
{
    return f16_from_float(clamp(x, -F16_MAX, F16_MAX));
}

/* Takes coding.n values. NaN becomes 0, and what no format can hold is cut down. */
void group_load(Group *restrict group, const float *restrict values, Coding coding);

/* The scale, of either sign, of a good grid whose min is 0. */
float fit_scale(const Group *group, Sweep sweep);

/* A good grid for codes that start at 0, whose min is at most `highest_min`. */
Grid fit_grid(const Group *group, float highest_min);

/* Which of TRIALS grids has the least error. */
size_t best_grid(const Group *group, const Grid *grids);

/* The nearest code to each value, plus `bias`. */
void round_to_grid(uint8_t *restrict codes, const Group *restrict group, Grid grid, int bias);

#endif
