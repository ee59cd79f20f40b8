/* AVX-512 with VNNI. */
#include "backend/cpu/x86/avx512.h"

#define KERNELS kernels_avx512

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? "AVX-512 vfmadd" : "AVX-512 vpdpbusd";
}

#include "backend/cpu/kernels/table.h"
