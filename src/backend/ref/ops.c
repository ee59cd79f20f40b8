/* The definition of every op. Attention, recurrences and experts have files of their own. */
#include "backend/ref/ref.h"

#include <math.h>
#include <string.h>

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

double ref_activate(Activation activation, double x)
{
    switch (activation) {
    case ACT_SIGMOID:
        return sigmoid(x);
    case ACT_TANH:
        return tanh(x);
    case ACT_SILU:
        return x * sigmoid(x);
    case ACT_RELU_SQUARED:
        return x < 0 ? 0 : x * x;
    case ACT_RWKV7_DECAY:
        return -exp(-0.5) * sigmoid(x);
    case ACT_NEGATIVE_EXP:
        return -exp(x);
    case ACT_SOFTPLUS:
        return x > 40 ? x : log1p(exp(x));
    default:
        return x;
    }
}

double ref_dot(const float *a, const float *b, size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

const float *ref_weight_row(const Call *c, const Weight *stack, size_t entry, size_t row)
{
    size_t row_bytes = type_bytes(stack->type, stack->columns);
    Weight matrix = weight_entry(stack, entry);
    const uint8_t *stored = (uint8_t *)matrix.data + row * row_bytes;
    type_info(stack->type)->decode(c->program->weight_row, stored, stack->columns);
    apply_row_scales(&matrix, row, c->program->weight_row);
    return c->program->weight_row;
}

/* Rounds to F32 wherever the separate ops would, so that folding them in changes nothing. */
static void matmul(const Call *c)
{
    const MatmulOp *op = &c->op->matmul;
    const float *x = ref_value(c, op->x), *residual = ref_value(c, op->residual);
    for (size_t i = 0; i < op->matrix->rows; i++) {
        float y = (float)ref_dot(ref_weight_row(c, op->matrix, 0, i), x, op->matrix->columns);
        if (op->bias)
            y += vector_floats(op->bias)[i];
        y = (float)ref_activate(op->activation, y);
        c->out[i] = residual ? y + residual[i] : y;
    }
}

static void norm(const Call *c)
{
    const NormOp *op = &c->op->norm;
    size_t size = c->width / op->heads, n_gains = op->gain->columns;
    const float *x = ref_value(c, op->x), *gain = op->gain->data, *bias = vector_floats(op->bias);
    for (size_t start = 0; start < c->width; start += size) {
        double mean = 0, variance = 0;
        for (size_t i = start; i < start + size && c->op->kind == OP_LAYER_NORM; i++)
            mean += x[i] / (double)size;
        for (size_t i = start; i < start + size; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)size;
        double scale = sqrt(variance + op->epsilon);
        for (size_t i = start; i < start + size; i++)
            c->out[i] =
                (float)((x[i] - mean) / scale * gain[i % n_gains] + (bias ? bias[i % n_gains] : 0));
    }
}

static void lerp(float *out, const float *from, const float *to, const float *fraction, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (float)(from[i] + fraction[i] * ((double)to[i] - from[i]));
}

static void shift_mix(const Call *c)
{
    const ShiftMixOp *op = &c->op->shift_mix;
    float *x = ref_value(c, op->x), *previous = c->span->slot + c->op->slot.first;
    for (size_t i = 0; i < MAX_OPERANDS && c->op->out[i]; i++) {
        float *out = ref_value(c, c->op->out[i]);
        if (op->mixes[i])
            lerp(out, x, previous, op->mixes[i]->data, c->width);
        else
            memcpy(out, previous, c->width * sizeof *previous);
    }
    memcpy(previous, x, c->width * sizeof *previous);
}

static void tile_heads(const Call *c)
{
    const TileHeadsOp *op = &c->op->tile_heads;
    size_t size = c->width / op->heads;
    for (size_t i = 0; i < c->width; i++)
        c->out[tiled_head(i / size, op->heads, op->key_heads) * size + i % size] =
            ref_value(c, op->x)[i];
}

static void rwkv7_keys(const Call *c)
{
    const Rwkv7KeysOp *op = &c->op->rwkv7_keys;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        ref_rwkv7_keys(c->out + at, ref_value(c, c->op->out[OUT_ERASE_KEY]) + at,
                       ref_value(c, op->k) + at, ref_value(c, op->rate) + at,
                       vector_floats(op->k_k) + at, vector_floats(op->k_a) + at, size);
}

static void wkv_bonus(const Call *c)
{
    const WkvBonusOp *op = &c->op->wkv_bonus;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        ref_wkv_bonus(c->out + at, ref_value(c, op->r) + at, ref_value(c, op->k) + at,
                      ref_value(c, op->v) + at, vector_floats(op->bonus) + at, size);
}

static void recur(const Call *c)
{
    const RecurrenceOp *op = &c->op->recurrence;
    RecurrenceRow x = {ref_value(c, op->r),
                       ref_value(c, op->log_decay),
                       ref_value(c, op->k),
                       ref_value(c, op->v),
                       ref_value(c, op->rate),
                       ref_value(c, op->erase_key),
                       c->out};
    for (size_t head = 0; head < op->heads; head++)
        ref_recur(op, &x, c->span->slot + c->op->slot.first, head, c->program->sums);
}

static float elementwise(const Call *c, size_t i)
{
    const Op *op = c->op;
    switch (op->kind) {
    case OP_BIAS:
        return ref_value(c, op->by_vector.x)[i] + vector_floats(op->by_vector.vector)[i];
    case OP_SCALE:
        return ref_value(c, op->by_vector.x)[i] * vector_floats(op->by_vector.vector)[i];
    case OP_ACTIVATE:
        return (float)ref_activate(op->activate.activation, ref_value(c, op->activate.x)[i]);
    case OP_ADD:
        return ref_value(c, op->binary.a)[i] + ref_value(c, op->binary.b)[i];
    default:
        return ref_value(c, op->binary.a)[i] * ref_value(c, op->binary.b)[i];
    }
}

void ref_compute(const RefProgram *program, const Op *op, size_t row)
{
    const Batch *batch = program->base.batch;
    const Rows *rows = &batch->rows[op->rows];
    Call c = {program, op, row, position_of(rows, row), span_of(rows, row)};
    c.out = ref_row(program, op->out[0], row);
    c.width = plan_width(program->base.plan, op->out[0]);
    switch (op->kind) {
    case OP_EMBED:
        memcpy(c.out, ref_weight_row(&c, op->embed.table, 0, (size_t)batch->tokens[row]),
               c.width * sizeof(float));
        break;
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        norm(&c);
        break;
    case OP_SHIFT_MIX:
        shift_mix(&c);
        break;
    case OP_MATMUL:
        matmul(&c);
        break;
    case OP_LERP:
        lerp(c.out, ref_value(&c, op->lerp.from), ref_value(&c, op->lerp.to),
             ref_value(&c, op->lerp.fraction), c.width);
        break;
    case OP_TILE_HEADS:
        tile_heads(&c);
        break;
    case OP_ANGLES:
        ref_angles(&c);
        break;
    case OP_ROPE:
        ref_rope(&c);
        break;
    case OP_CACHE_WRITE:
        ref_cache_write(&c);
        break;
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
        for (size_t head = 0; head < op->attention.heads; head++)
            (op->kind == OP_ATTENTION ? ref_attend : ref_attend_to_latent)(&c, head);
        break;
    case OP_CONVOLVE:
        ref_convolve(&c);
        break;
    case OP_RWKV7_KEYS:
        rwkv7_keys(&c);
        break;
    case OP_WKV_BONUS:
        wkv_bonus(&c);
        break;
    case OP_RECURRENCE:
        recur(&c);
        break;
    case OP_ROUTE:
        ref_route(&op->route.routing, ref_value(&c, op->route.logits),
                  vector_floats(op->route.bias), plan_width(program->base.plan, op->route.logits),
                  c.out, ref_value(&c, op->out[OUT_SHARES]), program->sums);
        break;
    case OP_EXPERTS:
        ref_experts(&c);
        break;
    case OP_COMBINE:
        ref_combine(&c);
        break;
    case OP_SCALE:
    case OP_BIAS:
    case OP_ACTIVATE:
    case OP_ADD:
    case OP_MULTIPLY:
        for (size_t i = 0; i < c.width; i++)
            c.out[i] = elementwise(&c, i);
        break;
    case OP_SELECT:
        memcpy(c.out, ref_row(program, op->select.x, source_of_wanted(batch, row)),
               c.width * sizeof(float));
        break;
    case OP_TAP:
        break; /* It takes all rows at once. */
    }
}
