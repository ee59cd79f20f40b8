/* Activations to blocks of 8 bits. */
#include "quant/half.h"

/* Adding this leaves the nearest integer in the low bits of the mantissa. */
#define ROUNDER 0x1.8p23f

/* Rounds up to seven significant bits. */
INLINE float shorten_scale(float scale)
{
    enum { DROPPED = (1 << 17) - 1 };
    return float_from_bits((float_to_bits(scale) + DROPPED) & ~(uint32_t)DROPPED);
}

INLINE void quantize_blocks(ActivationBlock *out, const float *x, size_t n, bool has_short_scale)
{
    /* The sums of the two halves are small integers, so one float holds both, and one reduction
     * across the lanes finds them. */
    const float second_unit = 4096;
    for (const float *end = x + n; x < end; x += QUANT_BLOCK, out++) {
        Ints magnitudes = {0};
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++)
            magnitudes = max_ints(magnitudes, load_ints(x + v * LANES) & INT32_MAX);
        float largest = max_lanes((Floats)magnitudes), scale = largest * (1.0f / 127);
        scale = has_short_scale ? shorten_scale(scale) : scale;
        float inverse = !(largest > 1e-30f) ? 0 : has_short_scale ? 1 / scale : 127 / largest;
        Ints codes[BLOCK_VECTORS];
        Floats sums = {0};
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            Floats rounded = load(x + v * LANES) * inverse + ROUNDER;
            codes[v] = (Ints)((Bits)rounded - (Bits)splat(ROUNDER));
            sums += (rounded - ROUNDER) * (2 * v < BLOCK_VECTORS ? 1 : second_unit);
        }
        store_codes(out->codes, codes);
        float both = sum_lanes(sums), second = both * (1 / second_unit) + ROUNDER - ROUNDER;
        float first = both - second * second_unit;
        out->scale = scale += 0 * both; /* So that a NaN or an infinity is not lost. */
        out->offset = -8 * (first + second) * scale;
        out->half_offsets[0] = -32 * first * scale;
        out->half_offsets[1] = -32 * second * scale;
    }
}
