/* Reading Q2_K to Q6_K: 256 values in groups, whose scales are themselves quantised. */
#include "quant/bits.h"
#include "quant/codecs.h"

static void scale_centred(float *out, const uint8_t *codes, size_t g, float scale, int zero)
{
    for (size_t i = g * NARROW_GROUP; i < (g + 1) * NARROW_GROUP; i++)
        out[i] = scale * (float)(codes[i] - zero);
}

static void scale_shifted(float *out, const uint8_t *codes, size_t n, float scale, float shift)
{
    for (size_t i = 0; i < n; i++)
        out[i] = scale * (float)codes[i] - shift;
}

static void scale_wide_groups(float *out, const uint8_t *codes, const uint8_t *groups, float scale,
                              float min_scale)
{
    for (size_t g = 0; g < SUPER_BLOCK / WIDE_GROUP; g++)
        scale_shifted(out + g * WIDE_GROUP, codes + g * WIDE_GROUP, WIDE_GROUP,
                      scale * (float)q4_k_group_scale(groups, g),
                      min_scale * (float)q4_k_group_min(groups, g));
}

void q2_k_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockQ2_K block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, K_PAIRS);
        float scale = f16_to_float(block.scale), min_scale = f16_to_float(block.min_scale);
        for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
            scale_shifted(out + g * NARROW_GROUP, codes + g * NARROW_GROUP, NARROW_GROUP,
                          scale * (float)(block.groups[g] & 15),
                          min_scale * (float)(block.groups[g] >> 4));
    }
}

void q3_k_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockQ3_K block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, K_PAIRS);
        unpack_field(codes, block.high, SUPER_BLOCK, K_THIRD_BITS);
        float scale = f16_to_float(block.scale);
        for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
            scale_centred(out, codes, g, scale * (float)q3_k_group_scale(block.groups, g), 4);
    }
}

void q4_k_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockQ4_K block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, K_NIBBLES);
        scale_wide_groups(out, codes, block.groups, f16_to_float(block.scale),
                          f16_to_float(block.min_scale));
    }
}

void q5_k_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockQ5_K block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, K_NIBBLES);
        unpack_field(codes, block.high, SUPER_BLOCK, K_FIFTH_BITS);
        scale_wide_groups(out, codes, block.groups, f16_to_float(block.scale),
                          f16_to_float(block.min_scale));
    }
}

void q6_k_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockQ6_K block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, Q6_NIBBLES);
        unpack_field(codes, block.high, SUPER_BLOCK, Q6_HIGH_PAIRS);
        float scale = f16_to_float(block.scale);
        for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
            scale_centred(out, codes, g, scale * (float)block.groups[g], 32);
    }
}
