/* AVX2 with FMA and F16C. */

/* On Zen 3, streams of four pages decode a tenth to a fifth faster than streams of one. */
#define BLOCK_STREAM (16 << 10)

#include "backend/cpu/x86/avx2.h"

#define KERNELS kernels_avx2
#define OWN_BYTES "backend/cpu/x86/avx2_bytes.h"
enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 6, INT_VECTORS = 2, INT_TOKENS = 4 };
enum { SCAN_VECTORS = 4, MAMBA_TOKENS = 2 };

/* vpmaddubsw multiplies unsigned bytes by signed ones, into 16-bit sums of pairs. A whole block of
 * nibbles fits those sums (16 * 15 * 127), so they are widened once; each further bit halves that
 * run. From seven bits on, each pair is widened at once. With bytes it only just fits, and only
 * once the weight's sign has moved to the activation. */
enum { BYTES_OFFSET = 0 };

INLINE int dot_run(PanelFormat kind)
{
    return kind == PANEL_CODES6 ? 2 : kind == PANEL_CODES5 ? 4 : BLOCK_QUADS;
}

INLINE bool widens_each_pair(PanelFormat kind)
{
    return kind == PANEL_BYTES || kind == PANEL_CODES7;
}

INLINE Ints widen_pairs(__m256i pairs)
{
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
    return !widens_each_pair(kind)
               ? (Ints)_mm256_add_epi16((__m256i)sums, pairs)
               : (Ints)_mm256_add_epi32((__m256i)sums, (__m256i)widen_pairs(pairs));
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind)
{
    Ints codes = splat_quad(x, quad);
    if (kind != PANEL_BYTES)
        return dot_bare(sums, weights, codes, kind);
    return dot_bare(sums, (Ints)_mm256_abs_epi8((__m256i)weights),
                    (Ints)_mm256_sign_epi8((__m256i)codes, (__m256i)weights), kind);
}

INLINE Ints dot_end(Ints sums, PanelFormat kind)
{
    return widens_each_pair(kind) ? sums : widen_pairs((__m256i)sums);
}

#define HAS_WORD_DOTS
/* On Zen 3, both products and then both sums take a seventh less time than each in turn. */
INLINE void add_word_dots(Ints sums[FLOAT_VECTORS], const Ints weights[FLOAT_VECTORS], Ints x)
{
    __m256i first = _mm256_madd_epi16((__m256i)weights[0], (__m256i)x);
    __m256i second = _mm256_madd_epi16((__m256i)weights[1], (__m256i)x);
    __asm__ volatile("" : : "v"(first), "v"(second));
    sums[0] += (Ints)first;
    sums[1] += (Ints)second;
    FINISH_HERE(sums[0]);
    FINISH_HERE(sums[1]);
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format)      ? "AVX2 vfmadd"
           : !widens_each_pair(format) ? "AVX2 vpmaddubsw, vpaddw"
                                       : "AVX2 vpmaddubsw, vpmaddwd, vpaddd";
}

#include "backend/cpu/kernels/table.h"
