/* The primitives of AVX-512 with VNNI: 32 registers of 16 lanes. */
#define LANES 16
#include "backend/cpu/kernels/vector.h"

#include "backend/cpu/x86/gather.h"
#include "backend/cpu/x86/vnni.h"

#include <immintrin.h>

enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 8, INT_VECTORS = 2, INT_TOKENS = 8 };
enum { SCAN_VECTORS = 4, MAMBA_TOKENS = 4 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats square_root(Floats x)
{
    return _mm512_sqrt_ps(x);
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

INLINE Bits move_bits(Bits x, int from, int to)
{
    return (Bits)_mm512_rorv_epi32((__m512i)x, (__m512i)splat_int((from - to) & 31));
}

typedef float EightFloats __attribute__((vector_size(32)));
typedef float FourFloats __attribute__((vector_size(16)));

#define FOUR_FROM(i) (i), (i) + 1, (i) + 2, (i) + 3
#define PICK_FOURS(a, b, i, j, k, l) \
    __builtin_shufflevector(a, b, FOUR_FROM(i), FOUR_FROM(j), FOUR_FROM(k), FOUR_FROM(l))

INLINE FourFloats add_halves(EightFloats x)
{
    return __builtin_shufflevector(x, x, FOUR_FROM(0)) +
           __builtin_shufflevector(x, x, FOUR_FROM(4));
}

/* This is spelled out, because sum_lanes_of_four() must add in the same order. */
INLINE float sum_lanes(Floats x)
{
    FourFloats four = add_halves(__builtin_shufflevector(x, x, FOUR_FROM(0), FOUR_FROM(4)) +
                                 __builtin_shufflevector(x, x, FOUR_FROM(8), FOUR_FROM(12)));
    four += __builtin_shufflevector(four, four, 2, 3, 0, 1);
    return four[0] + four[1];
}

/* The four vectors share each step, which takes less than half the instructions. */
#define OWN_SUM_OF_FOUR
INLINE void sum_lanes_of_four(float *out, const Floats x[4])
{
    Floats first = PICK_FOURS(x[0], x[1], 0, 4, 16, 20) + PICK_FOURS(x[0], x[1], 8, 12, 24, 28);
    Floats second = PICK_FOURS(x[2], x[3], 0, 4, 16, 20) + PICK_FOURS(x[2], x[3], 8, 12, 24, 28);
    Floats all = PICK_FOURS(first, second, 0, 8, 16, 24) + PICK_FOURS(first, second, 4, 12, 20, 28);
    FourFloats sums = add_halves(__builtin_shufflevector(all, all, 0, 4, 8, 12, 1, 5, 9, 13) +
                                 __builtin_shufflevector(all, all, 2, 6, 10, 14, 3, 7, 11, 15));
    memcpy(out, &sums, sizeof sums);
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

INLINE Ints load_bytes(const void *from)
{
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE Ints look_up(const int8_t table[16], int8_t offset, Bits nibbles)
{
    __m128i levels = _mm_add_epi8(_mm_loadu_si128((const void *)table), _mm_set1_epi8(offset));
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(levels), (__m512i)nibbles);
}

INLINE Bits gather(const uint32_t *table, const uint16_t *at)
{
    __m256i low = _mm256_set_m128i(gather_four(table, at + 8), gather_four(table, at));
    __m256i high = _mm256_set_m128i(gather_four(table, at + 24), gather_four(table, at + 16));
    return (Bits)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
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

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    (void)kind;
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
