/* Writing Q4_K, Q5_K and Q6_K. Each group is first fitted freely. The largest result sets the
 * block's unit, and each group then takes the best of the nearby whole multiples of that unit. */
#include "quant/bits.h"
#include "quant/codecs.h"
#include "quant/grid.h"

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
        float min = ideal.min + (ideal.scale - unit * scales[t]) * group->coding.highest / 2;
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
    const Coding coding = {WIDE_GROUP, 0, highest_code};
    float largest_scale = 0, largest_shift = 0;
    Group groups[WIDE_GROUPS];
    Grid ideal[WIDE_GROUPS];
    for (size_t g = 0; g < WIDE_GROUPS; g++) {
        group_load(&groups[g], values + g * WIDE_GROUP, coding);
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
    static const Coding coding = {NARROW_GROUP, -32, 31};
    static const Sweep sweep = {-32.4f, 0.45f, 3};
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, values += SUPER_BLOCK) {
        float ideal[NARROW_GROUPS], extreme = 0;
        Group groups[NARROW_GROUPS];
        for (size_t g = 0; g < NARROW_GROUPS; g++) {
            group_load(&groups[g], values + g * NARROW_GROUP, coding);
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
