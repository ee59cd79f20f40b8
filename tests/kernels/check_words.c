/* The products in 16-bit integers: how close they are, that they cannot overflow, and that a
 * token's bits do not depend on the others. Each operand is allocated alone, for the sanitizers'
 * sake. */
#include "check.h"

#include "quant/half.h"

#include <math.h>

/* With EQUAL, every product has the same sign and the largest size that the norms allow. */
typedef enum Values { RANDOM, EQUAL, ONE_OUTLIER, VALUE_KINDS } Values;

static float draw(Values kind, size_t column, uint64_t *seed)
{
    return kind == EQUAL ? 0.75f : random_float(seed) * (kind == ONE_OUTLIER && !column ? 3e3f : 1);
}

static float *multiply(const Check *c, PanelFormat format, RoundedProduct p)
{
    p.out.stride = p.n_panels * PANEL_ROWS;
    p.out.data = must_have(mem_alloc(p.n_tokens * p.out.stride, sizeof(float)));
    for (size_t i = 0; i < p.n_tokens * p.out.stride; i++)
        p.out.data[i] = p.accumulate ? 1 : NAN;
    p.room = must_have(mem_alloc_aligned(ROUNDING_FLOATS, sizeof(float)));
    memset(p.room, 0xff, ROUNDING_FLOATS * sizeof(float)); /* NaNs, which must reach no sum. */
    c->isa->kernels->multiply_words[format](&p);
    free(p.room);
    return p.out.data;
}

/* Rounding moves a run of 256 by at most 8 in a norm of 32,700, and so a product by twice that
 * share of the two norms. Errors of random signs come to far less. */
static size_t count_wrong(const RoundedProduct *p, const float *weights, const float *sums,
                          double share)
{
    size_t wrong = 0, rows = p->n_panels * PANEL_ROWS;
    for (size_t i = 0; i < p->n_tokens * rows; i++) {
        const float *x = p->x.data + i / rows * p->x.stride, *w = weights + i % rows * p->columns;
        double want = p->accumulate, xx = 0, ww = 0;
        for (size_t k = 0; k < p->columns; k++) {
            want += (double)x[k] * w[k];
            xx += (double)x[k] * x[k];
            ww += (double)w[k] * w[k];
        }
        wrong += !(fabs(sums[i] - want) <= share * sqrt(xx * ww) + 2e-7);
    }
    return wrong;
}

static void check_product(Check *c, PanelFormat format, Values kind, RoundedProduct p)
{
    uint64_t seed = p.columns;
    size_t rows = p.n_panels * PANEL_ROWS;
    uint16_t *panels = must_have(mem_alloc(rows * p.columns, sizeof *panels));
    float *weights = must_have(mem_alloc(rows * p.columns, sizeof *weights));
    for (size_t i = 0; i < rows * p.columns; i++) {
        size_t column = i / PANEL_ROWS % p.columns;
        size_t row = i / PANEL_ROWS / p.columns * PANEL_ROWS + i % PANEL_ROWS;
        float value = row == 1 ? 0 : draw(kind, column, &seed);
        panels[i] = (format == PANEL_F16 ? f16_from_float : bf16_from_float)(value);
        weights[row * p.columns + column] =
            (format == PANEL_F16 ? f16_to_float : bf16_to_float)(panels[i]);
    }
    p.panels = (uint8_t *)panels;
    p.panel_stride = panel_bytes(format, p.columns);
    p.x = (Strided){must_have(mem_alloc(p.n_tokens * p.columns, sizeof(float))), p.columns};
    for (size_t i = 0; i < p.n_tokens * p.columns; i++)
        p.x.data[i] = draw(kind, i % p.columns, &seed);
    float *sums = multiply(c, format, p);
    size_t wrong = count_wrong(&p, weights, sums, kind == EQUAL ? 16.0 / 32700 : 1e-4);
    expect(c, wrong == 0, "words of format %d, kind %d, %zu columns, %zu tokens: %zu wrong sums",
           format, kind, p.columns, p.n_tokens, wrong);

    p.x.data[p.columns - 1] = p.n_tokens % 2 ? NAN : INFINITY;
    float *spoilt = multiply(c, format, p), *tokens = p.x.data;
    size_t others = (p.n_tokens - 1) * rows;
    expect(c,
           !isfinite(spoilt[0]) &&
               !memcmp((void *)(spoilt + rows), (void *)(sums + rows), others * sizeof *sums),
           "words of %zu columns hide a NaN, or spread it", p.columns);
    p.x.data += p.columns;
    p.n_tokens = 1;
    float *alone = multiply(c, format, p);
    expect(c, memcmp((void *)alone, (void *)(sums + rows), rows * sizeof *sums) == 0,
           "words of %zu columns: a token has other bits alone", p.columns);
    free(alone);
    free(spoilt);
    free(sums);
    free(tokens);
    free(weights);
    free(panels);
}

void check_words(Check *c)
{
    static const size_t columns[] = {1, 7, 16, 31, 64, 72, 256, 257, 600};
    static const size_t tokens[] = {2, 6, 9, 17, MOST_TASK_TOKENS};
    for (size_t i = 0; c->isa->kernels->multiply_words[PANEL_F16] && i < COUNT_OF(columns); i++) {
        for (Values kind = 0; kind < VALUE_KINDS; kind++) {
            RoundedProduct p = {.n_panels = 1 + i % 2,
                                .columns = columns[i],
                                .n_tokens = tokens[(i + kind) % COUNT_OF(tokens)],
                                .accumulate = (i + kind) / 2 % 2};
            check_product(c, PANEL_F16, kind, p);
            check_product(c, PANEL_BF16, kind, p);
        }
    }
}
