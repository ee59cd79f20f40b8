/* Takes some queries through a page of keys and values. */
#include "backend/cpu/queries.h"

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
    q.unpacked =
        carve(from, max_size(round_up(key_size, PANEL_ROWS) * ACROSS_ROOM_COLUMNS, PIECE_ROOM));
    q.scores = carve(from, (size_t)MOST_QUERIES * PAGE_TOKENS);
    q.softmax = (Softmax *)carve(from, most * sizeof(Softmax) / sizeof(float));
    q.queries = (Strided){carve(from, most * row_stride(key_size)), row_stride(key_size)};
    q.blocks = (ActivationBlock *)carve(from, MOST_QUERIES * divide_up(key_size, QUANT_BLOCK) *
                                                  sizeof *q.blocks / sizeof(float));
    q.sums = (Strided){carve(from, most * row_stride(value_size)), row_stride(value_size)};
    return q;
}

void queries_begin(Queries *q, const CpuProgram *program, const Op *op, size_t first_row,
                   size_t n_rows, size_t first_head, size_t heads)
{
    q->kernels = program->kernels;
    q->op = &op->attention;
    q->cache = &program->base.plan->caches[op->attention.cache];
    q->span = span_of(cpu_rows(program, op), first_row);
    q->position = position_of(cpu_rows(program, op), first_row);
    q->first_head = first_head;
    q->heads = heads;
    q->count = n_rows * heads;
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

/* For many queries, a panel is widened into the L1 cache a piece at a time. Meanwhile the next
 * piece is prefetched, which after the last is at `following`. */
static void multiply(const Queries *q, PanelFormat format, Tile tile, const uint8_t *following)
{
    if (format == PANEL_F32 || !panel_is_float(format) || tile.n_tokens <= DIRECT_QUERIES) {
        q->kernels->multiply[format](&tile);
        return;
    }
    const uint8_t *panel = tile.panel;
    tile.panel = (uint8_t *)q->unpacked;
    for (size_t first = 0, columns = tile.columns, end; first < columns; first = end) {
        end = min_size(first + FLOAT_COLUMNS, columns);
        q->kernels->unpack_floats[format]((uint8_t *)q->unpacked, panel, first, end);
        tile.columns = end - first;
        tile.upcoming = end < columns ? panel + panel_bytes(format, end) : following;
        tile.upcoming_bytes = tile.upcoming ? panel_bytes(format, tile.columns) : 0;
        q->kernels->multiply[PANEL_F32](&tile);
        tile.x += tile.columns * sizeof(float);
        tile.accumulate = true;
    }
}

static void score_rounded(const Queries *q, const KeyPage *page, Strided queries, size_t count)
{
    bool across = !page->keys;
    RoundedProduct p = {
        .panels = across ? page->values : page->keys,
        .n_panels = divide_up(across ? q->key_size : page->n_keys, PANEL_ROWS),
        .panel_stride = panel_bytes(page->format, across ? PAGE_TOKENS : q->key_size),
        .columns = across ? page->n_keys : q->key_size,
        .x = queries,
        .out = {q->scores, PAGE_TOKENS},
        .n_tokens = count,
        .room = q->unpacked,
        .across = across,
    };
    q->kernels->multiply_rounded[page->format](&p);
}

static void score(const Queries *q, const KeyPage *page, size_t first, size_t count)
{
    Strided queries = {q->queries.data + first * q->queries.stride, q->queries.stride};
    if (q->kernels->multiply_rounded[page->keys ? key_format(page->format) : page->format]) {
        score_rounded(q, page, queries, count);
        return;
    }
    if (!page->keys)
        q->kernels->multiply_across[page->format](&(Across){page->values,
                                                            divide_up(q->key_size, PANEL_ROWS),
                                                            panel_bytes(page->format, PAGE_TOKENS),
                                                            page->n_keys,
                                                            queries,
                                                            {q->scores, PAGE_TOKENS},
                                                            count,
                                                            q->unpacked});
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
    if (format == PANEL_Q8_0 && page->keys && count >= MANY_TOKENS && q->kernels->multiply_many) {
        q->kernels->multiply_many(&(BlockProduct){format,
                                                  page->keys,
                                                  divide_up(page->n_keys, PANEL_ROWS),
                                                  panel_bytes(format, tile.columns),
                                                  tile.columns,
                                                  tile.x,
                                                  tile.x_stride,
                                                  count,
                                                  {q->scores, PAGE_TOKENS},
                                                  q->unpacked});
        return;
    }
    for (size_t key = 0; page->keys && key < page->n_keys; key += PANEL_ROWS) {
        const uint8_t *next = tile.panel + panel_bytes(format, tile.columns);
        multiply(q, format, tile, next);
        tile.panel = next;
        tile.out += PANEL_ROWS;
    }
}

/* Adds the first `n_keys` values, times their shares, to the sums of `count` queries. */
static void add_values(const Queries *q, const KeyPage *page, size_t n_keys, const float *shares,
                       size_t count, float *sums)
{
    if (q->kernels->multiply_rounded[page->format]) {
        q->kernels->multiply_rounded[page->format](
            &(RoundedProduct){page->values,
                              divide_up(q->value_size, PANEL_ROWS),
                              panel_bytes(page->format, PAGE_TOKENS),
                              n_keys,
                              {(float *)shares, PAGE_TOKENS},
                              {sums, q->sums.stride},
                              count,
                              q->unpacked,
                              .accumulate = true});
        return;
    }
    Tile tile = {page->values, n_keys, (const uint8_t *)shares, PAGE_TOKENS * sizeof(float),
                 count,        sums,   q->sums.stride,          .accumulate = true};
    for (size_t end = PANEL_ROWS; tile.out < sums + q->value_size; end += PANEL_ROWS) {
        const uint8_t *next = tile.panel + panel_bytes(page->format, PAGE_TOKENS);
        multiply(q, page->format, tile, end < q->value_size ? next : page->next);
        tile.panel = next;
        tile.out = sums + end;
    }
}

/* Zero times a value is NaN unless the value is finite. */
static bool values_are_finite(const Queries *q, const KeyPage *page)
{
    _Alignas(CACHE_LINE) float zeros[PAGE_TOKENS] = {0}, sums[PANEL_ROWS] = {0};
    for (size_t i = 0; i * PANEL_ROWS < q->value_size; i++)
        q->kernels->multiply[page->format](
            &(Tile){page->values + i * panel_bytes(page->format, PAGE_TOKENS), page->n_keys,
                    (const uint8_t *)zeros, 0, 1, sums, .accumulate = true});
    return all_finite(sums, PANEL_ROWS);
}

/* Those of a page's keys that query i sees, counted from the page's start. There must be some. */
static KeyRange visible_keys(const Queries *q, const KeyPage *page, size_t i)
{
    KeyRange view = token_view(q, i / q->heads);
    return (KeyRange){max_size(view.first, page->start) - page->start,
                      min_size(view.end - page->start, PAGE_TOKENS)};
}

/* Adds the values for one query, from a copy in which those that it does not see are zero. Leaving
 * the first ones out instead would regroup the terms of a rounded product. */
static void add_visible_values(const Queries *q, const KeyPage *page, KeyRange keys,
                               const float *shares, float *sums)
{
    _Alignas(CACHE_LINE) uint8_t panel[sizeof(float) * PAGE_TOKENS * PANEL_ROWS];
    size_t hidden = panel_bytes(page->format, keys.first),
           end = panel_bytes(page->format, keys.end);
    Queries narrow = *q;
    narrow.value_size = PANEL_ROWS;
    memset(panel, 0, hidden);
    for (size_t at = 0; at < q->value_size; at += PANEL_ROWS) {
        memcpy(panel + hidden, page->values + value_panels_bytes(page->format, at) + hidden,
               end - hidden);
        add_values(&narrow, &(KeyPage){page->format, .values = panel}, keys.end, shares, 1,
                   sums + at);
    }
}

void queries_adjust(const Queries *q, size_t i, float *scores, KeyRange keys)
{
    size_t head = q->first_head + i % q->heads, position = q->position + i / q->heads;
    for (size_t key = keys.first; q->op->position_bias && key < keys.end; key++)
        scores[key - keys.first] += position_bias(q->op, head, position, key);
    for (size_t key = keys.first; key < min_size(keys.end, q->op->skipped_keys); key++)
        scores[key - keys.first] = SKIPPED_SCORE;
}

void queries_share(const Queries *q, size_t first, size_t count)
{
    float shrinks[MOST_QUERIES], *sums = q->sums.data + first * q->sums.stride;
    q->kernels->softmax_page(q->softmax + first, q->scores, shrinks, count);
    for (size_t i = 0; i < count; i++, sums += q->sums.stride)
        if (shrinks[i] != 1)
            q->kernels->scale(sums, sums, shrinks[i], q->value_size);
}

static void hide_others(float *scores, KeyRange keys)
{
    for (size_t key = 0; key < keys.first; key++)
        scores[key] = -INFINITY;
    for (size_t key = keys.end; key < PAGE_TOKENS; key++)
        scores[key] = -INFINITY;
}

/* A key that a query may not see gets a share of exactly 0, which leaves its sums as they are. That
 * does not hold for a value that is NaN or infinite, so then each query takes only what it sees. */
static void attend_with(const Queries *q, const KeyPage *page, size_t first, size_t count)
{
    float *sums = q->sums.data + first * q->sums.stride;
    KeyRange seen_by_all = {visible_keys(q, page, first + count - 1).first,
                            visible_keys(q, page, first).end};
    score(q, page, first, count);
    if (q->op->position_bias || page->start < q->op->skipped_keys)
        for (size_t i = 0; i < count; i++)
            queries_adjust(q, first + i, q->scores + i * PAGE_TOKENS,
                           (KeyRange){page->start, page->start + page->n_keys});
    if (seen_by_all.first > 0 || seen_by_all.end < PAGE_TOKENS)
        for (size_t i = 0; i < count; i++)
            hide_others(q->scores + i * PAGE_TOKENS, visible_keys(q, page, first + i));
    queries_share(q, first, count);
    if ((seen_by_all.first == 0 && seen_by_all.end >= page->n_keys) || values_are_finite(q, page)) {
        add_values(q, page, page->n_keys, q->scores, count, sums);
        return;
    }
    for (size_t i = 0; i < count; i++)
        add_visible_values(q, page, visible_keys(q, page, first + i), q->scores + i * PAGE_TOKENS,
                           sums + i * q->sums.stride);
}

void queries_attend(const Queries *q, const KeyPage *page)
{
    size_t first = 0, end = q->count / q->heads; /* The tokens that see some of the page. */
    while (first < end && token_view(q, first).end <= page->start)
        first++;
    while (first < end && token_view(q, end - 1).first >= page->start + PAGE_TOKENS)
        end--;
    size_t most = q->kernels->task.queries;
    for (size_t i = first * q->heads; i < end * q->heads; i += most)
        attend_with(q, page, i, min_size(most, end * q->heads - i));
}

void queries_result(const Queries *q, size_t i, float *out)
{
    float total = q->softmax[i].total; /* It is 0 for a query that saw nothing. */
    q->kernels->scale(out, q->sums.data + i * q->sums.stride, total == 0 ? 0 : 1 / total,
                      q->value_size);
}

TaskSet queries_task_set(const CpuProgram *program, const Op *op, size_t group, RunTask *run)
{
    size_t n_rows = cpu_rows(program, op)->count, threads = program->base.device->threads;
    size_t most = program->kernels->task.queries;
    size_t heads = 1; /* The most that divide a group and leave work for every thread. */
    for (size_t more = 2; more <= min_size(group, most); more++)
        if (group % more == 0 && n_rows * (op->attention.heads / more) >= threads)
            heads = more;
    size_t head_groups = op->attention.heads / heads;
    size_t task_rows = min_size(most / heads, n_rows * head_groups / (4 * threads) + 1);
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
