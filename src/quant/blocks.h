/* GGUF's blocks as they lie in a file. Every uint16_t is an F16 unless it says otherwise. */
#ifndef QUANT_BLOCKS_H
#define QUANT_BLOCKS_H

#include "quant/half.h"

#include <stddef.h>

enum {
    QUANT_BLOCK = 32,  /* Values that share a scale. */
    SUPER_BLOCK = 256, /* Values whose groups have small integer multiples of one scale. */
    Q1_0_BLOCK = 128,
    Q2_0_BLOCK = 64,
    NVFP4_BLOCK = 64,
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

typedef struct BlockNVFP4 { /* nvfp4_scale(s) FP4_DOUBLED[code], in groups of 16 */
    uint8_t groups[NVFP4_BLOCK / 16];
    uint8_t codes[NVFP4_BLOCK / 2]; /* A group's low nibbles are its first eight values. */
} BlockNVFP4;

/* IQ1, IQ2 and IQ3 name entries of the codebooks in codebooks.h, one for each octet of weights, or
 * in IQ3 for each four. `entries` has the low eight bits of each index, and `high` the rest. Fields
 * of under a byte fill it from its lowest bit up. A sign bit that is set makes a weight negative.
 * Where an octet has only seven, the eighth makes the number of negative weights even. */

typedef struct BlockIQ1_S { /* scale (2 s + 1) (entry + 1/8), in groups of 32 */
    uint16_t scale;
    uint8_t entries[SUPER_BLOCK / 8];
    /* 16 bits each: the three high bits of four indices, three of s, and the sign of the 1/8. */
    uint8_t groups[SUPER_BLOCK / 16];
} BlockIQ1_S;

typedef struct BlockIQ1_M { /* The same, in groups of 16 */
    uint8_t entries[SUPER_BLOCK / 8];
    uint8_t high[SUPER_BLOCK / 16]; /* For each octet, three bits and then the sign of its 1/8. */
    uint8_t groups[8]; /* Each 16 bits have four s of three bits, then a nibble of the F16 scale. */
} BlockIQ1_M;

typedef struct BlockIQ2_XXS { /* scale (2 s + 1) / 8 sign entry, in groups of 32 */
    uint16_t scale;
    struct {
        uint8_t entries[4];
        uint8_t signs[4]; /* Seven bits for each octet, then four of s. */
    } groups[SUPER_BLOCK / 32];
} BlockIQ2_XXS;

typedef struct BlockIQ2_XS { /* The same, in groups of 16 */
    uint16_t scale;
    uint8_t octets[SUPER_BLOCK / 4]; /* 16 bits each: an index of nine, then seven signs. */
    uint8_t groups[SUPER_BLOCK / 32];
} BlockIQ2_XS;

typedef struct BlockIQ2_S { /* The same, in groups of 16 */
    uint16_t scale;
    uint8_t entries[SUPER_BLOCK / 8], signs[SUPER_BLOCK / 8], high[SUPER_BLOCK / 32];
    uint8_t groups[SUPER_BLOCK / 32];
} BlockIQ2_S;

typedef struct BlockIQ3_XXS { /* scale (2 s + 1) / 4 sign entry, in groups of 32 */
    uint16_t scale;
    uint8_t entries[SUPER_BLOCK / 4];
    uint8_t signs[SUPER_BLOCK / 8]; /* With s, as in IQ2_XXS. */
} BlockIQ3_XXS;

typedef struct BlockIQ3_S { /* scale (2 s + 1) sign entry, in groups of 32 */
    uint16_t scale;
    uint8_t entries[SUPER_BLOCK / 4], high[SUPER_BLOCK / 32], signs[SUPER_BLOCK / 8];
    uint8_t groups[SUPER_BLOCK / 64];
} BlockIQ3_S;

typedef struct BlockTQ1_0 {                  /* scale (code - 1), with codes as digits in base 3 */
    uint8_t first[32], second[16], third[4]; /* Five digits to a byte, but four in the third. */
    uint16_t scale;
} BlockTQ1_0;

typedef struct BlockTQ2_0 { /* scale (code - 1), with codes laid out like Q2_K's */
    uint8_t codes[SUPER_BLOCK / 4];
    uint16_t scale;
} BlockTQ2_0;

typedef struct BlockQ1_0 { /* scale (2 code - 1), with eight codes in a row to a byte */
    uint16_t scale;
    uint8_t codes[Q1_0_BLOCK / 8];
} BlockQ1_0;

typedef struct BlockQ2_0 { /* scale (code - 1), with four codes in a row to a byte */
    uint16_t scale;
    uint8_t codes[Q2_0_BLOCK / 4];
} BlockQ2_0;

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

/* Half of an E4M3 number without its sign, to go with the doubled table. Its NaN counts as 0. */
static inline float nvfp4_scale(uint8_t s)
{
    return s == 0x7f ? 0 : 128 * f16_to_float((uint16_t)((s & 0x7f) << 7));
}

#endif
