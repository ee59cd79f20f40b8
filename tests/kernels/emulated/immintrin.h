/* The intrinsics of x86/avx512.h and amx.c, for a CPU without them: SIMDe's, and lane by lane those
 * that Debian 12's SIMDe lacks. */
#ifndef EMULATED_IMMINTRIN_H
#define EMULATED_IMMINTRIN_H

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "quant/half.h"

#define EACH_LANE(Result, result, statement) \
    Result result = {0};                     \
    for (int lane = 0; lane < 16; lane++) {  \
        statement;                           \
    }                                        \
    return result

typedef uint16_t Halves __attribute__((vector_size(32)));
typedef int8_t Bytes __attribute__((vector_size(16)));

static float emulated_max(Floats x)
{
    EACH_LANE(float, most, most = lane && most > x[lane] ? most : x[lane]);
}

static Floats emulated_from_f16(Halves x)
{
    EACH_LANE(Floats, out, out[lane] = f16_to_float(x[lane]));
}

static Halves emulated_to_f16(Floats x)
{
    EACH_LANE(Halves, out, out[lane] = f16_from_float(x[lane]));
}

static inline uint16_t emulated_bf16(float x)
{
    uint32_t bits = float_to_bits(x);
    return bits & 0x7f800000 ? bf16_from_float(x) : (uint16_t)(bits >> 16 & 0x8000);
}

static inline ShortBits emulated_to_bf16(Floats high, Floats low)
{
    EACH_LANE(ShortBits, out, out[lane] = emulated_bf16(low[lane]);
              out[16 + lane] = emulated_bf16(high[lane]));
}

/* SIMDe's rounds the product, and AMX's kernels rely on its being exact, as it is in a double. */
static inline Floats emulated_fmadd(Floats a, Floats b, Floats c)
{
    typedef double Doubles __attribute__((vector_size(2 * sizeof(Floats))));
    Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
    return __builtin_convertvector(product + __builtin_convertvector(c, Doubles), Floats);
}

#undef _mm512_dpwssd_epi32
#undef _mm512_fmadd_ps
#undef _mm512_cvtne2ps_pbh
#undef _mm512_reduce_max_ps
#undef _mm512_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((Bytes)(x), Ints)
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_cvtne2ps_pbh emulated_to_bf16
#define _mm512_reduce_max_ps emulated_max
#define _mm512_cvtph_ps(x) emulated_from_f16((Halves)(x))
#define _mm512_maskz_cvtps_ph(all, x, nearest) ((__m256i)emulated_to_f16(x))
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((Halves)(x), Bits)
#define _mm512_cvtepi32_epi8(x) ((__m128i) __builtin_convertvector((Ints)(x), Bytes))

#endif
