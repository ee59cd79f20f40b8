/* IQ4_NL, IQ4_XS, MXFP4 and NVFP4: four bits choose among unevenly spaced levels. */
#include "quant/bits.h"
#include "quant/codecs.h"

static void look_up(float *out, const uint8_t *codes, const int8_t *levels, float scale)
{
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)levels[codes[i]];
}

void iq4_nl_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockIQ4_NL block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[QUANT_BLOCK] = {0};
        unpack_field(codes, block.codes, QUANT_BLOCK, NIBBLES);
        look_up(out, codes, IQ4_LEVELS, f16_to_float(block.scale));
    }
}

void iq4_xs_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockIQ4_XS block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, NIBBLES);
        for (size_t g = 0; g < SUPER_BLOCK / QUANT_BLOCK; g++)
            look_up(out + g * QUANT_BLOCK, codes + g * QUANT_BLOCK, IQ4_LEVELS,
                    f16_to_float(block.scale) * (float)iq4_xs_group_scale(&block, g));
    }
}

void mxfp4_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, out += QUANT_BLOCK) {
        BlockMXFP4 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[QUANT_BLOCK] = {0};
        unpack_field(codes, block.codes, QUANT_BLOCK, NIBBLES);
        look_up(out, codes, FP4_DOUBLED, mxfp4_scale(block.exponent));
    }
}

void nvfp4_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / NVFP4_BLOCK; b++, out += NVFP4_BLOCK) {
        BlockNVFP4 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[NVFP4_BLOCK] = {0};
        unpack_field(codes, block.codes, NVFP4_BLOCK, NVFP4_NIBBLES);
        for (size_t i = 0; i < NVFP4_BLOCK; i++)
            out[i] = nvfp4_scale(block.groups[i / NARROW_GROUP]) * (float)FP4_DOUBLED[codes[i]];
    }
}
