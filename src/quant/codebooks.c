/* Reading IQ1, IQ2 and IQ3: runs of 8 or 4 weights are entries of a codebook. */
#include "quant/codebooks.h"

#include "quant/blocks.h"
#include "quant/codecs.h"

#include <stdbool.h>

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

void iq1_s_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ1_S block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            uint32_t group = number_at(block.groups + i / 4 * 2, 2);
            iq1_octet(out, block.entries[i] | (group >> i % 4 * 3 & 7) << 8, group >> 15,
                      odd_multiple(block.scale, group >> 12 & 7));
        }
    }
}

void iq1_m_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ1_M block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        uint16_t scale = 0;
        for (size_t i = 0; i < 4; i++)
            scale |= (uint16_t)(nibble_at(block.groups, 4 * i + 3) << 4 * i);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            unsigned high = nibble_at(block.high, i);
            unsigned s = number_at(block.groups + i / 8 * 2, 2) >> i / 2 % 4 * 3 & 7;
            iq1_octet(out, block.entries[i] | (high & 7) << 8, high >> 3, odd_multiple(scale, s));
        }
    }
}

void iq2_xxs_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ2_XXS block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            uint32_t signs = number_at(block.groups[i / 4].signs, 4);
            iq2_octet(out, CODEBOOK_IQ2_XXS, block.groups[i / 4].entries[i % 4],
                      even_signs(signs >> i % 4 * 7), odd_multiple(block.scale, signs >> 28));
        }
    }
}

void iq2_xs_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ2_XS block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            uint32_t octet = number_at(block.octets + 2 * i, 2);
            iq2_octet(out, CODEBOOK_IQ2_XS, octet & 511, even_signs(octet >> 9),
                      odd_multiple(block.scale, nibble_at(block.groups, i / 2)));
        }
    }
}

void iq2_s_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ2_S block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            size_t entry = block.entries[i] | (block.high[i / 4] >> i % 4 * 2 & 3) << 8;
            iq2_octet(out, CODEBOOK_IQ2_S, entry, block.signs[i],
                      odd_multiple(block.scale, nibble_at(block.groups, i / 2)));
        }
    }
}

void iq3_xxs_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ3_XXS block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            uint32_t signs = number_at(block.signs + i / 4 * 4, 4);
            size_t entries[2] = {block.entries[2 * i], block.entries[2 * i + 1]};
            iq3_octet(out, CODEBOOK_IQ3_XXS, entries, even_signs(signs >> i % 4 * 7),
                      odd_multiple(block.scale, signs >> 28) / 4);
        }
    }
}

void iq3_s_decode(float *out, const void *blocks, size_t n)
{
    for (size_t b = 0; b < n / SUPER_BLOCK; b++) {
        BlockIQ3_S block;
        memcpy(&block, (const uint8_t *)blocks + b * sizeof block, sizeof block);
        for (size_t i = 0; i < BLOCK_OCTETS; i++, out += OCTET) {
            unsigned high = block.high[i / 4] >> i % 4 * 2;
            size_t entries[2] = {block.entries[2 * i] | (high & 1) << 8,
                                 block.entries[2 * i + 1] | (high & 2) << 7};
            iq3_octet(out, CODEBOOK_IQ3_S, entries, block.signs[i],
                      odd_multiple(block.scale, nibble_at(block.groups, i / 4)));
        }
    }
}
