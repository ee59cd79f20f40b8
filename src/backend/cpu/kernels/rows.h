/* Kernels over one row, or one head of it. */
#include "backend/cpu/kernels/quantize.h"
#include "quant/half.h"

/* e^x = 2^n e^r, with |r| <= ln(2) / 2 and a Taylor series: good to one or two units in the last
 * place. Exactly 1 at 0, and exactly 0 below -87.7. Above 88 it would overflow. */
INLINE Floats exponential_to_88(Floats x)
{
    x = at_least(x, splat(-88.0f));
    Floats rounded = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    Floats r = multiply_add(n, splat(-0x1.62e4p-1f), x); /* ln 2, in two parts. */
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats series = splat(1.0f / 5040);
    UNROLL
    for (size_t i = 0; i < COUNT_OF(terms); i++)
        series = multiply_add(series, r, splat(terms[i]));
    return series * (Floats)(((Bits)rounded + 127) << 23);
}

INLINE Floats exponential(Floats x)
{
    return exponential_to_88(at_most(x, splat(88.0f)));
}

/* ln(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)). */
INLINE Floats log_one_plus(Floats x)
{
    Floats z = x / (2.0f + x), series = splat(2.0f / 15);
    UNROLL
    for (int power = 13; power > 0; power -= 2)
        series = multiply_add(series, z * z, splat(2.0f / (float)power));
    return series * z;
}

/* Only one narrow gate of one family takes it, so it goes lane by lane. */
static __attribute__((noinline)) Floats signed_root(Floats x)
{
    for (int lane = 0; lane < LANES; lane++) {
        float size = fabsf(x[lane]);
        if (size > 0)
            x[lane] = copysignf(sqrtf(size < 1e-6f ? 1e-6f : size), x[lane]);
    }
    return x;
}

/* So does this, which a vision tower takes once for each token. */
static __attribute__((noinline)) Floats gelu_by_erf(Floats x)
{
    for (int lane = 0; lane < LANES; lane++)
        x[lane] *= 0.5f * erfcf(x[lane] * -0.70710678f);
    return x;
}

INLINE Floats activated(Floats x, Activation activation)
{
    switch (activation) {
    case ACT_SIGMOID:
        return 1.0f / (1.0f + exponential(-x));
    case ACT_TANH:
        return 1.0f - 2.0f / (1.0f + exponential(x + x));
    case ACT_SILU:
        return x / (1.0f + exponential(-x));
    case ACT_RELU_SQUARED:
        x = at_least(x, splat(0));
        return x * x;
    case ACT_RWKV7_DECAY:
        return -0.60653066f / (1.0f + exponential(-x));
    case ACT_NEGATIVE_EXP:
        return -exponential(x);
    case ACT_SOFTPLUS:
        return at_least(x, splat(0)) + log_one_plus(exponential(at_most(x, -x)));
    case ACT_RELU:
        return at_least(x, splat(0));
    case ACT_GELU: /* (1 + tanh y) / 2 is sigmoid(2 y). */
        return x / (1.0f + exponential(x * multiply_add(x * x, splat(-0.07135481627f),
                                                        splat(-1.5957691216f))));
    case ACT_GELU_ERF:
        return gelu_by_erf(x);
    case ACT_SIGNED_SQRT:
        return signed_root(x);
    default:
        return x;
    }
}

static void activate(float *out, const float *x, Activation activation, size_t n)
{
    for (size_t i = 0; i < n; i += LANES)
        store_at(out, i, n, activated(load_at(x, i, n), activation));
}

static void add(float *out, const float *a, const float *b, size_t n)
{
    for (size_t i = 0; i < n; i += LANES)
        store_at(out, i, n, load_at(a, i, n) + load_at(b, i, n));
}

static void product(float *out, const float *a, const float *b, size_t n)
{
    for (size_t i = 0; i < n; i += LANES)
        store_at(out, i, n, load_at(a, i, n) * load_at(b, i, n));
}

static void scale(float *out, const float *x, float factor, size_t n)
{
    for (size_t i = 0; i < n; i += LANES)
        store_at(out, i, n, load_at(x, i, n) * factor);
}

static void scale_panel(float *panel, const float *scales, size_t columns)
{
    for (float *end = panel + columns * PANEL_ROWS; panel < end; panel += PANEL_ROWS) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            store(panel + v * LANES, load(panel + v * LANES) * load(scales + v * LANES));
    }
}

static void add_scaled(float *sums, const float *x, float factor, size_t n)
{
    for (size_t i = 0; i < n; i += LANES)
        store_at(sums, i, n, multiply_add(load_at(x, i, n), splat(factor), load_at(sums, i, n)));
}

static float sum_row(const float *x, size_t n)
{
    Floats sums = {0};
    for (size_t i = 0; i < n; i += LANES)
        sums += load_at(x, i, n);
    return sum_lanes(sums);
}

static void lerp(float *out, const float *from, const float *to, const float *fraction, size_t n)
{
    for (size_t i = 0; i < n; i += LANES) {
        Floats start = load_at(from, i, n);
        store_at(out, i, n,
                 multiply_add(load_at(fraction, i, n), load_at(to, i, n) - start, start));
    }
}

static void to_f16(uint16_t *out, const float *x, size_t n)
{
    for (size_t i = 0; i < n; i += LANES) {
        Floats finite = at_most(at_least(load_at(x, i, n), splat(-F16_MAX)), splat(F16_MAX));
        uint16_t tail[LANES];
        store_f16(i + LANES <= n ? out + i : tail, finite);
        if (i + LANES > n)
            memcpy(out + i, tail, (n - i) * sizeof *out);
    }
}

static void quantize(ActivationBlock *out, const float *x, size_t n)
{
    quantize_blocks(out, x, n, false);
}

static void norm(float *out, const float *x, const float *gain, const float *bias, bool center,
                 float epsilon, size_t n)
{
    Floats sums = {0}, squares = {0};
    for (size_t i = 0; center && i < n; i += LANES)
        sums += load_at(x, i, n);
    float mean = sum_lanes(sums) / (float)n;
    for (size_t i = 0; i < n; i += LANES) {
        Floats deviation = load_at(x, i, n) - mean;
        if (i + LANES > n)
            deviation = choose(inside(i, n), deviation, splat(0));
        squares = multiply_add(deviation, deviation, squares);
    }
    float inverse = 1 / sqrtf(sum_lanes(squares) / (float)n + epsilon);
    for (size_t i = 0; i < n; i += LANES) {
        Floats y = (load_at(x, i, n) - mean) * inverse;
        y = gain ? y * load_at(gain, i, n) : y;
        store_at(out, i, n, bias ? y + load_at(bias, i, n) : y);
    }
}

static void rope(float *out, const float *x, const float *angles, size_t pairs)
{
    for (size_t i = 0; i < pairs; i += LANES) {
        Floats a = load_at(x, i, pairs), b = load_at(x + pairs, i, pairs);
        Floats cosine = load_at(angles, i, pairs), sine = load_at(angles + pairs, i, pairs);
        store_at(out, i, pairs, multiply_add(a, cosine, -(b * sine)));
        store_at(out + pairs, i, pairs, multiply_add(b, cosine, a * sine));
    }
}

static float greatest(const float *x, size_t n)
{
    Floats highest = splat(-INFINITY);
    for (size_t i = 0; i < n; i += LANES)
        highest = at_least(choose(inside(i, n), load_at(x, i, n), highest), highest);
    return max_lanes(highest);
}

static size_t argmax(const float *x, size_t n)
{
    float highest = greatest(x, n);
    for (size_t i = 0; i < n; i += LANES)
        if (sum_lanes(to_floats((load_at(x, i, n) == highest) & inside(i, n))) != 0)
            for (size_t lane = i;; lane++)
                if (x[lane] == highest)
                    return lane;
    return 0;
}

static void softmax(float *out, const float *x, size_t n)
{
    float highest = greatest(x, n);
    Floats total = {0};
    for (size_t i = 0; i < n; i += LANES) {
        Floats shares = choose(inside(i, n), exponential(load_at(x, i, n) - highest), splat(0));
        store_at(out, i, n, shares);
        total += shares;
    }
    scale(out, out, 1 / sum_lanes(total), n);
}

/* A query's maximum, exponentials and total each wait for the one before. So each is a pass over
 * several queries, whose work can overlap. */
static void softmax_page(Softmax *running, float *scores, float *shrinks, size_t count)
{
    for (size_t first = 0; first < count;
         first += LANES, running += LANES, scores += LANES * PAGE_TOKENS) {
        size_t n = min_size(LANES, count - first);
        float peaks[LANES], falls[LANES] = {0};
        Floats totals[LANES];
        for (size_t query = 0; query < n; query++) {
            Floats highest = splat(running[query].highest);
            UNROLL
            for (size_t i = 0; i < PAGE_TOKENS; i += LANES)
                highest = at_least(load(scores + query * PAGE_TOKENS + i), highest);
            peaks[query] = max_lanes(highest);
            falls[query] = running[query].highest - peaks[query];
        }
        for (size_t query = 0; query < n; query++) {
            Floats total = {0};
            UNROLL
            for (size_t i = 0; i < PAGE_TOKENS; i += LANES) {
                float *at = scores + query * PAGE_TOKENS + i;
                Floats shares = exponential_to_88(load(at) - peaks[query]);
                store(at, shares);
                total += shares;
            }
            totals[query] = total;
        }
        store(falls, exponential(load(falls)));
        for (size_t query = 0; query < n; query++) {
            shrinks[first + query] = falls[query];
            running[query] = (Softmax){peaks[query], running[query].total * falls[query] +
                                                         sum_lanes(totals[query])};
        }
    }
}
