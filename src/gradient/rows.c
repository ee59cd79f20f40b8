/* The adjoints of the ops that treat each row by itself. backend/ref defines the ops. */
#include "backend/cpu/route.h"
#include "gradient/backward.h"

#include <math.h>

/* ---- Activations ---- */

/* `s` is the sigmoid of x. */
static float slope_from_sigmoid(Activation activation, float x, float s)
{
    switch (activation) {
    case ACT_SILU:
        return s * (1 + x * (1 - s));
    case ACT_SIGMOID:
        return s * (1 - s);
    case ACT_RWKV7_DECAY:
        return -expf(-0.5f) * s * (1 - s);
    default: /* ACT_SOFTPLUS */
        return s;
    }
}

static double slope(Activation activation, double x)
{
    switch (activation) {
    case ACT_TANH:
        return 1 - pow(tanh(x), 2);
    case ACT_RELU:
        return x > 0;
    case ACT_RELU_SQUARED:
        return x > 0 ? 2 * x : 0;
    case ACT_NEGATIVE_EXP:
        return -exp(x);
    case ACT_GELU: {
        double c = sqrt(2 / M_PI), t = tanh(c * (x + 0.044715 * x * x * x));
        return (1 + t) / 2 + x / 2 * (1 - t * t) * c * (1 + 3 * 0.044715 * x * x);
    }
    case ACT_GELU_ERF:
        return erfc(-x / sqrt(2)) / 2 + x * exp(-x * x / 2) / sqrt(2 * M_PI);
    case ACT_SIGNED_SQRT:
        return fabs(x) > 1e-6 ? 0.5 / sqrt(fabs(x)) : 0;
    default: /* ACT_NONE */
        return 1;
    }
}

void activation_slopes(const Kernels *kernels, float *out, const float *x, Activation activation,
                       size_t n)
{
    if (activation == ACT_SILU || activation == ACT_SIGMOID || activation == ACT_RWKV7_DECAY ||
        activation == ACT_SOFTPLUS) {
        kernels->activate(out, x, ACT_SIGMOID, n);
        for (size_t i = 0; i < n; i++)
            out[i] = slope_from_sigmoid(activation, x[i], out[i]);
        return;
    }
    for (size_t i = 0; i < n; i++)
        out[i] = (float)slope(activation, x[i]);
}

static void activate(const Backward *b, const Op *op, size_t row, float *slopes)
{
    size_t n = width_of(b, op->out[0]);
    Value x = op->activate.x;
    activation_slopes(b->kernels, slopes, forward_row(b, x, row), op->activate.activation, n);
    add_product(gradient_row(b, x, row), gradient_row(b, op->out[0], row), slopes, n);
}

/* ---- Linear ops, whose adjoints need no forward value ---- */

static void add_to(const Backward *b, float *sums, const float *x, size_t n)
{
    b->kernels->add(sums, sums, x, n);
}

static void linear_op(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    const float *dy = gradient_row(b, op->out[0], row);
    float *dx = gradient_row(b, op->inputs[0], row);
    size_t n = width_of(b, op->out[0]), n_in = width_of(b, op->inputs[0]);
    switch (op->kind) {
    case OP_ADD:
        add_to(b, dx, dy, n);
        add_to(b, gradient_row(b, op->binary.b, row), dy, n);
        break;
    case OP_SCALE:
        add_product(dx, dy, vector_floats(op->by_vector.vector), n);
        break;
    case OP_TIMES:
        b->kernels->add_scaled(dx, dy, op->times.factor, n);
        break;
    case OP_SLICE:
        for (size_t at = 0; at < n; at += op->slice.count)
            add_to(b, dx + op->slice.first, dy + at, op->slice.count);
        break;
    case OP_SUM_HEADS:
        for (size_t head = 0, size = n_in / op->sum.count; head < n; head++)
            for (size_t i = 0; i < size; i++)
                dx[head * size + i] += dy[head];
        break;
    case OP_SUM_PARTS:
        for (size_t at = 0; at < n_in; at += n)
            add_to(b, dx + at, dy, n);
        break;
    case OP_TILE_HEADS:
        for (size_t heads = op->tile_heads.heads, size = n / heads, head = 0; head < heads; head++)
            add_to(b, dx + head * size,
                   dy + tiled_head(head, heads, op->tile_heads.key_heads) * size, size);
        break;
    default: /* OP_BIAS */
        add_to(b, dx, dy, n);
    }
}

/* A tap is where the gradient of a hook point is read. The head of a latent query is the heads of
 * the tap's first two values side by side, and any other point is its first value. */
static void pass_tap(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++)
        if (b->gradients[op->out[i]])
            add_to(b, gradient_row(b, op->tap.values[i], row), gradient_row(b, op->out[i], row),
                   width_of(b, op->out[i]));
    const Probe *probe = b->probes[op - b->plan.ops];
    if (!probe)
        return;
    size_t heads = point_heads(&b->plan.points[probe->points[0]]);
    size_t n_parts = probe->kind == PROBE_LATENT_HEADS ? 2 : 1;
    for (size_t head = 0; head < heads; head++) {
        float *cell = inner_cell(b, op, 0, row, head);
        for (size_t i = 0; i < n_parts; i++) {
            size_t size = width_of(b, op->out[i]) / heads;
            memcpy(cell, gradient_row(b, op->out[i], row) + head * size, size * sizeof *cell);
            cell += size;
        }
    }
}

/* ---- Products ---- */

static const float *factor_row(const Backward *b, Value x, size_t row, float *scratch)
{
    const Op *made = b->activations[x];
    if (!made)
        return forward_row(b, x, row);
    b->kernels->activate(scratch, forward_row(b, made->activate.x, row), made->activate.activation,
                         width_of(b, x));
    return scratch;
}

static void multiply(const Backward *b, const Op *op, size_t row, float *scratch)
{
    const float *dy = gradient_row(b, op->out[0], row);
    size_t n = width_of(b, op->out[0]);
    add_product(gradient_row(b, op->binary.a, row), dy, factor_row(b, op->binary.b, row, scratch),
                n);
    add_product(gradient_row(b, op->binary.b, row), dy, factor_row(b, op->binary.a, row, scratch),
                n);
}

/* Each part of the first input is multiplied by its own number in the second. OP_SCALE_HEADS keeps
 * the parts apart, and OP_COMBINE adds them up. */
static void scale_parts(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    Value x = op->inputs[0], factors = op->inputs[1];
    for (size_t part = 0, n_parts = width_of(b, factors); part < n_parts; part++) {
        size_t size = width_of(b, x) / n_parts, at = part * size;
        const float *dy = gradient_row(b, op->out[0], row) + (op->kind == OP_COMBINE ? 0 : at);
        b->kernels->add_scaled(gradient_row(b, x, row) + at, dy, forward_row(b, factors, row)[part],
                               size);
        gradient_row(b, factors, row)[part] += dot(dy, forward_row(b, x, row) + at, size);
    }
}

static void lerp(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    const LerpOp *l = &op->lerp;
    const float *dy = gradient_row(b, op->out[0], row), *from = forward_row(b, l->from, row),
                *to = forward_row(b, l->to, row), *fraction = forward_row(b, l->fraction, row);
    float *d_from = gradient_row(b, l->from, row), *d_to = gradient_row(b, l->to, row),
          *d_fraction = gradient_row(b, l->fraction, row);
    for (size_t i = 0, n = width_of(b, op->out[0]); i < n; i++) {
        d_from[i] += dy[i] * (1 - fraction[i]);
        d_to[i] += dy[i] * fraction[i];
        d_fraction[i] += dy[i] * (to[i] - from[i]);
    }
}

/* The adjoint of a rotation is the rotation back. */
static void rope(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    size_t size = width_of(b, op->out[0]) / op->rope.heads,
           pairs = width_of(b, op->rope.angles) / 2;
    const float *cosine = forward_row(b, op->rope.angles, row), *sine = cosine + pairs;
    for (size_t head = 0; head < op->rope.heads; head++) {
        const float *dy = gradient_row(b, op->out[0], row) + head * size;
        float *dx = gradient_row(b, op->rope.x, row) + head * size;
        for (size_t i = 0; i < pairs; i++) {
            dx[i] += dy[i] * cosine[i] + dy[pairs + i] * sine[i];
            dx[pairs + i] += dy[pairs + i] * cosine[i] - dy[i] * sine[i];
        }
        add_to(b, dx + 2 * pairs, dy + 2 * pairs, size - 2 * pairs);
    }
}

/* ---- Norms ---- */

static void subtract_mean(const Kernels *kernels, float *x, size_t n)
{
    float mean = kernels->sum(x, n) / (float)n;
    for (size_t i = 0; i < n; i++)
        x[i] -= mean;
}

/* With u = x / scale and y = gain u: dx = (du - u mean(du u)) / scale. A layer norm centres x
 * first, and so centres dx last. */
static void norm(const Backward *b, const Op *op, size_t row, float *scratch)
{
    const Kernels *kernels = b->kernels;
    const Weight *gain = op->norm.gain;
    size_t width = width_of(b, op->out[0]), n = width / op->norm.heads;
    float *u = scratch, *du = scratch + n;
    for (size_t at = 0; at < width; at += n) {
        memcpy(u, forward_row(b, op->norm.x, row) + at, n * sizeof *u);
        if (op->kind == OP_LAYER_NORM)
            subtract_mean(kernels, u, n);
        float scale = sqrtf(dot(u, u, n) / (float)n + op->norm.epsilon);
        kernels->scale(u, u, 1 / scale, n);
        memcpy(du, gradient_row(b, op->out[0], row) + at, n * sizeof *du);
        if (gain)
            kernels->product(du, du, vector_floats(gain) + at % gain->columns, n);
        float along = dot(du, u, n), *cell;
        if ((cell = inner_cell(b, op, NORM_NORMALIZED, row, 0)))
            memcpy(cell + at, du, n * sizeof *du);
        if ((cell = inner_cell(b, op, NORM_SCALE, row, 0)))
            *cell = -along / scale;
        kernels->add_scaled(du, u, -along / (float)n, n);
        if (op->kind == OP_LAYER_NORM)
            subtract_mean(kernels, du, n);
        kernels->add_scaled(gradient_row(b, op->norm.x, row) + at, du, 1 / scale, n);
    }
}

/* ---- RWKV ---- */

static void rwkv7_keys(const Backward *b, const Op *op, size_t row, float *erase_key)
{
    const Rwkv7KeysOp *keys = &op->rwkv7_keys;
    const float *k = forward_row(b, keys->k, row), *rate = forward_row(b, keys->rate, row),
                *k_k = vector_floats(keys->k_k), *k_a = vector_floats(keys->k_a),
                *d_write = gradient_row(b, op->out[OUT_WRITE_KEY], row),
                *d_erase = gradient_row(b, op->out[OUT_ERASE_KEY], row);
    float *dk = gradient_row(b, keys->k, row), *d_rate = gradient_row(b, keys->rate, row);
    size_t width = width_of(b, keys->k), n = width / keys->heads;
    for (size_t at = 0; at < width; at += n) {
        b->kernels->product(erase_key, k + at, k_k + at, n);
        float length = fmaxf(sqrtf(dot(erase_key, erase_key, n)), 1e-12f);
        b->kernels->scale(erase_key, erase_key, 1 / length, n);
        float along = dot(d_erase + at, erase_key, n);
        for (size_t i = at; i < at + n; i++) {
            dk[i] += d_write[i] * (1 + (rate[i] - 1) * k_a[i]) +
                     (d_erase[i] - along * erase_key[i - at]) / length * k_k[i];
            d_rate[i] += d_write[i] * k[i] * k_a[i];
        }
    }
}

static void wkv_bonus(const Backward *b, const Op *op, size_t row, float *weighted)
{
    const Kernels *kernels = b->kernels;
    const WkvBonusOp *w = &op->wkv_bonus;
    size_t width = width_of(b, w->r), n = width / w->heads;
    for (size_t at = 0; at < width; at += n) {
        const float *r = forward_row(b, w->r, row) + at, *k = forward_row(b, w->k, row) + at,
                    *bonus = vector_floats(w->bonus) + at,
                    *dy = gradient_row(b, op->out[0], row) + at;
        float d_sum = dot(dy, forward_row(b, w->v, row) + at, n);
        kernels->product(weighted, k, bonus, n);
        kernels->add_scaled(gradient_row(b, w->v, row) + at, dy, dot(r, weighted, n), n);
        kernels->add_scaled(gradient_row(b, w->r, row) + at, weighted, d_sum, n);
        kernels->product(weighted, r, bonus, n);
        kernels->add_scaled(gradient_row(b, w->k, row) + at, weighted, d_sum, n);
    }
}

/* ---- Routers ---- */

/* The choice of experts counts as fixed, so the gradient flows through their shares alone. */
static void route(const Backward *b, const Op *op, size_t row, float *scratch)
{
    const Routing *routing = &op->route.routing;
    size_t n = width_of(b, op->route.logits);
    const float *chosen = forward_row(b, op->out[OUT_CHOSEN], row),
                *d_shares = gradient_row(b, op->out[OUT_SHARES], row);
    float *scores = scratch, *d_scores = scratch + n, total = 1e-20f, mean = 0;
    route_score(b->kernels, &op->route, forward_row(b, op->route.logits, row), n, scores);
    for (size_t i = 0; i < routing->chosen; i++) {
        total += scores[(size_t)chosen[i]];
        mean += d_shares[i] * scores[(size_t)chosen[i]];
    }
    memset(d_scores, 0, n * sizeof *d_scores);
    for (size_t i = 0; i < routing->chosen; i++)
        d_scores[(size_t)chosen[i]] =
            routing->scale *
            (routing->normalize ? (d_shares[i] - mean / total) / total : d_shares[i]);
    float *cell = inner_cell(b, op, ROUTER_SCORES, row, 0);
    if (cell)
        memcpy(cell, d_scores, n * sizeof *cell);
    float *d_logits = gradient_row(b, op->route.logits, row), along = dot(d_scores, scores, n);
    for (size_t i = 0; i < n; i++)
        d_logits[i] +=
            scores[i] * (routing->sigmoid ? d_scores[i] * (1 - scores[i]) : d_scores[i] - along);
}

/* ---- The table ---- */

static Scratch two_rows(const Backward *b, const Op *op)
{
    return (Scratch){.each = 2 * width_of(b, op->inputs[0])};
}

Adjoint row_adjoint(OpKind kind)
{
    switch (kind) {
    case OP_ADD:
    case OP_BIAS:
    case OP_SCALE:
    case OP_TIMES:
    case OP_SLICE:
    case OP_SUM_HEADS:
    case OP_SUM_PARTS:
    case OP_TILE_HEADS:
        return (Adjoint){linear_op};
    case OP_TAP:
        return (Adjoint){pass_tap};
    case OP_ACTIVATE:
        return (Adjoint){activate, .scratch = two_rows, READS_ALL};
    case OP_MULTIPLY:
        return (Adjoint){multiply, .scratch = two_rows, READS_ALL};
    case OP_SCALE_HEADS:
    case OP_COMBINE:
        return (Adjoint){scale_parts, .reads = READS_ALL};
    case OP_LERP:
        return (Adjoint){lerp, .reads = READS_ALL};
    case OP_ROPE:
        return (Adjoint){rope, .reads = READS_SECOND};
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        return (Adjoint){norm, .scratch = two_rows, READS_ALL};
    case OP_RWKV7_KEYS:
        return (Adjoint){rwkv7_keys, .scratch = two_rows, READS_ALL};
    case OP_WKV_BONUS:
        return (Adjoint){wkv_bonus, .scratch = two_rows, READS_ALL};
    case OP_ROUTE:
        return (Adjoint){route, .scratch = two_rows, READS_ALL};

    /* These read only tokens, positions and choices, or make a choice. No gradient passes them. */
    case OP_EMBED:
    case OP_LOOKUP:
    case OP_ANGLES:
    case OP_GATHER:
    case OP_CHOOSE_BLOCKS:
    /* These have files of their own. All are listed so that a new kind of op fails to compile. */
    case OP_MATMUL:
    case OP_EXPERTS:
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
    case OP_CACHE_WRITE:
    case OP_RECURRENCE:
    case OP_CONVOLVE:
    case OP_SHIFT_MIX:
    case OP_SELECT: /* Only an optimised plan has it. */
        break;
    }
    return (Adjoint){0};
}
