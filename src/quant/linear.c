/* Q8_0 and Q4_0: 32 evenly spaced codes under one scale. They round as the gguf package does, so
 * quantising while loading gives the weights of a converted file. */
#include "quant/bits.h"
#include "quant/codecs.h"

#include <math.h>

/* The first value of greatest magnitude, with its sign. */
static float extreme_of(const float *values)
{
    float extreme = 0;
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    return extreme;
}

/* NaN gives `low`, so that the cast which follows is always defined. */
static float clamp(float x, float low, float high)
{
    x = x > low ? x : low;
    return x < high ? x : high;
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
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        float scale = fabsf(extreme_of(values)) / 127, inverse = scale != 0 ? 1 / scale : 0;
        BlockQ8_0 block = {.scale = f16_from_float(scale)};
        for (size_t i = 0; i < QUANT_BLOCK; i++) {
            float x = clamp(values[i] * inverse, -127, 127);
            block.codes[i] = (int8_t)((int)(2 * x) - (int)x); /* Halves round away from zero. */
        }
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
    for (size_t b = 0; b < n / QUANT_BLOCK; b++, values += QUANT_BLOCK) {
        /* The extreme takes code -8, the one without a twin of the other sign. */
        float scale = extreme_of(values) / -8, inverse = scale != 0 ? 1 / scale : 0;
        BlockQ4_0 block = {.scale = f16_from_float(scale)};
        for (size_t i = 0; i < QUANT_BLOCK / 2; i++) {
            int low = (int)clamp(values[i] * inverse + 8.5f, 0, 15);
            int high = (int)clamp(values[i + QUANT_BLOCK / 2] * inverse + 8.5f, 0, 15);
            block.codes[i] = (uint8_t)(low | high << 4);
        }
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
