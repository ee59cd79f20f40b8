/* Times the multiply kernels on one thread, in cache. Each run is paired with a run of the bare
 * instructions, so the share holds on a machine whose speed drifts. */
#include "check.h"

#include "base/machine.h"

#include <stdio.h>

enum { RUNS = 51, MOST_TOKENS = 128, X_STRIDE = 41 * CACHE_LINE, OUT_STRIDE = 272 };

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_format(const Kernels *kernels, PanelFormat format, Tile tile)
{
    double shares[RUNS], rates[RUNS];
    size_t products = tile.columns * PANEL_ROWS * tile.n_tokens, calls = 20000000 / products + 1;
    for (size_t run = 0; run < RUNS; run++) {
        double start = seconds_now();
        for (size_t i = 0; i < calls; i++)
            kernels->multiply[format](&tile);
        double middle = seconds_now();
        size_t bare = kernels->spin(panel_traits[format].unpacked, 1 << 16);
        rates[run] = (double)(calls * products) / (middle - start);
        shares[run] = rates[run] / ((double)bare / (seconds_now() - middle));
    }
    qsort(rates, RUNS, sizeof *rates, compare);
    qsort(shares, RUNS, sizeof *shares, compare);
    printf(" %6.1f %3.0f%%", 2e-9 * rates[RUNS / 2], 100 * shares[RUNS / 2]);
}

void time_kernels(const Isa *isa)
{
#define NAME(type, ...) #type,
    static const char *const names[] = {
        "F32",     "F16",    "BF16",   "F8_E4M3", "cache",  BLOCK_PANELS(NAME) "bytes",
        "nibbles", "codes6", "codes7", "narrow5", "codes4", "codes5"};
    static const size_t tokens[] = {1, 2, 4, 8, MOST_TOKENS};
    uint8_t *panel = must_have(mem_alloc_aligned(1, 64 << 10));
    uint8_t *x = must_have(mem_alloc_aligned(MOST_TOKENS, X_STRIDE));
    float *out = must_have(mem_alloc_aligned(MOST_TOKENS, OUT_STRIDE * sizeof *out));
    printf("GOPS and share of the peak, by tokens\n%8s", "");
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        printf(" %11zu", tokens[i]);
    for (int format = 0; format < PANEL_FORMAT_COUNT; format++) {
        printf("\n%-8s", names[format]);
        for (size_t i = 0; i < (direct_tokens(format) == 1 ? 1 : COUNT_OF(tokens)); i++)
            time_format(isa->kernels, format,
                        (Tile){panel, panel_is_float(format) ? 128 : 256, x, X_STRIDE, tokens[i],
                               out, OUT_STRIDE, true});
    }
    putchar('\n');
    free(panel);
    free(x);
    free(out);
}
