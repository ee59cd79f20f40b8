/* The table of number formats, and the decoder of each. */
#include "quant/quant.h"
#include "quant/codebooks.h"
#include "quant/codecs.h"
#include "quant/half.h"

#include <stdbool.h>

/* Defines name_decode(), which decodes a run of blocks of any alignment. The function body that
 * follows decodes one `block` into `out`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `Block` is a type. */
#define DECODER(name, Block, BLOCK_VALUES)                                            \
    static inline void name##_block(float *out, Block *block);                        \
    static void name##_decode(float *out, const void *blocks, size_t n)               \
    {                                                                                 \
        for (size_t b = 0; b < n / (BLOCK_VALUES); b++, out += (BLOCK_VALUES)) {      \
            Block block;                                                              \
            memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block); \
            name##_block(out, &block);                                                \
        }                                                                             \
    }                                                                                 \
    static inline void name##_block(float *out, Block *block)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- F32, F16, BF16 and FP8 ---- */

static void write_half(void *halves, size_t i, uint16_t half)
{
    memcpy((uint8_t *)halves + i * sizeof half, &half, sizeof half);
}

static void f32_decode(float *out, const void *blocks, size_t n)
{
    memcpy(out, blocks, n * sizeof *out);
}

static void f32_encode(void *blocks, const float *values, size_t n)
{
    memcpy(blocks, values, n * sizeof *values);
}

DECODER(f16, uint16_t, 1)
{
    *out = f16_to_float(*block);
}

static void f16_encode(void *blocks, const float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        write_half(blocks, i, f16_from_float(values[i]));
}

DECODER(bf16, uint16_t, 1)
{
    *out = bf16_to_float(*block);
}

static void bf16_encode(void *blocks, const float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        write_half(blocks, i, bf16_from_float(values[i]));
}

/* Moved into a half, its bits mean 256 times less, subnormals included. It has no infinity. */
DECODER(e4m3, uint8_t, 1)
{
    uint16_t magnitude = (*block & 0x7f) == 0x7f ? 0x7e00 : (uint16_t)((*block & 0x7f) << 7);
    *out = 256 * f16_to_float((uint16_t)((*block & 0x80) << 8 | magnitude));
}

/* ---- Q8_0, Q5_0 and Q4_0 ----
 *
 * A block is 32 evenly spaced codes around zero, under one scale. */

DECODER(q8_0, BlockQ8_0, QUANT_BLOCK)
{
    float scale = f16_to_float(block->scale);
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)block->codes[i];
}

DECODER(q5_0, BlockQ5_0, QUANT_BLOCK)
{
    uint8_t codes[QUANT_BLOCK] = {0};
    unpack_field(codes, block->codes, QUANT_BLOCK, NIBBLES);
    unpack_field(codes, block->high, QUANT_BLOCK, FIFTH_BITS);
    float scale = f16_to_float(block->scale);
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)(codes[i] - 16);
}

DECODER(q4_0, BlockQ4_0, QUANT_BLOCK)
{
    float scale = f16_to_float(block->scale);
    for (size_t i = 0; i < QUANT_BLOCK / 2; i++) {
        out[i] = scale * (float)((block->codes[i] & 15) - 8);
        out[i + QUANT_BLOCK / 2] = scale * (float)((block->codes[i] >> 4) - 8);
    }
}

/* ---- Q4_1 and Q5_1 ----
 *
 * A block is 32 evenly spaced codes that count up from a minimum. */

DECODER(q4_1, BlockQ4_1, QUANT_BLOCK)
{
    uint8_t codes[QUANT_BLOCK] = {0};
    unpack_field(codes, block->codes, QUANT_BLOCK, NIBBLES);
    float scale = f16_to_float(block->scale), min = f16_to_float(block->min);
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)codes[i] + min;
}

DECODER(q5_1, BlockQ5_1, QUANT_BLOCK)
{
    uint8_t codes[QUANT_BLOCK] = {0};
    unpack_field(codes, block->codes, QUANT_BLOCK, NIBBLES);
    unpack_field(codes, block->high, QUANT_BLOCK, FIFTH_BITS);
    float scale = f16_to_float(block->scale), min = f16_to_float(block->min);
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)codes[i] + min;
}

/* ---- Q2_K to Q6_K ----
 *
 * A block is 256 values in groups, whose scales are themselves quantised. */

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

DECODER(q2_k, BlockQ2_K, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, K_PAIRS);
    float scale = f16_to_float(block->scale), min_scale = f16_to_float(block->min_scale);
    for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
        scale_shifted(out + g * NARROW_GROUP, codes + g * NARROW_GROUP, NARROW_GROUP,
                      scale * (float)(block->groups[g] & 15),
                      min_scale * (float)(block->groups[g] >> 4));
}

DECODER(q3_k, BlockQ3_K, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, K_PAIRS);
    unpack_field(codes, block->high, SUPER_BLOCK, K_THIRD_BITS);
    float scale = f16_to_float(block->scale);
    for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
        scale_centred(out, codes, g, scale * (float)q3_k_group_scale(block->groups, g), 4);
}

DECODER(q4_k, BlockQ4_K, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, K_NIBBLES);
    scale_wide_groups(out, codes, block->groups, f16_to_float(block->scale),
                      f16_to_float(block->min_scale));
}

DECODER(q5_k, BlockQ5_K, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, K_NIBBLES);
    unpack_field(codes, block->high, SUPER_BLOCK, K_FIFTH_BITS);
    scale_wide_groups(out, codes, block->groups, f16_to_float(block->scale),
                      f16_to_float(block->min_scale));
}

DECODER(q6_k, BlockQ6_K, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, Q6_NIBBLES);
    unpack_field(codes, block->high, SUPER_BLOCK, Q6_HIGH_PAIRS);
    float scale = f16_to_float(block->scale);
    for (size_t g = 0; g < SUPER_BLOCK / NARROW_GROUP; g++)
        scale_centred(out, codes, g, scale * (float)block->groups[g], 32);
}

/* ---- IQ4_NL, IQ4_XS, MXFP4 and NVFP4 ----
 *
 * Four bits choose among unevenly spaced levels. */

static void look_up(float *out, const uint8_t *codes, const int8_t *levels, float scale)
{
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        out[i] = scale * (float)levels[codes[i]];
}

DECODER(iq4_nl, BlockIQ4_NL, QUANT_BLOCK)
{
    uint8_t codes[QUANT_BLOCK] = {0};
    unpack_field(codes, block->codes, QUANT_BLOCK, NIBBLES);
    look_up(out, codes, IQ4_LEVELS, f16_to_float(block->scale));
}

DECODER(iq4_xs, BlockIQ4_XS, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, NIBBLES);
    for (size_t g = 0; g < SUPER_BLOCK / QUANT_BLOCK; g++)
        look_up(out + g * QUANT_BLOCK, codes + g * QUANT_BLOCK, IQ4_LEVELS,
                f16_to_float(block->scale) * (float)iq4_xs_group_scale(block, g));
}

DECODER(mxfp4, BlockMXFP4, QUANT_BLOCK)
{
    uint8_t codes[QUANT_BLOCK] = {0};
    unpack_field(codes, block->codes, QUANT_BLOCK, NIBBLES);
    look_up(out, codes, FP4_DOUBLED, mxfp4_scale(block->exponent));
}

DECODER(nvfp4, BlockNVFP4, NVFP4_BLOCK)
{
    uint8_t codes[NVFP4_BLOCK] = {0};
    unpack_field(codes, block->codes, NVFP4_BLOCK, NVFP4_NIBBLES);
    for (size_t i = 0; i < NVFP4_BLOCK; i++)
        out[i] = nvfp4_scale(block->groups[i / NARROW_GROUP]) * (float)FP4_DOUBLED[codes[i]];
}

/* ---- IQ1, IQ2 and IQ3 ----
 *
 * Each run of 8 or 4 weights is an entry of a codebook. */

const uint32_t codebook_words[CODEBOOK_WORDS] = {
#include "quant/codebooks.inc"
};

enum { OCTET = 8, BLOCK_OCTETS = SUPER_BLOCK / OCTET };

static const int8_t IQ3_S_MAGNITUDES[8] = {1, 3, 5, 7, 9, 11, 13, 15};

/* The little-endian number in `n` bytes. */
static uint32_t number_at(const uint8_t *bytes, size_t n)
{
    uint32_t number = 0;
    memcpy(&number, bytes, n);
    return number;
}

static unsigned nibble_at(const uint8_t *bytes, size_t i)
{
    return bytes[i / 2] >> i % 2 * 4 & 15;
}

/* Eight signs from the lowest seven bits: the last makes the number of negative weights even. */
static unsigned even_signs(uint32_t bits)
{
    return (bits & 127) | (unsigned)__builtin_parity(bits & 127) << 7;
}

/* The scale of a group, whose small factor s stands for 2 s + 1. */
static float odd_multiple(uint16_t scale, unsigned s)
{
    return f16_to_float(scale) * (float)(2 * s + 1);
}

static void iq1_octet(float *out, size_t entry, bool shifts_down, float scale)
{
    float shift = shifts_down ? -1.125f : -0.875f;
    for (size_t i = 0; i < OCTET; i++)
        out[i] = scale * ((float)codebook_level(CODEBOOK_IQ1, entry, i) + shift);
}

static void iq2_octet(float *out, Codebook codebook, size_t entry, unsigned signs, float scale)
{
    for (size_t i = 0; i < OCTET; i++) {
        float magnitude = IQ2_MAGNITUDES[codebook_level(codebook, entry, i)];
        out[i] = scale / 8 * (signs >> i & 1 ? -magnitude : magnitude);
    }
}

static void iq3_octet(float *out, Codebook codebook, const size_t entries[2], unsigned signs,
                      float scale)
{
    const int8_t *magnitudes = codebook == CODEBOOK_IQ3_S ? IQ3_S_MAGNITUDES : IQ3_XXS_MAGNITUDES;
    for (size_t i = 0; i < OCTET; i++) {
        float magnitude = magnitudes[codebook_level(codebook, entries[i / 4], i % 4)];
        out[i] = scale * (signs >> i & 1 ? -magnitude : magnitude);
    }
}

DECODER(iq1_s, BlockIQ1_S, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        uint32_t group = number_at(block->groups + i / 4 * 2, 2);
        iq1_octet(out, block->entries[i] | (group >> i % 4 * 3 & 7) << 8, group >> 15,
                  odd_multiple(block->scale, group >> 12 & 7));
    }
}

DECODER(iq1_m, BlockIQ1_M, SUPER_BLOCK)
{
    uint16_t scale = 0;
    for (size_t i = 0; i < 4; i++)
        scale |= (uint16_t)(nibble_at(block->groups, 4 * i + 3) << 4 * i);
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        unsigned high = nibble_at(block->high, i);
        unsigned s = number_at(block->groups + i / 8 * 2, 2) >> i / 2 % 4 * 3 & 7;
        iq1_octet(out, block->entries[i] | (high & 7) << 8, high >> 3, odd_multiple(scale, s));
    }
}

DECODER(iq2_xxs, BlockIQ2_XXS, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        uint32_t signs = number_at(block->groups[i / 4].signs, 4);
        iq2_octet(out, CODEBOOK_IQ2_XXS, block->groups[i / 4].entries[i % 4],
                  even_signs(signs >> i % 4 * 7), odd_multiple(block->scale, signs >> 28));
    }
}

DECODER(iq2_xs, BlockIQ2_XS, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        uint32_t octet = number_at(block->octets + 2 * i, 2);
        iq2_octet(out, CODEBOOK_IQ2_XS, octet & 511, even_signs(octet >> 9),
                  odd_multiple(block->scale, nibble_at(block->groups, i / 2)));
    }
}

DECODER(iq2_s, BlockIQ2_S, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        size_t entry = block->entries[i] | (block->high[i / 4] >> i % 4 * 2 & 3) << 8;
        iq2_octet(out, CODEBOOK_IQ2_S, entry, block->signs[i],
                  odd_multiple(block->scale, nibble_at(block->groups, i / 2)));
    }
}

DECODER(iq3_xxs, BlockIQ3_XXS, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        uint32_t signs = number_at(block->signs + i / 4 * 4, 4);
        size_t entries[2] = {block->entries[2 * i], block->entries[2 * i + 1]};
        iq3_octet(out, CODEBOOK_IQ3_XXS, entries, even_signs(signs >> i % 4 * 7),
                  odd_multiple(block->scale, signs >> 28) / 4);
    }
}

DECODER(iq3_s, BlockIQ3_S, SUPER_BLOCK)
{
    for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
        unsigned high = block->high[i / 4] >> i % 4 * 2;
        size_t entries[2] = {block->entries[2 * i] | (high & 1) << 8,
                             block->entries[2 * i + 1] | (high & 2) << 7};
        iq3_octet(out, CODEBOOK_IQ3_S, entries, block->signs[i],
                  odd_multiple(block->scale, nibble_at(block->groups, i / 4)));
    }
}

/* ---- TQ1_0, TQ2_0, Q1_0 and Q2_0 ----
 *
 * Weights have two to four even levels, under one scale. */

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

DECODER(tq1_0, BlockTQ1_0, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK];
    uint8_t *next = unpack_digits(codes, block->first, sizeof block->first, 5);
    next = unpack_digits(next, block->second, sizeof block->second, 5);
    unpack_digits(next, block->third, sizeof block->third, 4);
    scale_less_one(out, codes, SUPER_BLOCK, block->scale);
}

DECODER(tq2_0, BlockTQ2_0, SUPER_BLOCK)
{
    uint8_t codes[SUPER_BLOCK] = {0};
    unpack_field(codes, block->codes, SUPER_BLOCK, K_PAIRS);
    scale_less_one(out, codes, SUPER_BLOCK, block->scale);
}

DECODER(q1_0, BlockQ1_0, Q1_0_BLOCK)
{
    uint8_t codes[Q1_0_BLOCK] = {0};
    unpack_field(codes, block->codes, Q1_0_BLOCK, DOUBLED_BITS);
    scale_less_one(out, codes, Q1_0_BLOCK, block->scale);
}

DECODER(q2_0, BlockQ2_0, Q2_0_BLOCK)
{
    uint8_t codes[Q2_0_BLOCK] = {0};
    unpack_field(codes, block->codes, Q2_0_BLOCK, PAIRS);
    scale_less_one(out, codes, Q2_0_BLOCK, block->scale);
}

/* ---- The table ---- */

static const TypeInfo types[TYPE_COUNT] = {
    [TYPE_F32] = {"F32", 1, 4, f32_decode, f32_encode},
    [TYPE_F16] = {"F16", 1, 2, f16_decode, f16_encode},
    [TYPE_BF16] = {"BF16", 1, 2, bf16_decode, bf16_encode},
    [TYPE_Q8_0] = {"Q8_0", QUANT_BLOCK, sizeof(BlockQ8_0), q8_0_decode, q8_0_encode},
    [TYPE_Q4_0] = {"Q4_0", QUANT_BLOCK, sizeof(BlockQ4_0), q4_0_decode, q4_0_encode},
    [TYPE_Q4_1] = {"Q4_1", QUANT_BLOCK, sizeof(BlockQ4_1), q4_1_decode},
    [TYPE_Q5_0] = {"Q5_0", QUANT_BLOCK, sizeof(BlockQ5_0), q5_0_decode, q5_0_encode},
    [TYPE_Q5_1] = {"Q5_1", QUANT_BLOCK, sizeof(BlockQ5_1), q5_1_decode, q5_1_encode},
    [TYPE_Q2_K] = {"Q2_K", SUPER_BLOCK, sizeof(BlockQ2_K), q2_k_decode},
    [TYPE_Q3_K] = {"Q3_K", SUPER_BLOCK, sizeof(BlockQ3_K), q3_k_decode},
    [TYPE_Q4_K] = {"Q4_K", SUPER_BLOCK, sizeof(BlockQ4_K), q4_k_decode, q4_k_encode},
    [TYPE_Q5_K] = {"Q5_K", SUPER_BLOCK, sizeof(BlockQ5_K), q5_k_decode, q5_k_encode},
    [TYPE_Q6_K] = {"Q6_K", SUPER_BLOCK, sizeof(BlockQ6_K), q6_k_decode, q6_k_encode},
    [TYPE_IQ4_NL] = {"IQ4_NL", QUANT_BLOCK, sizeof(BlockIQ4_NL), iq4_nl_decode},
    [TYPE_IQ4_XS] = {"IQ4_XS", SUPER_BLOCK, sizeof(BlockIQ4_XS), iq4_xs_decode},
    [TYPE_MXFP4] = {"MXFP4", QUANT_BLOCK, sizeof(BlockMXFP4), mxfp4_decode},
    [TYPE_NVFP4] = {"NVFP4", NVFP4_BLOCK, sizeof(BlockNVFP4), nvfp4_decode},
    [TYPE_IQ1_S] = {"IQ1_S", SUPER_BLOCK, sizeof(BlockIQ1_S), iq1_s_decode},
    [TYPE_IQ1_M] = {"IQ1_M", SUPER_BLOCK, sizeof(BlockIQ1_M), iq1_m_decode},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", SUPER_BLOCK, sizeof(BlockIQ2_XXS), iq2_xxs_decode},
    [TYPE_IQ2_XS] = {"IQ2_XS", SUPER_BLOCK, sizeof(BlockIQ2_XS), iq2_xs_decode},
    [TYPE_IQ2_S] = {"IQ2_S", SUPER_BLOCK, sizeof(BlockIQ2_S), iq2_s_decode},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", SUPER_BLOCK, sizeof(BlockIQ3_XXS), iq3_xxs_decode},
    [TYPE_IQ3_S] = {"IQ3_S", SUPER_BLOCK, sizeof(BlockIQ3_S), iq3_s_decode},
    [TYPE_TQ1_0] = {"TQ1_0", SUPER_BLOCK, sizeof(BlockTQ1_0), tq1_0_decode},
    [TYPE_TQ2_0] = {"TQ2_0", SUPER_BLOCK, sizeof(BlockTQ2_0), tq2_0_decode},
    [TYPE_Q1_0] = {"Q1_0", Q1_0_BLOCK, sizeof(BlockQ1_0), q1_0_decode},
    [TYPE_Q2_0] = {"Q2_0", Q2_0_BLOCK, sizeof(BlockQ2_0), q2_0_decode},
    [TYPE_F8_E4M3] = {"F8_E4M3", 1, 1, e4m3_decode},

    /* Known by size alone, so that a file can be listed and the type named in an error. */
    [TYPE_I8] = {"I8", 1, 1},
    [TYPE_I16] = {"I16", 1, 2},
    [TYPE_I32] = {"I32", 1, 4},
    [TYPE_I64] = {"I64", 1, 8},
    [TYPE_F64] = {"F64", 1, 8},

    [TYPE_BOOL] = {"BOOL", 1, 1},
    [TYPE_U8] = {"U8", 1, 1},
    [TYPE_U16] = {"U16", 1, 2},
    [TYPE_U32] = {"U32", 1, 4},
    [TYPE_U64] = {"U64", 1, 8},
    [TYPE_F8_E5M2] = {"F8_E5M2", 1, 1},
    [TYPE_F8_E8M0] = {"F8_E8M0", 1, 1},
    [TYPE_C64] = {"C64", 1, 8},
};

const TypeInfo *type_info(uint32_t type)
{
    return type < TYPE_COUNT && types[type].name ? &types[type] : NULL;
}

size_t type_bytes(DataType type, size_t n)
{
    return n / types[type].block_values * types[type].block_bytes;
}
