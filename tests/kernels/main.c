/* check_kernels [--time] [ISA]... fails unless every ISA named could be checked. */
#include "check.h"

#include "base/machine.h"

#include <stdio.h>
#include <string.h>

static const Isa *isa_to_check(size_t index)
{
#if defined(__x86_64__)
    extern const Kernels kernels_avx512_emulated;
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
#endif
    return available_isa(index);
}

int main(int argc, char **argv)
{
    bool timing = argc > 1 && strcmp(argv[1], "--time") == 0;
    int n_named = argc - 1 - timing, n_found = 0;
    Check c = {0};
    for (size_t i = 0; (c.isa = isa_to_check(i)); i++) {
        bool named = false;
        for (int word = 1; word < argc; word++)
            named |= strcmp(argv[word], c.isa->name) == 0;
        n_found += named;
        if (n_named && !named)
            continue;
        printf("%s\n", c.isa->name);
        if (timing) {
            time_kernels(c.isa);
        } else if (c.isa->extend) {
            check_matmuls(&c); /* Its other kernels are those of the ISA that it extends. */
        } else {
            check_rows(&c);
            check_ops(&c);
        }
    }
    if (n_found < n_named)
        puts("FAIL: this CPU lacks an ISA that was named");
    if (!timing)
        printf("%zu passed, %zu failed\n", c.passed, c.failed);
    return c.failed || n_found < n_named;
}
