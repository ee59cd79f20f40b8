/* AVX2 with FMA and F16C: 16 registers of 8 lanes. */
#define LANES 8
#include "backend/cpu/kernels/vector.h"

#include <immintrin.h>

#define KERNELS kernels_avx2
enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 6, INT_VECTORS = 2, INT_TOKENS = 4, SCAN_VECTORS = 2 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats at_least(Floats x, Floats low)
{
    return _mm256_max_ps(low, x);
}

INLINE Floats at_most(Floats x, Floats high)
{
    return _mm256_min_ps(high, x);
}

INLINE Ints max_ints(Ints a, Ints b)
{
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE float sum_lanes(Floats x)
{
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

INLINE float max_lanes(Floats x)
{
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE Floats load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE Floats load_bf16(const void *from)
{
    return (Floats)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE Ints load_bytes(const void *from)
{
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE Ints look_up(const int8_t table[16], int8_t offset, Bits nibbles)
{
    __m128i levels = _mm_add_epi8(_mm_loadu_si128((const void *)table), _mm_set1_epi8(offset));
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), (__m256i)nibbles);
}

INLINE void store_f16(void *to, Floats x)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_codes(int8_t *to, const Ints codes[BLOCK_VECTORS])
{
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]),
                                       _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]));
    /* Packing works within halves of the register; this restores the order. */
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)to, bytes);
}

/* vpmaddubsw multiplies unsigned bytes by signed ones, into 16-bit sums of pairs. A whole block of
 * nibbles fits those sums (16 * 15 * 127), so they are widened once; each further bit halves that
 * run. With bytes a single pair only just fits, and only once the weight's sign has moved to the
 * activation. */
INLINE Ints dot_bytes(Ints codes)
{
    return codes;
}

INLINE int dot_run(PanelFormat kind)
{
    return kind == PANEL_CODES6 ? 2 : kind == PANEL_CODES5 ? 4 : BLOCK_QUADS;
}

INLINE Ints dot_begin(const ActivationBlock *x, PanelFormat kind)
{
    (void)x, (void)kind;
    return splat_int(0);
}

INLINE Ints widen_pairs(__m256i pairs)
{
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
    return kind != PANEL_BYTES ? (Ints)_mm256_add_epi16((__m256i)sums, pairs)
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

INLINE Ints dot_end(Ints sums, const ActivationBlock *x, PanelFormat kind)
{
    if (kind == PANEL_BYTES)
        return sums;
    return widen_pairs((__m256i)sums) + (kind == PANEL_NIBBLES ? x->correction : 0);
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format)  ? "AVX2 vfmadd"
           : format != PANEL_BYTES ? "AVX2 vpmaddubsw, vpaddw"
                                   : "AVX2 vpmaddubsw, vpmaddwd, vpaddd";
}

#include "backend/cpu/kernels/table.h"
