#include "quant/grid.h"

#include <float.h>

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
    for (size_t i = LANES; i < group->coding.n; i += LANES) {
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

void group_load(Group *restrict group, const float *restrict values, Coding coding)
{
    const float bound = 0x1p30f; /* Beyond every format, yet sums of squares stay finite. */
    group->coding = coding;
    for (size_t i = 0; i < coding.n; i++)
        group->values[i] = clamp(isnan(values[i]) ? 0 : values[i], -bound, bound);
    find_span(group);
    float unit = reciprocal_or_zero(group->extreme);
    for (size_t i = 0; i < coding.n; i++) {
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

static float nearest_code(float steps, Coding coding)
{
    return round_within(steps, coding.lowest, coding.highest);
}

/* A trial only chooses the codes q of the values x. With weighted sums, their best scale is then
 * sum(x q) / sum(q q), which takes scale sum(x q) off the squared error. FLT_MIN gives codes
 * that are all 0 a scale of 0. */
float fit_scale(const Group *group, Sweep sweep)
{
    float unit = reciprocal_or_zero(group->extreme), best_scale = 0, least = 0;
    for (int first = 0; first < sweep.rounds * TRIALS; first += TRIALS) {
        float inverse[TRIALS], xq[TRIALS] = {0}, qq[TRIALS] = {0}, scale[TRIALS], cost[TRIALS];
        VECTOR_LOOP
        for (int t = 0; t < TRIALS; t++)
            inverse[t] = unit * (sweep.first + sweep.step * (float)(first + t));
        for (size_t i = 0; i < group->coding.n; i++) {
            float x = group->values[i], weight = group->weights[i];
            VECTOR_LOOP
            for (size_t t = 0; t < TRIALS; t++) {
                float q = nearest_code(x * inverse[t], group->coding);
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
    for (size_t i = 0; i < group->coding.n; i++) {
        float x = group->values[i] - origin, weight = group->weights[i];
        total += weight;
        sum_x += weight * x;
        VECTOR_LOOP
        for (size_t t = 0; t < TRIALS; t++) {
            float q = nearest_code((x - min[t]) * inverse[t], group->coding);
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

Grid fit_grid(const Group *group, float highest_min)
{
    /* How far, in steps, the outermost values may lie beyond each end of the grid. */
    static const float overhangs[TRIALS] = {-0.7f, -0.5f, -0.3f, -0.1f, 0.1f, 0.3f, 0.5f, 0.7f};
    /* Measuring from the lowest value keeps the sums precise where all values are far from 0. */
    float origin = lesser(group->low, highest_min), span = group->high - origin;
    Grid grids[TRIALS], finalists[TRIALS];
    for (size_t below = 0; below < TRIALS; below++) {
        VECTOR_LOOP
        for (size_t above = 0; above < TRIALS; above++) {
            float scale = span / (group->coding.highest + overhangs[below] + overhangs[above]);
            grids[above] = (Grid){scale, scale * overhangs[below]};
        }
        finalists[below] = refit_grids(group, grids, origin, highest_min - origin);
    }
    Grid best = refit_grids(group, finalists, origin, highest_min - origin);
    return (Grid){best.scale, best.min + origin};
}

size_t best_grid(const Group *group, const Grid *grids)
{
    float scale[TRIALS], inverse[TRIALS], min[TRIALS], cost[TRIALS] = {0};
    for (size_t t = 0; t < TRIALS; t++) {
        scale[t] = grids[t].scale;
        inverse[t] = reciprocal_or_zero(scale[t]);
        min[t] = grids[t].min;
    }
    for (size_t i = 0; i < group->coding.n; i++) {
        VECTOR_LOOP
        for (size_t t = 0; t < TRIALS; t++) {
            float x = group->values[i] - min[t];
            float error = x - scale[t] * nearest_code(x * inverse[t], group->coding);
            cost[t] += group->weights[i] * error * error;
        }
    }
    return index_of_least(cost);
}

void round_to_grid(uint8_t *restrict codes, const Group *restrict group, Grid grid, int bias)
{
    float inverse = reciprocal_or_zero(grid.scale);
    for (size_t i = 0; i < group->coding.n; i++) {
        float q = nearest_code((group->values[i] - grid.min) * inverse, group->coding);
        codes[i] = (uint8_t)((int)q + bias);
    }
}
