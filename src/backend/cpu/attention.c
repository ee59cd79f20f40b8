/* Attention, a page of keys at a time, with a running softmax. Pages are fixed by absolute
 * position, so a query meets the same blocks however it is batched.
 *
 * A page keeps each head's keys and values as panels, the keys with positions for rows and the
 * values with channels for rows. Both products are then the matmul kernel's. A task is task_rows
 * tokens times task_width of the query heads that share a key head, so they read it once. */
#include "backend/cpu/program.h"

#include <math.h>
#include <string.h>

enum { TASK_QUERIES = 96, DIRECT_QUERIES = 16 };

static PanelFormat cache_format(const Device *device)
{
    return device->precision == GANDER_PRECISION_EXACT ? PANEL_F32 : PANEL_F16;
}

static size_t key_bytes(PanelFormat format, const Cache *cache)
{
    return PAGE_TOKENS / PANEL_ROWS * panel_bytes(format, cache->key_size);
}

static size_t head_bytes(PanelFormat format, const Cache *cache)
{
    return key_bytes(format, cache) +
           divide_up(cache->value_size, PANEL_ROWS) * panel_bytes(format, PAGE_TOKENS);
}

size_t cache_page_bytes(const Device *device, const Cache *cache)
{
    return cache->heads * head_bytes(cache_format(device), cache);
}

static uint8_t *head_in_page(PanelFormat format, const Cache *cache, const Span *span,
                             size_t position, size_t head)
{
    return span->pages[position / PAGE_TOKENS] + cache->offset + head * head_bytes(format, cache);
}

static void write_key(const Kernels *kernels, PanelFormat format, uint8_t *panel, size_t lane,
                      const float *key, size_t size, uint16_t *halves)
{
    if (format == PANEL_F32) {
        for (size_t i = 0; i < size; i++)
            ((float *)panel)[i * PANEL_ROWS + lane] = key[i];
        return;
    }
    kernels->to_f16(halves, key, size);
    for (size_t i = 0; i < size; i++)
        ((uint16_t *)panel)[i * PANEL_ROWS + lane] = halves[i];
}

static void write_value(const Kernels *kernels, PanelFormat format, uint8_t *column,
                        const float *value, size_t size)
{
    for (size_t i = 0; i < size; i += PANEL_ROWS, column += panel_bytes(format, PAGE_TOKENS)) {
        size_t n = min_size(PANEL_ROWS, size - i);
        if (format == PANEL_F32)
            memcpy(column, value + i, n * sizeof *value);
        else
            kernels->to_f16((uint16_t *)column, value + i, n);
    }
}

void cache_write(const CpuProgram *program, const Op *op, size_t row, uint8_t *scratch)
{
    const Cache *cache = &program->base.plan->caches[op->slot];
    const Rows *rows = cpu_rows(program, op);
    PanelFormat format = cache_format(program->base.device);
    size_t position = position_of(rows, row), entry = position % PAGE_TOKENS;
    for (size_t head = 0; head < cache->heads; head++) {
        uint8_t *keys = head_in_page(format, cache, span_of(rows, row), position, head);
        write_key(program->kernels, format,
                  keys + entry / PANEL_ROWS * panel_bytes(format, cache->key_size),
                  entry % PANEL_ROWS, cpu_floats(program, op->in[0], row) + head * cache->key_size,
                  cache->key_size, (uint16_t *)scratch);
        write_value(
            program->kernels, format, keys + key_bytes(format, cache) + panel_bytes(format, entry),
            cpu_floats(program, op->in[1], row) + head * cache->value_size, cache->value_size);
    }
}

/* Consecutive tokens of one sequence, times some heads: query i is head i % heads of token
 * i / heads. */
typedef struct Queries {
    const Kernels *kernels;
    const Cache *cache;
    PanelFormat format;
    size_t count, heads, position;
    size_t sums_stride;
    uint8_t *unpacked;
    float *scores, *sums, *values;
    Softmax *softmax;
} Queries;

static size_t unpacked_bytes(const Cache *cache)
{
    return panel_bytes(PANEL_F32, max_size(cache->key_size, PAGE_TOKENS));
}

size_t attention_scratch(const Plan *plan, const Op *op)
{
    const Cache *cache = &plan->caches[op->slot];
    size_t floats = PAGE_TOKENS + round_up(cache->value_size, PANEL_ROWS) + cache->key_size;
    return unpacked_bytes(cache) + TASK_QUERIES * (floats * sizeof(float) + sizeof(Softmax));
}

static void carve_scratch(Queries *q, uint8_t *scratch)
{
    q->sums_stride = round_up(q->cache->value_size, PANEL_ROWS);
    q->unpacked = scratch;
    q->scores = (float *)(scratch + unpacked_bytes(q->cache));
    q->sums = q->scores + q->count * PAGE_TOKENS;
    q->values = q->sums + q->count * q->sums_stride;
    q->softmax = (Softmax *)(q->values + q->count * q->cache->key_size);
}

static void multiply(const Queries *q, Tile tile)
{
    PanelFormat format = q->format;
    if (format != PANEL_F32 && q->count > DIRECT_QUERIES) {
        q->kernels->unpack_floats[format](q->unpacked, tile.panel, tile.columns);
        tile.panel = q->unpacked;
        format = PANEL_F32;
    }
    q->kernels->multiply[format](&tile);
}

/* A key that a query may not see gets a share of exactly 0, which leaves its sums as they are. */
static void attend_to_page(const Queries *q, const uint8_t *keys, size_t start, size_t n_keys)
{
    const Cache *cache = q->cache;
    for (size_t i = 0; i * PANEL_ROWS < n_keys; i++)
        multiply(q, (Tile){keys + i * panel_bytes(q->format, cache->key_size), cache->key_size,
                           (const uint8_t *)q->values, cache->key_size * sizeof(float), q->count,
                           q->scores + i * PANEL_ROWS, PAGE_TOKENS});
    for (size_t i = 0; i < q->count; i++) {
        size_t end = q->position + i / q->heads + 1;
        size_t visible = end > start ? min_size(end - start, PAGE_TOKENS) : 0;
        float shrink =
            q->kernels->softmax_page(&q->softmax[i], q->scores + i * PAGE_TOKENS, visible);
        float *sums = q->sums + i * q->sums_stride;
        if (shrink != 1)
            q->kernels->scale(sums, sums, shrink, q->sums_stride);
    }
    const uint8_t *values = keys + key_bytes(q->format, cache);
    for (size_t i = 0; i * PANEL_ROWS < cache->value_size; i++)
        multiply(q, (Tile){values + i * panel_bytes(q->format, PAGE_TOKENS), n_keys,
                           (const uint8_t *)q->scores, PAGE_TOKENS * sizeof(float), q->count,
                           q->sums + i * PANEL_ROWS, q->sums_stride, .accumulate = true});
}

static void attend(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                   size_t first_head, size_t heads, uint8_t *scratch)
{
    const Rows *rows = cpu_rows(program, op);
    const Cache *cache = &program->base.plan->caches[op->slot];
    Queries q = {program->kernels, cache, cache_format(program->base.device),
                 n_rows * heads,   heads, position_of(rows, first_row)};
    carve_scratch(&q, scratch);
    memset(q.sums, 0, q.count * q.sums_stride * sizeof *q.sums);
    for (size_t i = 0; i < q.count; i++) {
        const float *row = cpu_floats(program, op->in[0], first_row + i / heads);
        q.kernels->scale(q.values + i * cache->key_size,
                         row + (first_head + i % heads) * cache->key_size, op->scalar,
                         cache->key_size);
        q.softmax[i] = (Softmax){-INFINITY, 0};
    }
    size_t kv_head = first_head * cache->heads / op->heads, end = q.position + n_rows;
    for (size_t start = 0; start < end; start += PAGE_TOKENS)
        attend_to_page(&q, head_in_page(q.format, cache, span_of(rows, first_row), start, kv_head),
                       start, min_size(end - start, PAGE_TOKENS));
    for (size_t i = 0; i < q.count; i++) {
        float *row = cpu_floats(program, op->out[0], first_row + i / heads);
        q.kernels->scale(row + (first_head + i % heads) * cache->value_size,
                         q.sums + i * q.sums_stride, 1 / q.softmax[i].total, cache->value_size);
    }
}

static void run_attention(const CpuProgram *program, const Job *job, size_t task, uint8_t *scratch)
{
    const Rows *rows = cpu_rows(program, job->op);
    size_t row_groups = divide_up(rows->count, job->task_rows);
    size_t row = task % row_groups * job->task_rows;
    size_t end = min_size(row + job->task_rows, rows->count);
    while (row < end) { /* The rows may belong to several sequences. */
        const Span *span = span_of(rows, row);
        size_t n_rows = min_size(end, span->first_row + span->n_rows) - row;
        attend(program, job->op, row, n_rows, task / row_groups * job->task_width, job->task_width,
               scratch);
        row += n_rows;
    }
}

Job attention_job(const CpuProgram *program, const Op *op)
{
    size_t group = op->heads / program->base.plan->caches[op->slot].heads;
    size_t n_rows = cpu_rows(program, op)->count, threads = program->base.device->threads;
    size_t heads = min_size(group, TASK_QUERIES);
    while (heads > 1 && (group % heads || n_rows * (op->heads / heads) < threads))
        heads--;
    size_t head_groups = op->heads / heads;
    size_t task_rows = min_size(TASK_QUERIES / heads, n_rows * head_groups / (4 * threads) + 1);
    return (Job){run_attention, op, divide_up(n_rows, task_rows) * head_groups, task_rows, heads};
}
