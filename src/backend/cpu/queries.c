#include "backend/cpu/queries.h"

#include "quant/half.h"

#include <math.h>
#include <string.h>

enum { DIRECT_QUERIES = 16 }; /* The most for which widening a page first does not pay. */

static size_t row_stride(size_t size)
{
    return round_up(size, PANEL_ROWS) + CACHE_LINE / sizeof(float);
}

Queries queries_carve(Carving *from, size_t key_size, size_t value_size, size_t most)
{
    Queries q = {.key_size = key_size, .value_size = value_size};
    q.unpacked = carve(from, max_size(key_size, PAGE_TOKENS) * PANEL_ROWS);
    q.scores = carve(from, (size_t)TASK_QUERIES * PAGE_TOKENS);
    q.softmax = (Softmax *)carve(from, most * sizeof(Softmax) / sizeof(float));
    q.queries = (Strided){carve(from, most * row_stride(key_size)), row_stride(key_size)};
    q.blocks = (ActivationBlock *)carve(from, TASK_QUERIES * divide_up(key_size, QUANT_BLOCK) *
                                                  sizeof *q.blocks / sizeof(float));
    q.sums = (Strided){carve(from, most * row_stride(value_size)), row_stride(value_size)};
    return q;
}

void queries_begin(Queries *q, const Kernels *kernels, size_t position, size_t n_tokens,
                   size_t heads)
{
    q->kernels = kernels;
    q->position = position;
    q->heads = heads;
    q->count = n_tokens * heads;
    memset(q->sums.data, 0, q->count * q->sums.stride * sizeof(float));
    for (size_t i = 0; i < q->count; i++)
        q->softmax[i] = (Softmax){-INFINITY, 0};
}

void queries_quantize(const Queries *q)
{
    size_t columns = round_up(q->key_size, QUANT_BLOCK);
    for (size_t i = 0; i < q->count; i++) {
        float *query = q->queries.data + i * q->queries.stride;
        memset(query + q->key_size, 0, (columns - q->key_size) * sizeof *query);
        q->kernels->quantize(q->blocks + i * columns / QUANT_BLOCK, query, columns);
    }
}

static void multiply(const Queries *q, PanelFormat format, Tile tile)
{
    if (format != PANEL_F32 && panel_is_float(format) && tile.n_tokens > DIRECT_QUERIES) {
        q->kernels->unpack_floats[format]((uint8_t *)q->unpacked, tile.panel, 0, tile.columns);
        tile.panel = (uint8_t *)q->unpacked;
        format = PANEL_F32;
    }
    q->kernels->multiply[format](&tile);
}

static void score(const Queries *q, const KeyPage *page, size_t first, size_t count)
{
    Strided queries = {q->queries.data + first * q->queries.stride, q->queries.stride};
    if (!page->keys)
        q->kernels->multiply_across[page->format](&(Across){page->values,
                                                            divide_up(q->key_size, PANEL_ROWS),
                                                            panel_bytes(page->format, PAGE_TOKENS),
                                                            page->n_keys,
                                                            queries,
                                                            {q->scores, PAGE_TOKENS},
                                                            count});
    PanelFormat format = key_format(page->format);
    Tile tile = {page->keys,
                 key_columns(page->format, q->key_size),
                 (const uint8_t *)queries.data,
                 queries.stride * sizeof(float),
                 count,
                 q->scores,
                 PAGE_TOKENS};
    if (format == PANEL_Q8_0) {
        tile.x_stride = tile.columns / QUANT_BLOCK * sizeof *q->blocks;
        tile.x = (const uint8_t *)q->blocks + first * tile.x_stride;
    }
    for (size_t key = 0; page->keys && key < page->n_keys; key += PANEL_ROWS) {
        multiply(q, format, tile);
        tile.panel += panel_bytes(format, tile.columns);
        tile.out += PANEL_ROWS;
    }
}

/* Adds the first `n_keys` values, times their shares, to the sums of `count` queries. */
static void add_values(const Queries *q, const KeyPage *page, size_t n_keys, const float *shares,
                       size_t count, float *sums, size_t panel_step)
{
    for (size_t i = 0; i * PANEL_ROWS < q->value_size; i++)
        multiply(q, page->format,
                 (Tile){page->values + i * panel_bytes(page->format, PAGE_TOKENS), n_keys,
                        (const uint8_t *)shares, PAGE_TOKENS * sizeof(float), count,
                        sums + i * panel_step, q->sums.stride, .accumulate = true});
}

/* Zero times a value is NaN unless the value is finite. */
static bool values_are_finite(const Queries *q, const KeyPage *page)
{
    _Alignas(CACHE_LINE) float zeros[PAGE_TOKENS] = {0}, sums[PANEL_ROWS] = {0};
    add_values(q, page, page->n_keys, zeros, 1, sums, 0);
    return all_finite(sums, PANEL_ROWS);
}

static size_t visible_keys(const Queries *q, const KeyPage *page, size_t query)
{
    return min_size(q->position + query / q->heads + 1 - page->start, PAGE_TOKENS);
}

/* A key that a query may not see gets a share of exactly 0, which leaves its sums as they are. That
 * does not hold for a value that is NaN or infinite, so then each query takes only what it sees. */
static void attend_with(const Queries *q, const KeyPage *page, size_t first, size_t count)
{
    float *sums = q->sums.data + first * q->sums.stride;
    score(q, page, first, count);
    for (size_t i = 0; i < count; i++) {
        float shrink = q->kernels->softmax_page(&q->softmax[first + i], q->scores + i * PAGE_TOKENS,
                                                visible_keys(q, page, first + i));
        if (shrink != 1)
            q->kernels->scale(sums + i * q->sums.stride, sums + i * q->sums.stride, shrink,
                              q->value_size);
    }
    if (visible_keys(q, page, first) >= page->n_keys || values_are_finite(q, page)) {
        add_values(q, page, page->n_keys, q->scores, count, sums, PANEL_ROWS);
        return;
    }
    for (size_t i = 0; i < count; i++)
        add_values(q, page, visible_keys(q, page, first + i), q->scores + i * PAGE_TOKENS, 1,
                   sums + i * q->sums.stride, PANEL_ROWS);
}

void queries_attend(const Queries *q, const KeyPage *page)
{
    size_t first = page->start > q->position ? (page->start - q->position) * q->heads : 0;
    for (; first < q->count; first += TASK_QUERIES)
        attend_with(q, page, first, min_size(TASK_QUERIES, q->count - first));
}

void queries_result(const Queries *q, size_t i, float *out)
{
    q->kernels->scale(out, q->sums.data + i * q->sums.stride, 1 / q->softmax[i].total,
                      q->value_size);
}

TaskSet queries_task_set(const CpuProgram *program, const Op *op, size_t group, RunTask *run)
{
    size_t n_rows = cpu_rows(program, op)->count, threads = program->base.device->threads;
    size_t heads = 1; /* The most that divide a group and leave work for every thread. */
    for (size_t more = 2; more <= min_size(group, TASK_QUERIES); more++)
        if (group % more == 0 && n_rows * (op->attention.heads / more) >= threads)
            heads = more;
    size_t head_groups = op->attention.heads / heads;
    size_t task_rows = min_size(TASK_QUERIES / heads, n_rows * head_groups / (4 * threads) + 1);
    return (TaskSet){run, op, divide_up(n_rows, task_rows) * head_groups, task_rows, heads};
}

void queries_run(const CpuProgram *program, const TaskSet *set, size_t task, Attend *attend,
                 uint8_t *scratch)
{
    const Rows *rows = cpu_rows(program, set->op);
    size_t row_groups = divide_up(rows->count, set->task_rows);
    size_t row = task % row_groups * set->task_rows;
    size_t end = min_size(row + set->task_rows, rows->count);
    while (row < end) {
        const Span *span = span_of(rows, row);
        size_t n_rows = min_size(end, span->first_row + span->n_rows) - row;
        attend(program, set->op, row, n_rows, task / row_groups * set->task_width, set->task_width,
               scratch);
        row += n_rows;
    }
}
