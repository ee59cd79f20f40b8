/* Checks every CPU kernel, in every ISA, against the reference backend. It needs only libc, so
 * that it cross-compiles. */
#ifndef TESTS_KERNELS_CHECK_H
#define TESTS_KERNELS_CHECK_H

#include "backend/cpu/kernels.h"

struct Case;

typedef struct Check {
    const Isa *isa;                                            /* Only its name, for a GPU. */
    void (*check_case)(struct Check *c, const struct Case *k); /* In place of the CPU's. */
    size_t passed, failed;
} Check;

void expect(Check *c, bool holds, const char *format, ...) PRINTF_LIKE(3);

/* Ends the program if a call that cannot fail does. */
void *must_have(void *pointer);

/* From -1 to 1. */
float random_float(uint64_t *seed);

/* Whether 16-bit weights and the KV cache meet activations in BF16, at `fast`. */
static inline bool rounds_to_bf16(const Isa *isa)
{
    return isa->kernels && isa->kernels->multiply_rounded[PANEL_BF16];
}

void check_definitions(Check *c); /* Of `ref` itself. */
void check_matmuls(Check *c);
void check_ops(Check *c); /* Includes the matmuls. */
void check_rows(Check *c);
void check_tiles(Check *c); /* AMX's. */
void check_views(Check *c);
void check_words(Check *c);
void time_kernels(const Isa *isa);

#endif
