/* Q8_0, Q5_0 and Q4_0: 32 evenly spaced codes around zero, under one scale. The value of greatest
 * magnitude goes to the negative end, which in Q5_0 and Q4_0 has one code more. */
#include "quant/bits.h"
#include "quant/codecs.h"
#include "quant/grid.h"

/* Returns the scale. Codes are chosen after it is rounded, so that they make up for that. */
static uint16_t fit_block(uint8_t *codes, const float *values, Coding coding, Sweep sweep, int bias)
{
    Group group;
    group_load(&group, values, coding);
    uint16_t scale = f16_saturated(fit_scale(&group, sweep));
    round_to_grid(codes, &group, (Grid){f16_to_float(scale), 0}, bias);
    return scale;
}

void q8_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockQ8_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        float scale = f16_to_float(block.scale);
        for (size_t i = 0; i < QUANT_BLOCK; i++)
            out[i] = scale * (float)block.codes[i];
    }
}

void q8_0_encode(void *blocks, const float *values, size_t n)
{
    /* -128 stays unused: kernels that negate codes cannot take it. */
    static const Coding coding = {QUANT_BLOCK, -127, 127};
    static const Sweep sweep = {-127, 1, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        BlockQ8_0 block;
        block.scale = fit_block((uint8_t *)block.codes, values, coding, sweep, 0);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q5_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockQ5_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[QUANT_BLOCK] = {0};
        unpack_field(codes, block.codes, QUANT_BLOCK, NIBBLES);
        unpack_field(codes, block.high, QUANT_BLOCK, FIFTH_BITS);
        float scale = f16_to_float(block.scale);
        for (size_t i = 0; i < QUANT_BLOCK; i++)
            out[i] = scale * (float)(codes[i] - 16);
    }
}

void q5_0_encode(void *blocks, const float *values, size_t n)
{
    static const Coding coding = {QUANT_BLOCK, -16, 15};
    static const Sweep sweep = {-16.4f, 0.35f, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        uint8_t codes[QUANT_BLOCK];
        BlockQ5_0 block = {fit_block(codes, values, coding, sweep, 16)};
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        pack_field(block.high, codes, QUANT_BLOCK, FIFTH_BITS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}

void q4_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockQ4_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        float scale = f16_to_float(block.scale);
        for (size_t i = 0; i < QUANT_BLOCK / 2; i++) {
            out[i] = scale * (float)((block.codes[i] & 15) - 8);
            out[i + QUANT_BLOCK / 2] = scale * (float)((block.codes[i] >> 4) - 8);
        }
    }
}

void q4_0_encode(void *blocks, const float *values, size_t n)
{
    static const Coding coding = {QUANT_BLOCK, -8, 7};
    static const Sweep sweep = {-8.6f, 0.25f, 1};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        uint8_t codes[QUANT_BLOCK];
        BlockQ4_0 block = {fit_block(codes, values, coding, sweep, 8)};
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}
