/* Reading TQ1_0, TQ2_0, Q1_0 and Q2_0: weights of two to four even levels, under one scale. */
#include "quant/bits.h"
#include "quant/codecs.h"

static void scale_less_one(float *out, const uint8_t *codes, size_t n, uint16_t scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = f16_to_float(scale) * (float)(codes[i] - 1);
}

/* A byte is a fraction of 256, whose digits in base 3 are codes. Tripling it brings out the next
 * digit. The first digits of a run of bytes come first, then their second digits, and so on. */
static uint8_t *unpack_digits(uint8_t *codes, uint8_t *bytes, size_t run, size_t digits)
{
    for (size_t i = 0; i < digits * run; i++) {
        unsigned tripled = 3u * bytes[i % run];
        *codes++ = (uint8_t)(tripled >> 8);
        bytes[i % run] = (uint8_t)tripled;
    }
    return codes;
}

void tq1_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockTQ1_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK];
        uint8_t *next = unpack_digits(codes, block.first, sizeof block.first, 5);
        next = unpack_digits(next, block.second, sizeof block.second, 5);
        unpack_digits(next, block.third, sizeof block.third, 4);
        scale_less_one(out, codes, SUPER_BLOCK, block.scale);
    }
}

void tq2_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++, out += SUPER_BLOCK) {
        BlockTQ2_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[SUPER_BLOCK] = {0};
        unpack_field(codes, block.codes, SUPER_BLOCK, K_PAIRS);
        scale_less_one(out, codes, SUPER_BLOCK, block.scale);
    }
}

void q1_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / Q1_0_BLOCK; b++, out += Q1_0_BLOCK) {
        BlockQ1_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[Q1_0_BLOCK] = {0};
        unpack_field(codes, block.codes, Q1_0_BLOCK, DOUBLED_BITS);
        scale_less_one(out, codes, Q1_0_BLOCK, block.scale);
    }
}

void q2_0_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / Q2_0_BLOCK; b++, out += Q2_0_BLOCK) {
        BlockQ2_0 block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint8_t codes[Q2_0_BLOCK] = {0};
        unpack_field(codes, block.codes, Q2_0_BLOCK, PAIRS);
        scale_less_one(out, codes, Q2_0_BLOCK, block.scale);
    }
}
