/* What a comparison of whole ops cannot show: that kernels stay inside their operands, and how
 * they treat extreme values. */
#include "check.h"

#include "backend/ref/ref.h"
#include "quant/half.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LONGEST = 35, OPERANDS = 6 }; /* Every tail, at up to 16 lanes. */

/* `n` random floats that end where a page that cannot be touched begins. */
static float *before_guard(uint8_t *guard, size_t n, uint64_t *seed)
{
    float *row = (float *)guard - n;
    for (size_t i = 0; i < n; i++)
        row[i] = random_float(seed);
    return row;
}

static void check_tails(Check *c, uint8_t *const guards[OPERANDS], size_t n)
{
    const Kernels *k = c->isa->kernels;
    uint64_t seed = n;
    float *x[OPERANDS], scratch[(2 * SCAN_TOKENS + WIDEST_STRIP + 1) * LONGEST];
    for (size_t i = 0; i < OPERANDS; i++)
        x[i] = before_guard(guards[i], n, &seed);
    k->add(x[0], x[1], x[2], n);
    k->product(x[0], x[0], x[3], n);
    k->scale(x[0], x[0], 3, n);
    for (size_t i = 0; i < n; i++)
        expect(c, x[0][i] == (x[1][i] + x[2][i]) * x[3][i] * 3, "arithmetic at %zu of %zu", i, n);
    /* These pass by not crashing; check_ops.c has their values. */
    k->lerp(x[0], x[1], x[2], x[3], n);
    k->activate(x[0], x[1], ACT_SILU, n);
    k->norm(x[0], x[1], x[2], x[3], true, 1, n);
    k->rope(x[0] + n % 2, x[1] + n % 2, x[2] + n % 2, n / 2);
    k->rwkv7_keys(x[0], x[1], x[2], x[3], x[4], x[5], n);
    k->wkv_bonus(x[0], x[1], x[2], x[3], x[4], n);
    k->to_f16((uint16_t *)guards[0] - n, x[1], n);
    k->add_scaled(x[0], x[1], 2, n);
    k->softmax(x[0], x[1], n);
    expect(c, k->argmax(x[0], n) == k->argmax(x[1], n), "softmax moves the greatest of %zu", n);
    k->convolve(&(Convolution){n, 1, 2, 1, {x[1]}, {x[2]}, {x[3]}, {x[0]}});
    k->sum(x[1], n);
    Scan scan = {before_guard(guards[5], n * n, &seed),
                 n,
                 n,
                 1,
                 {x[1]},
                 {x[2]},
                 {x[3]},
                 {x[4]},
                 {x[1]},
                 {x[2]},
                 {x[0]},
                 scratch};
    k->wkv6(&scan);
    k->wkv7(&scan);
    k->delta_rule(&scan);
    k->kda(&scan);
    k->mamba2(&scan);
}

static bool is_tiny(double error)
{
    return fabs(error) < 1e-5;
}

/* On two rows more than a group of dot products, in a matrix whose last row ends at the guard. */
static void check_plain(Check *c, uint8_t *const guards[OPERANDS], size_t n)
{
    enum { ROWS = 6 };
    const Kernels *k = c->isa->kernels;
    uint64_t seed = n;
    size_t stride = n + 1, size = ROWS * stride - 1;
    Plain a = {before_guard(guards[0], size, &seed), ROWS, n, stride};
    float *b = before_guard(guards[1], size, &seed), *x = before_guard(guards[2], n, &seed),
          *left = before_guard(guards[3], ROWS, &seed), *out = before_guard(guards[4], size, &seed),
          *sums = before_guard(guards[5], n, &seed), dots[2][ROWS];
    size_t wrong = 0;
    memcpy(sums, x, n * sizeof *x);
    k->dot_rows(dots[0], a, x, 0);
    k->dot_rows(dots[1], a, b, stride);
    k->add_rows(sums, a, b, stride);
    k->add_outer(out, a, b, left, x);
    for (size_t row = 0; row < ROWS; row++) {
        const float *own = a.data + row * stride;
        wrong += !is_tiny(dots[0][row] - ref_dot(own, x, n));
        wrong += !is_tiny(dots[1][row] - ref_dot(own, b + row * stride, n));
        for (size_t i = 0; i < n; i++)
            wrong += !is_tiny(out[row * stride + i] - b[row] * own[i] - left[row] * x[i]);
    }
    for (size_t i = 0; i < n; i++) {
        double sum = x[i];
        for (size_t row = 0; row < ROWS; row++)
            sum += (double)a.data[row * stride + i] * b[row * stride];
        wrong += !is_tiny(sums[i] - sum);
    }
    expect(c, wrong == 0, "%zu plain products of %zu columns are wrong", wrong, n);
}

static void check_bounds(Check *c)
{
    size_t span = round_up(sizeof(float) * LONGEST * LONGEST, (size_t)sysconf(_SC_PAGESIZE));
    uint8_t *memory = must_have(pages_alloc(span * 2 * OPERANDS)), *guards[OPERANDS];
    for (size_t i = 0; i < OPERANDS; i++) {
        guards[i] = memory + (2 * i + 1) * span;
        expect(c, mprotect(guards[i], span, PROT_NONE) == 0, "no guard page");
    }
    for (size_t n = 1; n <= LONGEST; n++)
        check_tails(c, guards, n);
    for (size_t n = 1; n < LONGEST * LONGEST / 8; n++) /* Beyond a strip of the widest vectors. */
        check_plain(c, guards, n);
    pages_free(memory, span * 2 * OPERANDS);
}

static void check_activations(Check *c)
{
    static const float inputs[] = {0, 1e-8f, -1e-3f, 20, -20, 87, -87, 89, -89, 1e10f, -1e10f, NAN};
    float got[COUNT_OF(inputs)];
    for (int kind = ACT_NONE + 1; kind < ACT_COUNT; kind++) {
        c->isa->kernels->activate(got, inputs, kind, COUNT_OF(inputs));
        for (size_t i = 0; i < COUNT_OF(inputs); i++) {
            double want = ref_activate(kind, inputs[i]);
            if (want < -1e38) /* Beyond where exponential() saturates, a decay is as complete. */
                want = ref_activate(kind, 88);
            expect(c,
                   isnan(want) ? isnan(got[i]) : fabs(got[i] - want) <= 2e-7 * fmax(1, fabs(want)),
                   "activation %d of %g is %g, not %g", kind, inputs[i], got[i], want);
        }
    }
}

/* Every finite half, and the floats on and beside each rounding boundary. */
static void check_halves(Check *c)
{
    size_t wrong = 0;
    for (uint16_t half = 0; half < 0x7bff; half++) {
        float low = f16_to_float(half), middle = (low + f16_to_float(half + 1)) / 2;
        float x[] = {low, -low, nextafterf(middle, 0), middle, nextafterf(middle, INFINITY)};
        uint16_t want[] = {half, half | 0x8000, half, half + (half & 1), half + 1},
                 got[COUNT_OF(x)];
        c->isa->kernels->to_f16(got, x, COUNT_OF(x));
        for (size_t i = 0; i < COUNT_OF(x); i++)
            wrong += got[i] != want[i] || f16_from_float(x[i]) != want[i];
    }
    uint16_t largest[2];
    c->isa->kernels->to_f16(largest, (float[]){1e9f, -INFINITY}, 2);
    expect(c, wrong == 0, "%zu floats round to the wrong F16", wrong);
    expect(c, largest[0] == 0x7bff && largest[1] == 0xfbff, "F16 does not saturate");
}

static void check_quantize(Check *c)
{
    float x[3][QUANT_BLOCK] = {{0}};
    uint64_t seed = 1;
    for (size_t i = 0; i < QUANT_BLOCK; i++)
        x[1][i] = x[2][i] = 5 * random_float(&seed);
    x[2][9] = NAN;
    ActivationBlock got[3];
    c->isa->kernels->quantize(got, (const float *)x, sizeof x / sizeof(float));
    expect(c, got[0].scale == 0 && got[0].offset == 0, "zeros do not quantise to zero");
    expect(c, isnan(got[2].scale), "quantising hides a NaN");
    int sum = 0;
    for (size_t i = 0; i < QUANT_BLOCK; i++) {
        sum += got[1].codes[i];
        expect(c, fabsf(x[1][i] / got[1].scale - (float)got[1].codes[i]) <= 0.5001f,
               "code %zu is not the nearest", i);
    }
    expect(c, got[1].offset == -8 * (float)sum * got[1].scale,
           "the offset is not -8 times the sum");
}

void check_rows(Check *c)
{
    check_bounds(c);
    check_activations(c);
    check_halves(c);
    check_quantize(c);
}
