/* check_kernels [--time] [ISA]... fails unless every ISA named could be checked. */
#include "check.h"
#include "emulated/tiles.h"

#include "base/machine.h"

#include <stdio.h>
#include <string.h>

static const Isa *isa_to_check(size_t index)
{
#if defined(__x86_64__)
    extern void extend_avxvnni_emulated(Kernels *);
    static const Isa emulated = {"avx512-emulated", NULL, &kernels_avx512_emulated};
    if (!cpu_has_avx512() && index-- == 0)
        return &emulated;

    static Kernels extended;
    static const Isa vnni = {"avxvnni-emulated", NULL, &extended, extend_avxvnni_emulated};
    if (cpu_has_avx2() && !cpu_has_avxvnni() && index-- == 0) {
        vnni.extend(&extended);
        return &vnni;
    }

    static Kernels tiled;
    static const Isa amx = {
        "amx-emulated",      NULL, &tiled, extend_amx_emulated, &kernels_avx512_emulated,
        emulated_ask_for_amx};
    if (!cpu_has_amx() && index-- == 0) {
        amx.extend(&tiled);
        return &amx;
    }
#endif
    return available_isa(index);
}

int main(int argc, char **argv)
{
    bool timing = argc > 1 && strcmp(argv[1], "--time") == 0;
    int n_named = argc - 1 - timing, n_found = 0;
    Check c = {0};
    if (!timing)
        check_definitions(&c);
    for (size_t i = 0; (c.isa = isa_to_check(i)); i++) {
        bool named = false;
        for (int word = 1; word < argc; word++)
            named |= strcmp(argv[word], c.isa->name) == 0;
        n_found += named;
        if (n_named && !named)
            continue;
        printf("%s\n", c.isa->name);
        if (c.isa->ask_permission && !c.isa->ask_permission()) {
            puts("the system does not permit it");
            n_found -= named;
        } else if (timing) {
            time_kernels(c.isa);
#if defined(__x86_64__)
        } else if (rounds_to_bf16(c.isa)) {
            check_tiles(&c);
            check_ops(&c);
            check_views(&c);
#endif
        } else if (c.isa->extend) {
            check_matmuls(&c); /* Its other kernels are those of the ISA that it extends. */
            check_words(&c);
        } else {
            check_rows(&c);
            check_words(&c);
            check_ops(&c);
            check_views(&c);
        }
    }
    if (n_found < n_named)
        puts("FAIL: this CPU lacks an ISA that was named");
    if (!timing)
        printf("%zu passed, %zu failed\n", c.passed, c.failed);
    return c.failed || n_found < n_named;
}
