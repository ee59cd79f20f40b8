/* The definition of every op. */
#include "backend/ref/ref.h"

#include <math.h>
#include <string.h>

/* One row of one op. */
typedef struct Call {
    const RefProgram *program;
    const Op *op;
    const float *in[MAX_OPERANDS];
    const float *vector[MAX_OPERANDS]; /* The weights that are vectors. */
    float *out[MAX_OPERANDS];
    size_t width; /* Of out[0]. */
    const Span *span;
    size_t position;
} Call;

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
    default:
        return x;
    }
}

static double dot(const float *a, const float *b, size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void decode_row(float *out, const Weight *matrix, size_t row)
{
    size_t row_bytes = type_bytes(matrix->type, matrix->columns);
    type_info(matrix->type)
        ->decode(out, (uint8_t *)matrix->data + row * row_bytes, matrix->columns);
}

/* Rounds to F32 wherever the separate ops would, so that folding them in changes nothing. */
static void matmul(const Call *c)
{
    const Weight *matrix = c->op->weight[0];
    for (size_t i = 0; i < matrix->rows; i++) {
        decode_row(c->program->weight_row, matrix, i);
        float y = (float)dot(c->program->weight_row, c->in[0], matrix->columns);
        if (c->vector[1])
            y += c->vector[1][i];
        y = (float)ref_activate(c->op->activation, y);
        c->out[0][i] = c->in[1] ? y + c->in[1][i] : y;
    }
}

static void norm(const Call *c)
{
    size_t size = c->width / c->op->heads;
    const float *x = c->in[0], *gain = c->vector[0], *bias = c->vector[1];
    for (size_t start = 0; start < c->width; start += size) {
        double mean = 0, variance = 0;
        for (size_t i = start; i < start + size && c->op->kind == OP_LAYER_NORM; i++)
            mean += x[i] / (double)size;
        for (size_t i = start; i < start + size; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)size;
        double scale = sqrt(variance + c->op->scalar);
        for (size_t i = start; i < start + size; i++)
            c->out[0][i] = (float)((x[i] - mean) / scale * gain[i] + (bias ? bias[i] : 0));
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
    for (size_t i = 0; i < MAX_OPERANDS && c->out[i]; i++)
        lerp(c->out[i], c->in[0], previous, c->vector[i], c->width);
    memcpy(previous, c->in[0], c->width * sizeof *previous);
}

static void angles(const Call *c)
{
    size_t pairs = c->width / 2;
    for (size_t i = 0; i < pairs; i++) {
        double angle = (double)c->position * c->vector[0][i];
        c->out[0][i] = (float)(c->op->scalar * cos(angle));
        c->out[0][pairs + i] = (float)(c->op->scalar * sin(angle));
    }
}

/* Dimensions beyond those that the angles cover pass unchanged. */
static void rope(const Call *c)
{
    size_t size = c->width / c->op->heads;
    size_t pairs = plan_width(c->program->base.plan, c->op->in[1]) / 2;
    const float *cosine = c->in[1], *sine = c->in[1] + pairs;
    memcpy(c->out[0], c->in[0], c->width * sizeof(float));
    for (size_t start = 0; start < c->width; start += size) {
        for (size_t i = 0; i < pairs; i++) {
            double a = c->in[0][start + i], b = c->in[0][start + pairs + i];
            c->out[0][start + i] = (float)(a * cosine[i] - b * sine[i]);
            c->out[0][start + pairs + i] = (float)(b * cosine[i] + a * sine[i]);
        }
    }
}

/* A position's entry is its keys, then its values. */
static float *cache_entry(const Call *c, const Cache *cache, size_t position)
{
    float *page = (float *)(c->span->pages[position / PAGE_TOKENS] + cache->offset);
    return page + position % PAGE_TOKENS * cache->heads * (cache->key_size + cache->value_size);
}

static void cache_write(const Call *c)
{
    const Cache *cache = &c->program->base.plan->caches[c->op->slot];
    float *entry = cache_entry(c, cache, c->position);
    size_t keys = cache->heads * cache->key_size;
    memcpy(entry, c->in[0], keys * sizeof *entry);
    memcpy(entry + keys, c->in[1], cache->heads * cache->value_size * sizeof *entry);
}

static void attend(const Call *c, const Cache *cache, size_t head)
{
    size_t kv_head = head * cache->heads / c->op->heads, key_at = kv_head * cache->key_size;
    size_t value_at = cache->heads * cache->key_size + kv_head * cache->value_size;
    const float *query = c->in[0] + head * cache->key_size;
    double highest = -INFINITY, total = 0, *sums = c->program->sums;
    for (size_t t = 0; t <= c->position; t++)
        highest = fmax(highest, dot(query, cache_entry(c, cache, t) + key_at, cache->key_size));
    memset(sums, 0, cache->value_size * sizeof *sums);
    for (size_t t = 0; t <= c->position; t++) {
        const float *entry = cache_entry(c, cache, t);
        double share = exp(c->op->scalar * (dot(query, entry + key_at, cache->key_size) - highest));
        total += share;
        for (size_t i = 0; i < cache->value_size; i++)
            sums[i] += share * entry[value_at + i];
    }
    for (size_t i = 0; i < cache->value_size; i++)
        c->out[0][head * cache->value_size + i] = (float)(sums[i] / total);
}

static void rwkv7_keys(const Call *c)
{
    size_t size = c->width / c->op->heads;
    const float *k = c->in[0], *a = c->in[1], *k_k = c->vector[0], *k_a = c->vector[1];
    for (size_t start = 0; start < c->width; start += size) {
        double squares = 0;
        for (size_t i = start; i < start + size; i++)
            squares += pow((double)k[i] * k_k[i], 2);
        for (size_t i = start; i < start + size; i++) {
            c->out[0][i] = (float)(k[i] * (1 + (a[i] - 1.0) * k_a[i]));
            c->out[1][i] = (float)((double)k[i] * k_k[i] / fmax(sqrt(squares), 1e-12));
        }
    }
}

/* S <- diag(decay) S - (erase a) erase^T S + k v^T, then y = S^T r, with S as [key, value]. */
static void wkv7(const Call *c, size_t head)
{
    size_t size = c->width / c->op->heads, at = head * size;
    const float *r = c->in[0] + at, *log_decay = c->in[1] + at, *k = c->in[2] + at;
    const float *v = c->in[3] + at, *erase = c->in[4] + at, *a = c->in[5] + at;
    float *state = c->span->slot + c->op->slot + at * size;
    double *decay = c->program->sums;
    for (size_t j = 0; j < size; j++)
        decay[j] = exp((double)log_decay[j]);
    for (size_t i = 0; i < size; i++) {
        double recalled = 0, y = 0;
        for (size_t j = 0; j < size; j++)
            recalled += (double)state[j * size + i] * erase[j];
        for (size_t j = 0; j < size; j++) {
            float *s = &state[j * size + i];
            *s = (float)(*s * decay[j] - recalled * erase[j] * a[j] + (double)k[j] * v[i]);
            y += (double)*s * r[j];
        }
        c->out[0][at + i] = (float)y;
    }
}

static void wkv_bonus(const Call *c)
{
    size_t size = c->width / c->op->heads;
    for (size_t start = 0; start < c->width; start += size) {
        double sum = 0;
        for (size_t i = start; i < start + size; i++)
            sum += (double)c->in[0][i] * c->in[1][i] * c->vector[0][i];
        for (size_t i = start; i < start + size; i++)
            c->out[0][i] = (float)(sum * c->in[2][i]);
    }
}

static float elementwise(const Call *c, size_t i)
{
    switch (c->op->kind) {
    case OP_BIAS:
        return c->in[0][i] + c->vector[0][i];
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
        decode_row(c.out[0], op->weight[0], (size_t)program->base.batch->tokens[row]);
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
    case OP_ANGLES:
        angles(&c);
        break;
    case OP_ROPE:
        rope(&c);
        break;
    case OP_CACHE_WRITE:
        cache_write(&c);
        break;
    case OP_ATTENTION:
        for (size_t head = 0; head < op->heads; head++)
            attend(&c, &program->base.plan->caches[op->slot], head);
        break;
    case OP_RWKV7_KEYS:
        rwkv7_keys(&c);
        break;
    case OP_WKV7:
        for (size_t head = 0; head < op->heads; head++)
            wkv7(&c, head);
        break;
    case OP_WKV_BONUS:
        wkv_bonus(&c);
        break;
    case OP_BIAS:
    case OP_ACTIVATE:
    case OP_ADD:
    case OP_MULTIPLY:
    case OP_SELECT:
    case OP_TAP:
        for (size_t i = 0; i < c.width; i++)
            c.out[0][i] = elementwise(&c, i);
        break;
    }
}
