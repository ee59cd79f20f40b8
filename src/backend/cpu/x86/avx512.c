/* AVX-512 with VNNI: 32 registers of 16 lanes. */
#define LANES 16
#include "backend/cpu/kernels/vector.h"

#include <immintrin.h>

#define KERNELS kernels_avx512
enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 8, INT_VECTORS = 2, INT_TOKENS = 6, SCAN_VECTORS = 4 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats at_least(Floats x, Floats low)
{
    return _mm512_max_ps(low, x);
}

INLINE Floats at_most(Floats x, Floats high)
{
    return _mm512_min_ps(high, x);
}

INLINE Ints max_ints(Ints a, Ints b)
{
    return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE float sum_lanes(Floats x)
{
    return _mm512_reduce_add_ps(x);
}

INLINE float max_lanes(Floats x)
{
    return _mm512_reduce_max_ps(x);
}

INLINE Floats load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE Floats load_bf16(const void *from)
{
    return (Floats)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE void store_f16(void *to, Floats x)
{
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_codes(int8_t *to, const Ints codes[BLOCK_VECTORS])
{
    for (int v = 0; v < BLOCK_VECTORS; v++)
        _mm_storeu_si128((void *)(to + v * LANES), _mm512_cvtepi32_epi8((__m512i)codes[v]));
}

/* vpdpbusd multiplies unsigned bytes by signed ones. Weights take the unsigned side, offset by 8
 * or 128, and the sums start from what undoes that. */
INLINE Ints dot_bytes(Ints codes)
{
    return (Ints)((Bits)codes ^ 0x80808080);
}

INLINE Ints dot_begin(const ActivationBlock *x, bool small)
{
    Ints correction = splat_int(x->correction);
    return small ? correction : (Ints)((Bits)correction << 4);
}

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, bool small)
{
    (void)small;
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, bool small)
{
    return dot_bare(sums, weights, splat_quad(x, quad), small);
}

INLINE Ints dot_end(Ints sums, const ActivationBlock *x, bool small)
{
    (void)x, (void)small;
    return sums;
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? "AVX-512 vfmadd" : "AVX-512 vpdpbusd";
}

#include "backend/cpu/kernels/table.h"
