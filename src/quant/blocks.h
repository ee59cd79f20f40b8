/* GGUF's blocks as they lie in a file. Every uint16_t is an F16 unless it says otherwise. */
#ifndef QUANT_BLOCKS_H
#define QUANT_BLOCKS_H

#include "quant/half.h"

#include <stddef.h>

enum {
    QUANT_BLOCK = 32,  /* Values that share a scale. */
    SUPER_BLOCK = 256, /* Values whose groups have small integer multiples of one scale. */
    NARROW_GROUP = 16,
    WIDE_GROUP = 32,
    LARGEST_BLOCK = SUPER_BLOCK,
};

/* In a block of 32, the low nibbles are values 0 to 15 and the high ones 16 to 31. */

typedef struct BlockQ8_0 {
    uint16_t scale;
    int8_t codes[QUANT_BLOCK];
} BlockQ8_0;

typedef struct BlockQ4_0 { /* scale (code - 8) */
    uint16_t scale;
    uint8_t codes[QUANT_BLOCK / 2];
} BlockQ4_0;

typedef struct BlockQ4_1 { /* scale code + min */
    uint16_t scale, min;
    uint8_t codes[QUANT_BLOCK / 2];
} BlockQ4_1;

typedef struct BlockQ5_0 { /* scale (code - 16) */
    uint16_t scale;
    uint8_t high[QUANT_BLOCK / 8]; /* Bit i is the fifth bit of value i. */
    uint8_t codes[QUANT_BLOCK / 2];
} BlockQ5_0;

typedef struct BlockQ5_1 { /* scale code + min */
    uint16_t scale, min;
    uint8_t high[QUANT_BLOCK / 8];
    uint8_t codes[QUANT_BLOCK / 2];
} BlockQ5_1;

typedef struct BlockIQ4_NL { /* scale IQ4_LEVELS[code] */
    uint16_t scale;
    uint8_t codes[QUANT_BLOCK / 2];
} BlockIQ4_NL;

typedef struct BlockMXFP4 { /* 2^(exponent - 128) FP4_DOUBLED[code] */
    uint8_t exponent;
    uint8_t codes[QUANT_BLOCK / 2];
} BlockMXFP4;

/* In the K family, codes of one, two or four bits fill the lowest bits of 32 bytes in a row, then
 * the next bits of the same bytes, and so on. Q6_K's nibbles do so over 64 bytes. */

typedef struct BlockQ2_K {            /* scale s code - min_scale m, in groups of 16 */
    uint8_t groups[SUPER_BLOCK / 16]; /* s in the low nibble, m in the high one. */
    uint8_t codes[SUPER_BLOCK / 4];
    uint16_t scale, min_scale;
} BlockQ2_K;

typedef struct BlockQ3_K { /* scale s (code - 4), in groups of 16 */
    uint8_t high[SUPER_BLOCK / 8];
    uint8_t codes[SUPER_BLOCK / 4];
    uint8_t groups[12];
    uint16_t scale;
} BlockQ3_K;

typedef struct BlockQ4_K { /* scale s code - min_scale m, in groups of 32 */
    uint16_t scale, min_scale;
    uint8_t groups[12];
    uint8_t codes[SUPER_BLOCK / 2];
} BlockQ4_K;

typedef struct BlockQ5_K { /* As Q4_K, with a fifth bit. */
    uint16_t scale, min_scale;
    uint8_t groups[12];
    uint8_t high[SUPER_BLOCK / 8];
    uint8_t codes[SUPER_BLOCK / 2];
} BlockQ5_K;

typedef struct BlockQ6_K { /* scale s (code - 32), in groups of 16 */
    uint8_t codes[SUPER_BLOCK / 2];
    uint8_t high[SUPER_BLOCK / 4];
    int8_t groups[SUPER_BLOCK / 16];
    uint16_t scale;
} BlockQ6_K;

typedef struct BlockIQ4_XS { /* scale s IQ4_LEVELS[code], in groups laid out like IQ4_NL */
    uint16_t scale;
    uint8_t groups_high[2], groups[4];
    uint8_t codes[SUPER_BLOCK / 2];
} BlockIQ4_XS;

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t FP4_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* The s, and the m, of group `g`. */

static inline int q3_k_group_scale(const uint8_t *groups, size_t g)
{
    return ((groups[g % 8] >> g / 8 * 4 & 15) | (groups[8 + g % 4] >> g / 4 * 2 & 3) << 4) - 32;
}

static inline int q4_k_group_scale(const uint8_t *groups, size_t g)
{
    return g < 4 ? groups[g] & 63 : (groups[g + 4] & 15) | groups[g - 4] >> 6 << 4;
}

static inline int q4_k_group_min(const uint8_t *groups, size_t g)
{
    return g < 4 ? groups[g + 4] & 63 : groups[g + 4] >> 4 | groups[g] >> 6 << 4;
}

static inline int iq4_xs_group_scale(const BlockIQ4_XS *block, size_t g)
{
    int low = block->groups[g / 2] >> g % 2 * 4 & 15;
    return (low | (block->groups_high[g / 4] >> g % 4 * 2 & 3) << 4) - 32;
}

/* Half of MXFP4's power of two, to go with the doubled table. The two smallest are subnormal. */
static inline float mxfp4_scale(uint8_t exponent)
{
    return float_from_bits(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1u) << 23);
}

#endif
