/* GPU_CHAIN, one workgroup at a time. */
#include "mock.h"

#include "quant/half.h"

#include <math.h>

/* One op, in one workgroup. */
typedef struct Work {
    const GpuChain *chain;
    const GpuOp *op;
    const GpuRow *info;
    const GpuSpan *span;
    size_t row, first, end; /* The numbers of its slice. */
} Work;

static float *row_of(const Work *w, GpuAddress value, size_t width)
{
    return floats_at(value, w->row * width, width);
}

static float *window_of(const Work *w)
{
    return floats_at(w->span->slot, w->op->slot, (size_t)w->op->count * w->op->width);
}

/* The input so many rows before this one. */
static float earlier(const Work *w, size_t back, size_t i)
{
    size_t width = w->op->width, t = w->row - w->span->first_row;
    return back <= t ? *floats_at(w->op->in[0], (w->row - back) * width + i, 1)
                     : window_of(w)[(w->op->count + t - back) * width + i];
}

static double merge(const Work *w, size_t i)
{
    const GpuOp *s = w->op;
    size_t size = s->width / s->heads, at = (w->row * s->heads + i / size) * s->count;
    const float *weights = floats_at(s->in[1], 2 * at, 2 * (size_t)s->count);
    double highest = -INFINITY, sum = 0, total = 0;
    for (size_t j = 0; j < s->count; j++)
        highest = weights[2 * j + 1] != 0 ? fmax(highest, weights[2 * j]) : highest;
    for (size_t j = 0; j < s->count; j++) {
        double share = weights[2 * j + 1] != 0 ? exp(weights[2 * j] - highest) : 0;
        sum += share * *floats_at(s->in[0], (at + j) * size + i % size, 1);
        total += share * weights[2 * j + 1];
    }
    return total == 0 ? 0 : sum / total;
}

static double angle(const Work *w, size_t i)
{
    size_t pairs = w->op->width / 2;
    uint64_t turns =
        *ITEM(uint64_t, w->op->vector[0], i % pairs) * ((uint64_t)w->info->position - w->op->first);
    return w->op->scalar * (i < pairs ? cos : sin)((int32_t)(turns >> 32) * M_PI / 0x1p31);
}

static double rotate(const Work *w, size_t i)
{
    const GpuOp *s = w->op;
    size_t pairs = s->count, j = i % (s->width / s->heads);
    const float *x = row_of(w, s->in[0], s->width), *y = row_of(w, s->in[1], 2 * pairs);
    return j < pairs       ? (double)x[i] * y[j] - (double)x[i + pairs] * y[pairs + j]
           : j < 2 * pairs ? (double)x[i] * y[j - pairs] + (double)x[i - pairs] * y[j]
                           : x[i];
}

static double operand(const Work *w, size_t index, size_t i)
{
    const GpuOp *s = w->op;
    return s->in[index] ? row_of(w, s->in[index], s->width)[i] : *floats_at(s->vector[0], i, 1);
}

static double number(const Work *w, size_t i)
{
    const GpuOp *s = w->op;
    double sum = 0;
    switch (s->kind) {
    case GPU_OP_SELECT:
        return *floats_at(s->in[0], (size_t)w->info->source * s->width + i, 1);
    case GPU_OP_ACTIVATE:
        return ref_activate(s->activation, operand(w, 0, i));
    case GPU_OP_ADD:
        return operand(w, 0, i) + operand(w, 1, i);
    case GPU_OP_MULTIPLY:
        return operand(w, 0, i) * operand(w, 1, i);
    case GPU_OP_LERP:
        return operand(w, 0, i) + operand(w, 2, i) * (operand(w, 1, i) - operand(w, 0, i));
    case GPU_OP_GATHER:
        return *floats_at(s->vector[0], (size_t)operand(w, 0, i), 1);
    case GPU_OP_TIMES:
        return operand(w, 0, i) * s->scalar;
    case GPU_OP_SCALE_HEADS:
        return operand(w, 0, i) * row_of(w, s->in[1], s->heads)[i / (s->width / s->heads)];
    case GPU_OP_SLICE:
        return row_of(w, s->in[0], s->slot)[s->first + i % s->count];
    case GPU_OP_SUM_PARTS:
        for (size_t p = 0; p < s->count; p++)
            sum += row_of(w, s->in[0], (size_t)s->count * s->width)[p * s->width + i];
        return sum;
    case GPU_OP_COMBINE:
        for (size_t p = 0; p < s->count; p++)
            sum += (double)row_of(w, s->in[1], s->count)[p] *
                   row_of(w, s->in[0], (size_t)s->count * s->width)[p * s->width + i];
        return sum;
    case GPU_OP_ANGLES:
        return angle(w, i);
    case GPU_OP_ROPE:
        return rotate(w, i);
    case GPU_OP_MERGE:
        return merge(w, i);
    case GPU_OP_SHIFT:
        return !s->vector[0]
                   ? earlier(w, 1, i)
                   : operand(w, 0, i) + operand(w, 1, i) * (earlier(w, 1, i) - operand(w, 0, i));
    default:
        for (size_t j = 0; j * s->first <= s->count; j++)
            sum += (double)*floats_at(s->vector[0], j * s->width + i, 1) *
                   earlier(w, s->count - j * s->first, i);
        return ref_activate(s->activation,
                            sum + (s->vector[1] ? *floats_at(s->vector[1], i, 1) : 0));
    }
}

static void store_run(const GpuCache *cache, GpuAddress run, const float *x, size_t n)
{
    for (size_t i = 0; i < n; i++) {
        if (cache->type == TYPE_F32) {
            *ITEM(float, run, i) = x[i];
        } else if (cache->type == TYPE_F16) {
            *ITEM(uint16_t, run, i) = f16_from_float(x[i]);
        } else {
            size_t start = i - i % GPU_Q8_NUMBERS;
            GpuAddress block = run + start / GPU_Q8_NUMBERS * GPU_Q8_BYTES;
            float scale = 0;
            for (size_t j = start; j < min_size(n, start + GPU_Q8_NUMBERS); j++)
                scale = fmaxf(scale, fabsf(x[j]) / 127);
            *ITEM(float, block, 0) = scale;
            *ITEM(int8_t, block, sizeof scale + i - start) =
                (int8_t)(scale > 0 ? rintf(x[i] / scale) : 0);
        }
    }
}

static void run_head(const Work *w, size_t head)
{
    const GpuOp *s = w->op;
    size_t size = s->width / s->heads, at = head * size;
    const float *x = row_of(w, s->in[0], s->width) + at;
    float *out = row_of(w, s->out[0], s->width);
    if (s->kind == GPU_OP_CACHE) {
        const GpuCache *cache = &w->chain->cache;
        if (!cache->block_size ||
            (w->info->position + 1 - cache->block_start) % cache->block_size == 0)
            store_run(cache, cached_run(cache, w->span, w->info->position, head, s->count), x,
                      size);
    } else if (s->kind == GPU_OP_TILE_HEADS) {
        size_t source = tiled_head(head, s->heads, s->heads / s->count); /* The inverse. */
        memcpy(out + at, x - at + source * size, size * sizeof *x);
    } else if (s->kind == GPU_OP_RMS_NORM || s->kind == GPU_OP_LAYER_NORM) {
        const float *gain = floats_at(s->vector[0], at % s->count, size);
        const float *bias = floats_at(s->vector[1], at % s->count, size);
        normalize(x, size, s->kind == GPU_OP_LAYER_NORM, s->scalar, out + at);
        for (size_t i = 0; i < size; i++)
            out[at + i] = out[at + i] * (gain ? gain[i] : 1) + (bias ? bias[i] : 0);
    } else if (s->kind == GPU_OP_RWKV7_KEYS) {
        ref_rwkv7_keys(out + at, row_of(w, s->out[1], s->width) + at, x,
                       row_of(w, s->in[1], s->width) + at, floats_at(s->vector[0], at, size),
                       floats_at(s->vector[1], at, size), size);
    } else {
        ref_wkv_bonus(out + at, x, row_of(w, s->in[1], s->width) + at,
                      row_of(w, s->in[2], s->width) + at, floats_at(s->vector[0], at, size), size);
    }
}

static void sum_head(const Work *w, size_t head)
{
    const GpuOp *s = w->op;
    double sum = 0;
    for (size_t size = s->width / s->heads, i = 0; i < size; i++)
        sum += operand(w, 0, head * size + i);
    row_of(w, s->out[0], s->heads)[head] = (float)sum;
}

static void embed(const Work *w)
{
    const GpuOp *s = w->op;
    if (w->info->token - s->first >= w->chain->table.rows)
        return;
    float *row = spare_floats(s->width);
    decode_row(&w->chain->table, 0, w->info->token - s->first, row);
    memcpy(row_of(w, s->out[0], s->width) + w->first, row + w->first,
           (w->end - w->first) * sizeof *row);
}

static void run_op(const Work *w)
{
    const GpuOp *s = w->op;
    size_t t = w->row - w->span->first_row, size = s->width / max_size(s->heads, 1);
    switch (s->kind) {
    case GPU_OP_EMBED:
        embed(w);
        break;
    case GPU_OP_SUM_HEADS:
        for (size_t i = w->first; i < w->end; i += size)
            sum_head(w, i / size);
        break;
    case GPU_OP_KEEP:
        for (size_t j = 0; t + 1 == w->span->n_rows && j < s->count; j++)
            for (size_t i = w->first; i < w->end; i++)
                window_of(w)[j * s->width + i] = earlier(w, s->count - 1 - j, i);
        break;
    case GPU_OP_JOURNAL:
        for (size_t i = w->first; t < w->span->n_journaled && i < w->end; i++)
            *floats_at(w->span->journal, t * s->count + s->slot + i, 1) = (float)operand(w, 0, i);
        break;
    case GPU_OP_WKV6:
    case GPU_OP_WKV7:
    case GPU_OP_DELTA_RULE:
    case GPU_OP_KDA:
    case GPU_OP_MAMBA2:
        for (size_t i = w->first; i < w->end; i += size)
            recur(&(Scanned){s->in, s->out[0], s->kind, s->heads, s->count, s->first,
                             (uint32_t)size,
                             floats_at(w->span->slot, s->slot, (size_t)s->first * s->width)},
                  w->row, i / size);
        break;
    case GPU_OP_RMS_NORM:
    case GPU_OP_LAYER_NORM:
    case GPU_OP_TILE_HEADS:
    case GPU_OP_CACHE:
    case GPU_OP_RWKV7_KEYS:
    case GPU_OP_WKV_BONUS:
        for (size_t i = w->first; i < w->end; i += size)
            run_head(w, i / size);
        break;
    default:
        for (size_t i = w->first; i < w->end; i++)
            row_of(w, s->out[0], s->width)[i] = (float)number(w, i);
    }
}

void run_chain(const GpuChain *chain)
{
    for (size_t row = chain->rows.n_rows; row-- > 0;) {
        Work w = {chain, .info = ITEM(GpuRow, chain->rows.rows, row), .row = row};
        w.span = ITEM(GpuSpan, chain->rows.spans, w.info->span);
        for (size_t slice = chain->slices; slice-- > 0;) {
            for (w.op = chain->ops; w.op < chain->ops + chain->n_ops; w.op++) {
                w.first = slice * (w.op->width / chain->slices);
                w.end = w.first + w.op->width / chain->slices;
                run_op(&w);
            }
        }
    }
}
