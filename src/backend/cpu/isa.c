#include "backend/cpu/kernels.h"
#include "base/machine.h"
#include "gander/device.h"

static const Isa isas[] = {
#if defined(__x86_64__)
    {"avx512", cpu_has_avx512, &kernels_avx512},
    {"avx2", cpu_has_avx2, &kernels_avx2},
#elif defined(__aarch64__)
    {"neon", cpu_has_dotprod, &kernels_neon},
#endif
    {"portable", NULL, &kernels_portable},
};

const Isa *available_isa(size_t index)
{
    for (size_t i = 0; i < COUNT_OF(isas); i++)
        if ((!isas[i].is_available || isas[i].is_available()) && index-- == 0)
            return &isas[i];
    return NULL;
}

const char *gander_cpu_isa(size_t index)
{
    const Isa *isa = available_isa(index);
    return isa ? isa->name : NULL;
}
