/* AVX-512 with VNNI. */
#include "backend/cpu/x86/avx512.h"

#define KERNELS kernels_avx512

#define HAS_WORD_DOTS
INLINE void add_word_dots(Ints sums[FLOAT_VECTORS], const Ints weights[FLOAT_VECTORS], Ints x)
{
    UNROLL
    for (int v = 0; v < FLOAT_VECTORS; v++)
        sums[v] = (Ints)_mm512_dpwssd_epi32((__m512i)sums[v], (__m512i)weights[v], (__m512i)x);
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? "AVX-512 vfmadd" : "AVX-512 vpdpbusd";
}

#include "backend/cpu/kernels/table.h"
