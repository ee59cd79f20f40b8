#include "backend/cpu/kernels.h"
#include "base/machine.h"
#include "base/thread.h"
#include "gander/device.h"

#include <string.h>

static Kernels extended; /* Of AVX2 or of NEON. */
#if defined(__x86_64__)
static Kernels tiled;
#endif

static const Isa isas[] = {
#if defined(__x86_64__)
    {"amx", cpu_has_amx, &tiled, extend_amx, &kernels_avx512, ask_for_amx},
    {"avx512", cpu_has_avx512, &kernels_avx512},
    {"avxvnni", cpu_has_avxvnni, &extended, extend_avxvnni},
    {"avx2", cpu_has_avx2, &kernels_avx2},
#elif defined(__aarch64__)
    {"i8mm", cpu_has_i8mm, &extended, extend_i8mm},
    {"neon", cpu_has_dotprod, &kernels_neon},
#endif
    {"portable", NULL, &kernels_portable},
};

static Kernels for_prefill[COUNT_OF(isas)];

/* AMX's own rounded products are faster still. */
static Kernels prefill_kernels(const Kernels *usual)
{
    Kernels kernels = *usual;
    if (!usual->multiply_words[PANEL_F16] || usual->multiply_rounded[PANEL_F16])
        return kernels;
    memcpy((void *)kernels.multiply_rounded, (void *)usual->multiply_words,
           sizeof usual->multiply_words);
    kernels.task = (TaskShape){TASK_TOKENS, MOST_TASK_WIDTH, MOST_QUERIES};
    return kernels;
}

const Kernels *isa_prefill_kernels(const Isa *isa)
{
    return &for_prefill[isa - isas];
}

static void fill_extended(void)
{
    for (size_t i = 0; i < COUNT_OF(isas); i++) {
        if (isas[i].extend && isas[i].is_available())
            isas[i].extend((Kernels *)isas[i].kernels);
        for_prefill[i] = prefill_kernels(isas[i].kernels);
    }
}

const Isa *available_isa(size_t index)
{
    static Once once = ONCE_INITIALIZER;
    run_once(&once, fill_extended);
    for (size_t i = 0; i < COUNT_OF(isas); i++)
        if ((!isas[i].is_available || isas[i].is_available()) && index-- == 0)
            return &isas[i];
    return NULL;
}

const Isa *isa_named(const char *name)
{
    const Isa *isa;
    size_t index = 0;
    for (size_t i = 0; name && (isa = available_isa(i)); i++)
        index = strcmp(name, isa->name) == 0 ? i : index;
    isa = available_isa(index);
    return isa->ask_permission && !isa->ask_permission() ? available_isa(index + 1) : isa;
}

const char *gander_cpu_isa(size_t index)
{
    const Isa *isa = available_isa(index);
    return isa ? isa->name : NULL;
}
