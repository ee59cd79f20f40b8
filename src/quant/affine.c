/* Q4_1 and Q5_1: 32 evenly spaced codes that count up from a minimum. */
#include "quant/bits.h"
#include "quant/codecs.h"
#include "quant/grid.h"

void q4_1_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockQ4_1 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[QUANT_BLOCK] = {0};
        unpack_field(codes, block.codes, QUANT_BLOCK, NIBBLES);
        float scale = f16_to_float(block.scale), min = f16_to_float(block.min);
        for (size_t i = 0; i < QUANT_BLOCK; i++)
            out[i] = scale * (float)codes[i] + min;
    }
}

void q5_1_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockQ5_1 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[QUANT_BLOCK] = {0};
        unpack_field(codes, block.codes, QUANT_BLOCK, NIBBLES);
        unpack_field(codes, block.high, QUANT_BLOCK, FIFTH_BITS);
        float scale = f16_to_float(block.scale), min = f16_to_float(block.min);
        for (size_t i = 0; i < QUANT_BLOCK; i++)
            out[i] = scale * (float)codes[i] + min;
    }
}

void q5_1_encode(void *blocks, const float *values, size_t n)
{
    static const Coding coding = {QUANT_BLOCK, 0, 31};
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        Group group;
        group_load(&group, values, coding);
        Grid ideal = fit_grid(&group, F16_MAX);
        BlockQ5_1 block = {f16_saturated(ideal.scale), f16_saturated(ideal.min)};
        uint8_t codes[QUANT_BLOCK];
        round_to_grid(codes, &group, (Grid){f16_to_float(block.scale), f16_to_float(block.min)}, 0);
        pack_field(block.codes, codes, QUANT_BLOCK, NIBBLES);
        pack_field(block.high, codes, QUANT_BLOCK, FIFTH_BITS);
        memcpy((uint8_t *)blocks + b * sizeof block, &block, sizeof block);
    }
}
