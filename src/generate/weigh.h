/* Scores to probabilities, in loops that the compiler vectorises. */
#ifndef GENERATE_WEIGH_H
#define GENERATE_WEIGH_H

#include "base/memory.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    LANES = 16,  /* Independent accumulators: the compiler may vectorise them, but not reorder. */
    BLOCK = 128, /* Tokens that are skipped or summed together. */
};

/* Tokens less likely than exp(this) times the likeliest are never drawn. A million of them hold
 * under 1e-11 of the probability, far less than the rounding of one logit moves. */
static const float NEGLIGIBLE = -40;

static inline size_t block_length(size_t n, size_t start)
{
    return min_size(BLOCK, n - start);
}

static inline float higher(float a, float b)
{
    return a > b ? a : b;
}

static inline float highest(const float *values, size_t n)
{
    float lanes[LANES], result = -INFINITY;
    for (size_t lane = 0; lane < LANES; lane++)
        lanes[lane] = -INFINITY;
    for (size_t i = 0; i + LANES <= n; i += LANES)
#pragma GCC unroll 1 /* Unrolled, GCC would not vectorise it. */
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] = higher(lanes[lane], values[i + lane]);
    for (size_t i = n - n % LANES; i < n; i++)
        result = higher(result, values[i]);
    for (size_t lane = 0; lane < LANES; lane++)
        result = higher(result, lanes[lane]);
    return result;
}

/* For one block at most: longer sums need double. */
static inline float block_sum(const float *values, size_t n)
{
    float lanes[LANES] = {0}, sum = 0;
    for (size_t i = 0; i + LANES <= n; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] += values[i + lane];
    for (size_t i = n - n % LANES; i < n; i++)
        sum += values[i];
    for (size_t lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

static inline bool has_nan_or_infinity(const float *values, size_t n)
{
    int found = 0;
    for (size_t i = 0; i < n; i++)
        found |= !(values[i] < INFINITY);
    return found;
}

/* exp(x) for x <= 0 with a relative error under 3e-6, or 0 where negligible. Unlike expf() it
 * vectorises, and gives the same bits with every C library. */
static inline float exp_or_zero(float x)
{
    const float rounder = 0x1.8p23f + 127; /* Leaves an exponent field in a sum's low bits. */
    float power = x * 1.44269504f, shifted = power + rounder, f = power - (shifted - rounder);
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= 23;
    float whole_power;
    memcpy(&whole_power, &bits, sizeof whole_power);
    /* Taylor's series of 2^f, for f from -1/2 to 1/2. */
    float high = 9.6181291e-3f + f * (1.3333558e-3f + f * 1.5403530e-4f);
    float series = 1 + f * (0.69314718f + f * (0.24022651f + f * (5.5504109e-2f + f * high)));
    return x >= NEGLIGIBLE ? whole_power * series : 0;
}

/* Sets weights in proportion to probability, with 1 for the `best` score. Returns their sum. */
static inline double weigh(float *weights, const float *scores, size_t n, float best,
                           float temperature)
{
    float scale = fminf(1 / temperature, FLT_MAX);
    double total = 0;
    for (size_t start = 0; start < n; start += BLOCK) {
        size_t length = block_length(n, start);
        for (size_t i = start; i < start + length; i++)
            weights[i] = exp_or_zero((scores[i] - best) * scale);
        total += block_sum(weights + start, length);
    }
    return total;
}

/* Where the running sum of `weights` passes `target`, or the last weight that is not 0 if rounding
 * keeps it short. */
static inline size_t find_share(const float *weights, size_t n, double target)
{
    size_t start = 0;
    for (; start + BLOCK < n; start += BLOCK) {
        float sum = block_sum(weights + start, BLOCK);
        if (target < sum)
            break;
        target -= sum;
    }
    size_t i = start;
    for (size_t last = start + block_length(n, start) - 1; i < last && target >= weights[i]; i++)
        target -= weights[i];
    while (i > 0 && weights[i] == 0)
        i--;
    return i;
}

#endif
