/* The primitives of AVX2 with FMA and F16C, all but the dot products: 16 registers of 8 lanes. */
#define LANES 8
#include "backend/cpu/kernels/vector.h"

#include "backend/cpu/x86/gather.h"

#include <immintrin.h>

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats square_root(Floats x)
{
    return _mm256_sqrt_ps(x);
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

INLINE Bits move_bits(Bits x, int from, int to)
{
    return (Bits)_mm256_srlv_epi32((__m256i)x, (__m256i)splat_int(from)) << to;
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

INLINE Bits gather(const uint32_t *table, const uint16_t *at)
{
    return (Bits)_mm256_set_m128i(gather_four(table, at + 8), gather_four(table, at));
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
