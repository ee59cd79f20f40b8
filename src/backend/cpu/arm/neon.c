/* NEON with the dot-product extension. */
#include "backend/cpu/arm/neon.h"

#define KERNELS kernels_neon

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? "NEON fmla" : "NEON sdot";
}

#include "backend/cpu/kernels/table.h"
