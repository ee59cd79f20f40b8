/* NEON with smmla, for the GEMM on unpacked codes. It multiplies eight columns of two tokens by
 * those of two rows, so a lone token gains nothing and keeps NEON's kernels. */
#include "backend/cpu/arm/neon.h"

enum { OCTET = 2 * QUAD, BLOCK_OCTETS = QUANT_BLOCK / OCTET, PAIR = 2, STRIP_VECTORS = 4 };

/* Two quads of four rows become an octet of the first two rows, and one of the others. */
INLINE void pair_rows(Ints codes[BLOCK_QUADS])
{
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad += 2) {
        Ints first = codes[quad], second = codes[quad + 1];
        codes[quad] = vzip1q_s32(first, second);
        codes[quad + 1] = vzip2q_s32(first, second);
    }
}

#define ARRANGE_CODES pair_rows
#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/multiply.h"

#include "backend/cpu/kernels/direct.h"

#include "backend/cpu/kernels/codebooks.h"

INLINE Ints low_halves(Ints a, Ints b)
{
    return (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}

INLINE Ints high_halves(Ints a, Ints b)
{
    return (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}

/* The lanes are the first token's sums for the two rows, and then the second's. */
INLINE Ints dot_octets(Ints sums, Ints tokens, Ints rows)
{
    return vmmlaq_s32(sums, (int8x16_t)tokens, (int8x16_t)rows);
}

/* The exact sums over `count` octets, put back in the lanes of their rows. */
INLINE void sum_octets(Sums sums, PanelFormat format, Group g, int first, int count,
                       const uint8_t *x, size_t x_stride)
{
    Ints tokens[BLOCK_OCTETS];
    UNROLL
    for (int octet = first; octet < first + count; octet += 2) {
        Ints a = load_ints(token_block(x, x_stride, 0)->codes + octet * OCTET);
        Ints b = load_ints(token_block(x, x_stride, 1)->codes + octet * OCTET);
        tokens[octet] = low_halves(a, b);
        tokens[octet + 1] = high_halves(a, b);
    }
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) {
        Group rows = vectors_on(g, v);
        Ints upper = {0}, lower = {0};
        UNROLL
        for (int octet = first; octet < first + count; octet++) {
            upper = dot_octets(upper, tokens[octet], load_codes(format, rows, 2 * octet));
            lower = dot_octets(lower, tokens[octet], load_codes(format, rows, 2 * octet + 1));
        }
        sums[0][v] = low_halves(upper, lower);
        sums[1][v] = high_halves(upper, lower);
    }
}

/* An odd token is paired with itself. */
INLINE void multiply_pair(const Tile *tile, PanelFormat format, size_t token, int first_vector)
{
    bool odd = token + 1 == tile->n_tokens;
    size_t x_stride = odd ? 0 : tile->x_stride, out_stride = odd ? 0 : tile->out_stride;
    const uint8_t *x = tile->x + token * tile->x_stride, *weights = tile->panel;
    const uint8_t *end = weights + panel_bytes(format, tile->columns);
    float *out = tile->out + token * tile->out_stride + first_vector * LANES;
    Totals totals;
    UNROLL
    for (int t = 0; t < PAIR; t++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            totals[t][v] = tile->accumulate ? load(out + t * out_stride + v * LANES) : splat(0);
    }
    int parts = group_parts(format), octets = BLOCK_OCTETS / parts;
    for (; weights < end; weights += panel_traits[format].block_bytes) {
        Group g = group_of(weights, 0, first_vector);
        UNROLL
        for (int part = 0; part < parts; part++) {
            Sums sums;
            sum_octets(sums, format, g, part * octets, octets, x, x_stride);
            add_scaled_sums(totals, sums, format, g, part, x, x_stride, STRIP_VECTORS, PAIR);
        }
        x += sizeof(ActivationBlock);
    }
    UNROLL
    for (int t = 0; t < PAIR; t++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            store(out + t * out_stride + v * LANES, totals[t][v]);
    }
}

INLINE void multiply_pairs(const Tile *tile, PanelFormat format)
{
    size_t share = divide_up(tile->upcoming_bytes, divide_up(tile->n_tokens, PAIR)), fetched = 0;
    for (size_t pair = 0; pair * PAIR < tile->n_tokens; pair++) {
        for (; fetched < (pair + 1) * share; fetched += CACHE_LINE)
            prefetch(tile->upcoming, fetched, 1);
        for (int v = 0; v < PANEL_VECTORS; v += STRIP_VECTORS)
            multiply_pair(tile, format, pair * PAIR, v);
    }
}

/* clang-format off */
#define DEFINE_PAIRS(format, ...) \
    static void pairs_##format(const Tile *tile) { multiply_pairs(tile, PANEL_##format); }
UNPACKED_PANELS(DEFINE_PAIRS)
/* clang-format on */

static size_t spin(PanelFormat format, size_t rounds)
{
    if (panel_is_float(format))
        return kernels_neon.spin(format, rounds);
    enum { CHAINS = 16 }; /* Independent sums: enough to hide any latency. */
    Ints sums[CHAINS] = {{0}}, codes = splat_int(0x01010101);
    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            sums[i] = dot_octets(sums[i], codes, codes);
            KEEP_IN_REGISTER(sums[i]);
        }
    }
    return rounds * CHAINS * LANES * OCTET;
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? kernels_neon.instructions(format) : "NEON smmla";
}

DEFINE_BLOCK_CODES

#define SET_PAIRS(format, ...) kernels->multiply[PANEL_##format] = pairs_##format;
#define SET_CODES(format, ...) kernels->unpack_codes[PANEL_##format] = unpack_codes_##format;

void extend_i8mm(Kernels *kernels)
{
    *kernels = kernels_neon;
    BLOCK_PANELS(SET_CODES)
    UNPACKED_PANELS(SET_PAIRS)
    kernels->spin = spin;
    kernels->instructions = instructions;
}
