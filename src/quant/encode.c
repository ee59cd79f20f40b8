/* Encoding the block formats that gander can write. */
#include "quant/codecs.h"

#include <float.h>
#include <math.h>

/* ---- Grids ----
 *
 * Choosing the evenly spaced levels that stand for a group of values.
 *
 * Rounding errors change erratically with the spacing, so the best of several near-equal grids is
 * clearly better than the one that just spans the values. Every search tries TRIALS grids side by
 * side: its loops vectorise with no sum reordered, and all machines give the same bytes. */

enum { TRIALS = 8 };

/* A code stands for scale code + min. */
typedef struct Grid {
    float scale, min;
} Grid;

/* A format's groups: how many values, 16 or 32, and the range of their codes. */
typedef struct CodeRange {
    size_t n;
    float lowest, highest;
} CodeRange;

typedef struct Group {
    CodeRange range;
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

/* GCC unrolls a short loop before it tries to vectorise it, and then fails to. */
#define VECTOR_LOOP _Pragma("GCC unroll 2")

/* A model suffers more from an error in a large weight, and plain least squares likes to clip
 * those. So the extreme's error counts this much more than that of a value near zero. */
static const float EXTREME_EMPHASIS = 3;

static void find_span(Group *group)
{
    enum { LANES = 4 };
    float low[LANES], high[LANES];
    memcpy(low, group->values, sizeof low);
    memcpy(high, group->values, sizeof high);
    for (size_t i = LANES; i < group->range.n; i += LANES) {
        VECTOR_LOOP
        for (size_t lane = 0; lane < LANES; lane++) {
            low[lane] = lesser(low[lane], group->values[i + lane]);
            high[lane] = greater(high[lane], group->values[i + lane]);
        }
    }
    group->low = lesser(lesser(low[0], low[1]), lesser(low[2], low[3]));
    group->high = greater(greater(high[0], high[1]), greater(high[2], high[3]));
    group->extreme = copysignf(greater(group->high, -group->low), group->high + group->low);
}

/* Takes range.n values. NaN becomes 0, and what no format can hold is cut down. */
static void group_load(Group *restrict group, const float *restrict values, CodeRange range)
{
    const float bound = 0x1p30f; /* Beyond every format, yet sums of squares stay finite. */
    group->range = range;
    for (size_t i = 0; i < range.n; i++)
        group->values[i] = clamp(isnan(values[i]) ? 0 : values[i], -bound, bound);
    find_span(group);
    float unit = reciprocal_or_zero(group->extreme);
    for (size_t i = 0; i < range.n; i++) {
        float share = group->values[i] * unit;
        group->weights[i] = 1 + EXTREME_EMPHASIS * share * share;
    }
}

/* Without branches, since the winner cannot be predicted. */
static size_t index_of_least(const float *costs)
{
    float least = costs[0];
    for (size_t t = 1; t < TRIALS; t++)
        least = lesser(least, costs[t]);
    unsigned winners = 1u << (TRIALS - 1);
    for (size_t t = 0; t < TRIALS; t++)
        winners |= (unsigned)(costs[t] <= least) << t;
    return (size_t)__builtin_ctz(winners);
}

static float nearest_code(float steps, CodeRange range)
{
    return round_within(steps, range.lowest, range.highest);
}

/* A trial only chooses the codes q of the values x. With weighted sums, their best scale is then
 * sum(x q) / sum(q q), which takes scale sum(x q) off the squared error. FLT_MIN gives codes
 * that are all 0 a scale of 0. Finds the scale, of either sign, of a good grid whose min is 0. */
static float fit_scale(const Group *group, Sweep sweep)
{
    float unit = reciprocal_or_zero(group->extreme), best_scale = 0, least = 0;
    for (int first = 0; first < sweep.rounds * TRIALS; first += TRIALS) {
        float inverse[TRIALS], xq[TRIALS] = {0}, qq[TRIALS] = {0}, scale[TRIALS], cost[TRIALS];
        VECTOR_LOOP
        for (int t = 0; t < TRIALS; t++)
            inverse[t] = unit * (sweep.first + sweep.step * (float)(first + t));
        for (size_t i = 0; i < group->range.n; i++) {
            float x = group->values[i], weight = group->weights[i];
            VECTOR_LOOP
            for (size_t t = 0; t < TRIALS; t++) {
                float q = nearest_code(x * inverse[t], group->range);
                xq[t] += weight * q * x;
                qq[t] += weight * q * q;
            }
        }
        VECTOR_LOOP
        for (size_t t = 0; t < TRIALS; t++) {
            scale[t] = xq[t] / (qq[t] + FLT_MIN);
            cost[t] = -scale[t] * xq[t];
        }
        size_t best = index_of_least(cost);
        best_scale = cost[best] < least ? scale[best] : best_scale;
        least = lesser(cost[best], least);
    }
    return best_scale;
}

/* Rounds to each of TRIALS grids, and replaces it by the least-squares line through its codes.
 * Returns the best. Values and mins are measured from `origin`. */
static Grid refit_grids(const Group *group, const Grid *grids, float origin, float highest_min)
{
    float inverse[TRIALS], min[TRIALS], scale[TRIALS], cost[TRIALS];
    for (size_t t = 0; t < TRIALS; t++) {
        inverse[t] = reciprocal_or_zero(grids[t].scale);
        min[t] = grids[t].min;
    }
    float total = 0, sum_x = 0, sum_q[TRIALS] = {0}, qq[TRIALS] = {0}, xq[TRIALS] = {0};
    for (size_t i = 0; i < group->range.n; i++) {
        float x = group->values[i] - origin, weight = group->weights[i];
        total += weight;
        sum_x += weight * x;
        VECTOR_LOOP
        for (size_t t = 0; t < TRIALS; t++) {
            float q = nearest_code((x - min[t]) * inverse[t], group->range);
            sum_q[t] += weight * q;
            xq[t] += weight * q * x;
            qq[t] += weight * q * q;
        }
    }
    VECTOR_LOOP
    for (size_t t = 0; t < TRIALS; t++) {
        /* Where all codes are equal, only rounding keeps this from 0, and any min will do. */
        float spread = total * qq[t] - sum_q[t] * sum_q[t];
        float free_min = (qq[t] * sum_x - sum_q[t] * xq[t]) / spread;
        min[t] = lesser(spread > 1e-5f * total * qq[t] ? free_min : 0, highest_min);
        float along = xq[t] - min[t] * sum_q[t];
        scale[t] = along / (qq[t] + FLT_MIN);
        cost[t] = min[t] * (total * min[t] - 2 * sum_x) - scale[t] * along;
    }
    size_t best = index_of_least(cost);
    return (Grid){scale[best], min[best]};
}

/* Finds a good grid for codes that start at 0, whose min is at most `highest_min`. */
static Grid fit_grid(const Group *group, float highest_min)
{
    /* How far, in steps, the outermost values may lie beyond each end of the grid. */
    static const float overhangs[TRIALS] = {-0.7f, -0.5f, -0.3f, -0.1f, 0.1f, 0.3f, 0.5f, 0.7f};
    /* Measuring from the lowest value keeps the sums precise where all values are far from 0. */
    float origin = lesser(group->low, highest_min), span = group->high - origin;
    Grid grids[TRIALS], finalists[TRIALS];
    for (size_t below = 0; below < TRIALS; below++) {
        VECTOR_LOOP
        for (size_t above = 0; above < TRIALS; above++) {
            float scale = span / (group->range.highest + overhangs[below] + overhangs[above]);
            grids[above] = (Grid){scale, scale * overhangs[below]};
        }
        finalists[below] = refit_grids(group, grids, origin, highest_min - origin);
    }
    Grid best = refit_grids(group, finalists, origin, highest_min - origin);
    return (Grid){best.scale, best.min + origin};
}

/* Returns which of TRIALS grids has the least error. */
static size_t best_grid(const Group *group, const Grid *grids)
{
    float scale[TRIALS], inverse[TRIALS], min[TRIALS], cost[TRIALS] = {0};
    for (size_t t = 0; t < TRIALS; t++) {
        scale[t] = grids[t].scale;
        inverse[t] = reciprocal_or_zero(scale[t]);
        min[t] = grids[t].min;
    }
    for (size_t i = 0; i < group->range.n; i++) {
        VECTOR_LOOP
        for (size_t t = 0; t < TRIALS; t++) {
            float x = group->values[i] - min[t];
            float error = x - scale[t] * nearest_code(x * inverse[t], group->range);
            cost[t] += group->weights[i] * error * error;
        }
    }
    return index_of_least(cost);
}

/* Gives the nearest code to each value, plus `bias`. */
static void round_to_grid(uint8_t *restrict codes, const Group *restrict group, Grid grid, int bias)
{
    float inverse = reciprocal_or_zero(grid.scale);
    for (size_t i = 0; i < group->range.n; i++) {
        float q = nearest_code((group->values[i] - grid.min) * inverse, group->range);
        codes[i] = (uint8_t)((int)q + bias);
    }
}

/* ---- Q8_0, Q5_0, Q4_0 and Q5_1 ----
 *
 * In the first three, the value of greatest magnitude goes to the negative end, which in Q5_0 and
 * Q4_0 has one code more. */

static uint16_t fit_block(uint8_t *codes, const float *values, CodeRange range, Sweep sweep,
                          int bias)
{
    Group group;
    group_load(&group, values, range);
    uint16_t scale = f16_saturated(fit_scale(&group, sweep));
    round_to_grid(codes, &group, (Grid){f16_to_float(scale), 0}, bias);
    return scale;
}

void q8_0_encode(void *blocks, const float *values, size_t n)
{
    /* -128 stays unused: kernels that negate codes cannot take it. */
    static const CodeRange range = {QUANT_BLOCK, -127, 127};
    static const Sweep sweep = {-127, 1, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        BlockQ8_0 block;
        block.scale = fit_block((uint8_t *)block.codes, values, range, sweep, 0);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q5_0_encode(void *blocks, const float *values, size_t n)
{
    static const CodeRange range = {QUANT_BLOCK, -16, 15};
    static const Sweep sweep = {-16.4f, 0.35f, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        uint8_t codes[QUANT_BLOCK];
        BlockQ5_0 block = {fit_block(codes, values, range, sweep, 16)};
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        pack_field(block.high, codes, QUANT_BLOCK, FIFTH_BITS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q4_0_encode(void *blocks, const float *values, size_t n)
{
    static const CodeRange range = {QUANT_BLOCK, -8, 7};
    static const Sweep sweep = {-8.6f, 0.25f, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        uint8_t codes[QUANT_BLOCK];
        BlockQ4_0 block = {fit_block(codes, values, range, sweep, 8)};
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q5_1_encode(void *blocks, const float *values, size_t n)
{
    static const CodeRange range = {QUANT_BLOCK, 0, 31};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        Group group;
        group_load(&group, values, range);
        Grid ideal = fit_grid(&group, F16_MAX);
        BlockQ5_1 block = {f16_saturated(ideal.scale), f16_saturated(ideal.min)};
        uint8_t codes[QUANT_BLOCK];
        round_to_grid(codes, &group, (Grid){f16_to_float(block.scale), f16_to_float(block.min)}, 0);
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        pack_field(block.high, codes, QUANT_BLOCK, FIFTH_BITS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

/* ---- Q4_K, Q5_K and Q6_K ----
 *
 * Each group is first fitted freely. The largest result sets the block's unit, and each group then
 * takes the best of the nearby whole multiples of that unit. */

enum { WIDE_GROUPS = SUPER_BLOCK / WIDE_GROUP, NARROW_GROUPS = SUPER_BLOCK / NARROW_GROUP };

/* What Q4_K and Q5_K share, before packing. */
typedef struct WideBlock {
    uint16_t scale, min_scale;
    uint8_t scales[WIDE_GROUPS], mins[WIDE_GROUPS], codes[SUPER_BLOCK];
} WideBlock;

/* An F16 of which `largest` is at most `multiple` times. Rounding a subnormal unit down would clip
 * the largest groups badly. */
static uint16_t unit_for(float largest, float multiple)
{
    float exact = largest / multiple;
    uint16_t unit = f16_saturated(exact);
    float magnitude = fabsf(f16_to_float(unit));
    return (uint16_t)(unit + (magnitude < fabsf(exact) && magnitude < F16_MAX));
}

static void settle_wide_group(WideBlock *block, size_t g, const Group *group, Grid ideal)
{
    enum { SCALES = 4, MINS = TRIALS / SCALES };
    float unit = f16_to_float(block->scale), min_unit = f16_to_float(block->min_scale);
    float ideal_multiple = ideal.scale * reciprocal_or_zero(unit);
    float scales[TRIALS], mins[TRIALS];
    Grid grids[TRIALS];
    for (int t = 0; t < TRIALS; t++) {
        int nth_scale = t / MINS, nth_min = t % MINS;
        scales[t] = round_within(ideal_multiple + (float)nth_scale - 1.5f, 0, 63);
        /* The min makes up for the change of scale, so that the middle of the grid stays put. */
        float min = ideal.min + (ideal.scale - unit * scales[t]) * group->range.highest / 2;
        mins[t] = round_within(-min * reciprocal_or_zero(min_unit) + (float)nth_min - 0.5f, 0, 63);
        grids[t] = (Grid){unit * scales[t], -min_unit * mins[t]};
    }
    size_t best = best_grid(group, grids);
    block->scales[g] = (uint8_t)scales[best];
    block->mins[g] = (uint8_t)mins[best];
    round_to_grid(block->codes + g * WIDE_GROUP, group, grids[best], 0);
}

static WideBlock fit_wide_block(const float *values, float highest_code)
{
    const CodeRange range = {WIDE_GROUP, 0, highest_code};
    float largest_scale = 0, largest_shift = 0;
    Group groups[WIDE_GROUPS];
    Grid ideal[WIDE_GROUPS];
    for (size_t g = 0; g < WIDE_GROUPS; g++) {
        group_load(&groups[g], values + g * WIDE_GROUP, range);
        ideal[g] = fit_grid(&groups[g], 0);
        largest_scale = greater(ideal[g].scale, largest_scale);
        largest_shift = greater(-ideal[g].min, largest_shift);
    }
    WideBlock block = {unit_for(largest_scale, 63), unit_for(largest_shift, 63)};
    for (size_t g = 0; g < WIDE_GROUPS; g++)
        settle_wide_group(&block, g, &groups[g], ideal[g]);
    return block;
}

/* The inverse of q4_k_group_scale() and q4_k_group_min(). */
static void pack_wide_groups(uint8_t *groups, const WideBlock *block)
{
    const uint8_t *scales = block->scales, *mins = block->mins;
    for (size_t g = 0; g < 4; g++) {
        groups[g] = (uint8_t)(scales[g] | scales[g + 4] >> 4 << 6);
        groups[g + 4] = (uint8_t)(mins[g] | mins[g + 4] >> 4 << 6);
        groups[g + 8] = (uint8_t)((scales[g + 4] & 15) | mins[g + 4] << 4);
    }
}

void q4_k_encode(void *blocks, const float *values, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, values += SUPER_BLOCK) {
        WideBlock fit = fit_wide_block(values, 15);
        BlockQ4_K block = {fit.scale, fit.min_scale};
        pack_wide_groups(block.groups, &fit);
        pack_field(block.codes, fit.codes, SUPER_BLOCK, K_NIBBLES);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q5_k_encode(void *blocks, const float *values, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, values += SUPER_BLOCK) {
        WideBlock fit = fit_wide_block(values, 31);
        BlockQ5_K block = {fit.scale, fit.min_scale};
        pack_wide_groups(block.groups, &fit);
        pack_field(block.codes, fit.codes, SUPER_BLOCK, K_NIBBLES);
        pack_field(block.high, fit.codes, SUPER_BLOCK, K_FIFTH_BITS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

/* Returns the group's multiple of `unit`. */
static int8_t settle_narrow_group(uint8_t *codes, const Group *group, float unit, float ideal)
{
    float ideal_multiple = ideal * reciprocal_or_zero(unit), scales[TRIALS];
    Grid grids[TRIALS];
    for (int t = 0; t < TRIALS; t++) {
        scales[t] = round_within(ideal_multiple + (float)t - (TRIALS - 1) / 2.0f, -128, 127);
        grids[t] = (Grid){unit * scales[t], 0};
    }
    size_t best = best_grid(group, grids);
    round_to_grid(codes, group, grids[best], 32);
    return (int8_t)scales[best];
}

void q6_k_encode(void *blocks, const float *values, size_t n)
{
    static const CodeRange range = {NARROW_GROUP, -32, 31};
    static const Sweep sweep = {-32.4f, 0.45f, 3};
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, values += SUPER_BLOCK) {
        float ideal[NARROW_GROUPS], extreme = 0;
        Group groups[NARROW_GROUPS];
        for (size_t g = 0; g < NARROW_GROUPS; g++) {
            group_load(&groups[g], values + g * NARROW_GROUP, range);
            ideal[g] = fit_scale(&groups[g], sweep);
            extreme = fabsf(ideal[g]) > fabsf(extreme) ? ideal[g] : extreme;
        }
        BlockQ6_K block = {.scale = unit_for(extreme, -128)};
        uint8_t codes[SUPER_BLOCK];
        for (size_t g = 0; g < NARROW_GROUPS; g++)
            block.groups[g] = settle_narrow_group(codes + g * NARROW_GROUP, &groups[g],
                                                  f16_to_float(block.scale), ideal[g]);
        pack_field(block.codes, codes, SUPER_BLOCK, Q6_NIBBLES);
        pack_field(block.high, codes, SUPER_BLOCK, Q6_HIGH_PAIRS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}
