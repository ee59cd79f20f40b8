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
    const Weight *matrix = c->op->weight[0];
    for (size_t i = 0; i < matrix->rows; i++) {
        float y = (float)ref_dot(ref_weight_row(c, matrix, 0, i), c->in[0], matrix->columns);
        if (c->vector[1])
            y += c->vector[1][i];
        y = (float)ref_activate(c->op->activation, y);
        c->out[0][i] = c->in[1] ? y + c->in[1][i] : y;
    }
}

static void norm(const Call *c)
{
    size_t size = c->width / c->op->heads, n_gains = c->op->weight[0]->columns;
    const float *x = c->in[0], *gain = c->vector[0], *bias = c->vector[1];
    for (size_t start = 0; start < c->width; start += size) {
        double mean = 0, variance = 0;
        for (size_t i = start; i < start + size && c->op->kind == OP_LAYER_NORM; i++)
            mean += x[i] / (double)size;
        for (size_t i = start; i < start + size; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)size;
        double scale = sqrt(variance + c->op->scalar);
        for (size_t i = start; i < start + size; i++)
            c->out[0][i] =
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
    float *previous = c->span->slot + c->op->slot;
    for (size_t i = 0; i < MAX_OPERANDS && c->out[i]; i++) {
        if (c->vector[i])
            lerp(c->out[i], c->in[0], previous, c->vector[i], c->width);
        else
            memcpy(c->out[i], previous, c->width * sizeof *previous);
    }
    memcpy(previous, c->in[0], c->width * sizeof *previous);
}

static void tile_heads(const Call *c)
{
    size_t size = c->width / c->op->heads;
    for (size_t i = 0; i < c->width; i++)
        c->out[0][tiled_head(i / size, c->op->heads, c->op->key_heads) * size + i % size] =
            c->in[0][i];
}

static float elementwise(const Call *c, size_t i)
{
    switch (c->op->kind) {
    case OP_BIAS:
        return c->in[0][i] + c->vector[0][i];
    case OP_SCALE:
        return c->in[0][i] * c->vector[0][i];
    case OP_ACTIVATE:
        return (float)ref_activate(c->op->activation, c->in[0][i]);
    case OP_ADD:
        return c->in[0][i] + c->in[1][i];
    case OP_MULTIPLY:
        return c->in[0][i] * c->in[1][i];
    default:
        return c->in[0][i];
    }
}

static Call bind(const RefProgram *program, const Op *op, size_t row)
{
    const Batch *batch = program->base.batch;
    Call c = {program, op, .width = plan_width(program->base.plan, op->out[0])};
    c.span = span_of(&batch->rows[op->rows], row);
    c.position = position_of(&batch->rows[op->rows], row);
    size_t in_row = op->kind == OP_SELECT ? source_of_wanted(batch, row) : row;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        c.in[i] = op->in[i] ? ref_row(program, op->in[i], in_row) : NULL;
        c.out[i] = op->out[i] ? ref_row(program, op->out[i], row) : NULL;
        c.vector[i] = op->weight[i] ? op->weight[i]->data : NULL;
    }
    return c;
}

void ref_compute(const RefProgram *program, const Op *op, size_t row)
{
    Call c = bind(program, op, row);
    switch (op->kind) {
    case OP_EMBED:
        memcpy(c.out[0],
               ref_weight_row(&c, op->weight[0], 0, (size_t)program->base.batch->tokens[row]),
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
        lerp(c.out[0], c.in[0], c.in[1], c.in[2], c.width);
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
        for (size_t head = 0; head < op->heads; head++)
            ref_attend(&c, head);
        break;
    case OP_LATENT_ATTENTION:
        for (size_t head = 0; head < op->heads; head++)
            ref_attend_to_latent(&c, head);
        break;
    case OP_CONVOLVE:
        ref_convolve(&c);
        break;
    case OP_RWKV7_KEYS:
        ref_rwkv7_keys(&c);
        break;
    case OP_WKV_BONUS:
        ref_wkv_bonus(&c);
        break;
    case OP_WKV6:
    case OP_WKV7:
    case OP_DELTA_RULE:
        for (size_t head = 0; head < op->heads; head++)
            ref_recur(&c, head);
        break;
    case OP_ROUTE:
        ref_route(&c);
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
    case OP_SELECT:
        for (size_t i = 0; i < c.width; i++)
            c.out[0][i] = elementwise(&c, i);
        break;
    case OP_TAP:
        break; /* It takes all rows at once. */
    }
}
