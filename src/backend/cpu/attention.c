/* Attention on the CPU, and the layout of its KV cache. */
#include "backend/cpu/program.h"
#include "quant/half.h"

#include <math.h>
#include <string.h>

/* ---- Pages ----
 *
 * A page is laid out as panels, so that both of attention's products are the matmul kernel's.
 *
 * Each head has its keys, with positions for rows, and then its values, with channels for rows. A
 * latent cache has only the second kind, and its channels are the latent and then the rotated
 * key. */

/* Of the values. In 8 bits, each position has a scale for every 32 channels. */
static inline PanelFormat cache_format(const Device *device)
{
    return device->cache_type == TYPE_Q8_0 ? PANEL_SCALED_BYTES : panel_format(device->cache_type);
}

/* Keys in 8 bits are whole blocks of Q8_0, and meet quantised queries. */
static inline PanelFormat key_format(PanelFormat format)
{
    return format == PANEL_SCALED_BYTES ? PANEL_Q8_0 : format;
}

static inline size_t key_columns(PanelFormat format, size_t key_size)
{
    return format == PANEL_SCALED_BYTES ? round_up(key_size, QUANT_BLOCK) : key_size;
}

static inline size_t key_panels_bytes(PanelFormat format, size_t key_size)
{
    return PAGE_TOKENS / PANEL_ROWS *
           panel_bytes(key_format(format), key_columns(format, key_size));
}

static inline size_t value_panels_bytes(PanelFormat format, size_t channels)
{
    return divide_up(channels, PANEL_ROWS) * panel_bytes(format, PAGE_TOKENS);
}

static inline size_t cache_head_bytes(PanelFormat format, const Cache *cache)
{
    if (cache->latent)
        return value_panels_bytes(format, cache->key_size + cache->value_size);
    return key_panels_bytes(format, cache->key_size) +
           value_panels_bytes(format, cache->value_size);
}

size_t cache_page_bytes(const Device *device, const Cache *cache)
{
    return cache->heads * cache_head_bytes(cache_format(device), cache);
}

/* Up to 32 numbers of an entry: a column of a panel of values, or part of a row of keys. */
typedef struct Run {
    const Kernels *kernels;
    PanelFormat format;
    uint8_t *start;    /* Of the column, or of the columns that hold the row. */
    size_t lane, step; /* In numbers: of the first, and between two. */
    size_t count;
} Run;

static uint8_t *key_quad(const Run *run, size_t quad)
{
    return run->start + PANEL_ROWS * sizeof(uint16_t) + quad * QUAD_BYTES + run->lane * QUAD;
}

/* `numbers` is padded with zeros. */
static void write_run(const Run *run, const float numbers[PANEL_ROWS])
{
    uint16_t halves[PANEL_ROWS];
    ActivationBlock block;
    if (run->format == PANEL_F32) {
        for (size_t i = 0; i < run->count; i++)
            ((float *)run->start)[run->lane + i * run->step] = numbers[i];
    } else if (run->format == PANEL_F16) {
        run->kernels->to_f16(halves, numbers, PANEL_ROWS);
        for (size_t i = 0; i < run->count; i++)
            ((uint16_t *)run->start)[run->lane + i * run->step] = halves[i];
    } else if (run->format == PANEL_SCALED_BYTES) {
        run->kernels->quantize_entry(&block, numbers, QUANT_BLOCK);
        /* Seven bits spare make each code times the scale exact, so that what is read from the
         * cache quantises to the same block again. */
        block.scale = float_from_bits(float_to_bits(block.scale) & ~0x7fu);
        memcpy(run->start, block.codes, sizeof block.codes);
        memcpy(run->start + sizeof block.codes, &block.scale, sizeof block.scale);
    } else {
        run->kernels->quantize_entry(&block, numbers, QUANT_BLOCK);
        run->kernels->to_f16((uint16_t *)run->start + run->lane, &block.scale, 1);
        for (size_t quad = 0; quad < BLOCK_QUADS; quad++)
            memcpy(key_quad(run, quad), block.codes + quad * QUAD, QUAD);
    }
}

static void read_run(const Run *run, float numbers[PANEL_ROWS])
{
    const float *floats = (const float *)run->start;
    const uint16_t *halves = (const uint16_t *)run->start;
    for (size_t i = 0; i < run->count; i++) {
        if (run->format == PANEL_F32)
            numbers[i] = floats[run->lane + i * run->step];
        else if (run->format == PANEL_F16)
            numbers[i] = f16_to_float(halves[run->lane + i * run->step]);
        else if (run->format == PANEL_SCALED_BYTES)
            numbers[i] = (float)(int8_t)run->start[i] * floats[PANEL_ROWS / sizeof(float)];
        else
            numbers[i] =
                (float)(int8_t)key_quad(run, i / QUAD)[i % QUAD] * f16_to_float(halves[run->lane]);
    }
}

/* A head's key or value. A latent cache's channels go on from `first` into `rest`. */
typedef struct Numbers {
    float *first, *rest;
    size_t n_first, count;
} Numbers;

/* Moves those from index `at` on. */
static void transfer_run(Run run, Numbers x, size_t at, bool writes)
{
    float numbers[PANEL_ROWS] = {0};
    run.count = min_size(PANEL_ROWS, x.count - at);
    size_t own = min_size(run.count, x.n_first - min_size(at, x.n_first));
    float *first = own ? x.first + at : x.first,
          *rest = own < run.count ? x.rest + (at + own - x.n_first) : x.first;
    if (writes) {
        memcpy(numbers, first, own * sizeof *numbers);
        memcpy(numbers + own, rest, (run.count - own) * sizeof *numbers);
        write_run(&run, numbers);
    } else {
        read_run(&run, numbers);
        memcpy(first, numbers, own * sizeof *numbers);
        memcpy(rest, numbers + own, (run.count - own) * sizeof *numbers);
    }
}

static void transfer_key(const Device *device, uint8_t *panels, size_t index, Numbers x,
                         bool writes)
{
    PanelFormat format = key_format(cache_format(device));
    panels += index / PANEL_ROWS * panel_bytes(format, key_columns(cache_format(device), x.count));
    for (size_t at = 0; at < x.count; at += PANEL_ROWS)
        transfer_run((Run){device->own, format, panels + panel_bytes(format, at),
                           index % PANEL_ROWS, PANEL_ROWS},
                     x, at, writes);
}

static void transfer_channels(const Device *device, uint8_t *panels, size_t index, Numbers x,
                              bool writes)
{
    PanelFormat format = cache_format(device);
    for (size_t at = 0; at < x.count; at += PANEL_ROWS)
        transfer_run((Run){device->own, format,
                           panels + panel_bytes(format, at / PANEL_ROWS * PAGE_TOKENS + index), 0,
                           1},
                     x, at, writes);
}

static void transfer_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                           float *keys, float *values, bool writes)
{
    size_t key_size = cache->key_size, value_size = cache->value_size;
    page += cache->offset;
    if (cache->latent) {
        transfer_channels(device, page, index,
                          (Numbers){keys, values, key_size, key_size + value_size}, writes);
        return;
    }
    PanelFormat format = cache_format(device);
    for (size_t head = 0; head < cache->heads; head++, page += cache_head_bytes(format, cache)) {
        transfer_key(device, page, index,
                     (Numbers){keys + head * key_size, NULL, key_size, key_size}, writes);
        transfer_channels(device, page + key_panels_bytes(format, key_size), index,
                          (Numbers){values + head * value_size, NULL, value_size, value_size},
                          writes);
    }
}

void cache_read_entry(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                      float *keys, float *values)
{
    transfer_entry(device, cache, (uint8_t *)page, index, keys, values, false);
}

void cache_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                       const float *keys, const float *values)
{
    transfer_entry(device, cache, page, index, (float *)keys, (float *)values, true);
}

/* ---- Queries ----
 *
 * Queries go through the keys a page at a time, with a running softmax. Pages are fixed by absolute
 * position, so a query meets the same blocks however it is batched. */

/* Consecutive tokens of one sequence, times some heads: query i is head i % heads of token
 * i / heads. */
typedef struct Queries {
    const Kernels *kernels;
    size_t key_size, value_size;
    size_t count, heads, position, skipped_keys;
    Strided queries;         /* Already scaled. Rows are whole panels. */
    ActivationBlock *blocks; /* The same, for 8-bit keys. */
    Strided sums;
    Softmax *softmax;
    float *scores, *unpacked;
} Queries;

/* The first `n_keys` of a page, whose first position is `start`. */
typedef struct KeyPage {
    PanelFormat format;
    const uint8_t *keys, *values; /* NULL keys: the values' panels are the keys as well. */
    size_t start, n_keys;
    const uint8_t *next; /* The first panel that the next page will use, to prefetch; or NULL. */
} KeyPage;

/* Attends for some consecutive rows of one sequence, and some heads. */
typedef void Attend(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                    size_t first_head, size_t heads, uint8_t *scratch);

enum { DIRECT_QUERIES = 16 }; /* The most for which widening a page first does not pay. */

static size_t row_stride(size_t size)
{
    return round_up(size, PANEL_ROWS) + CACHE_LINE / sizeof(float);
}

/* Takes the memory for up to `most` queries. */
static Queries queries_carve(Carving *from, size_t key_size, size_t value_size, size_t most)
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

static void queries_begin(Queries *q, const Kernels *kernels, const Op *op, size_t position,
                          size_t n_tokens, size_t heads)
{
    q->kernels = kernels;
    q->position = position;
    q->skipped_keys = op->attention.skipped_keys;
    q->heads = heads;
    q->count = n_tokens * heads;
    memset(q->sums.data, 0, q->count * q->sums.stride * sizeof(float));
    for (size_t i = 0; i < q->count; i++)
        q->softmax[i] = (Softmax){-INFINITY, 0};
}

/* Quantises the queries, once they are filled in, if they will meet 8-bit keys. */
static void queries_quantize(const Queries *q)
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
    for (size_t key = page->start; key < q->skipped_keys; key++)
        for (size_t i = 0; i < count; i++)
            q->scores[i * PAGE_TOKENS + key] = SKIPPED_SCORE;
    for (size_t i = 0; i < count && visible_keys(q, page, first + i) < PAGE_TOKENS; i++)
        for (size_t key = visible_keys(q, page, first + i); key < PAGE_TOKENS; key++)
            q->scores[i * PAGE_TOKENS + key] = -INFINITY;
    float shrinks[MOST_QUERIES];
    q->kernels->softmax_page(q->softmax + first, q->scores, shrinks, count);
    for (size_t i = 0; i < count; i++)
        if (shrinks[i] != 1)
            q->kernels->scale(sums + i * q->sums.stride, sums + i * q->sums.stride, shrinks[i],
                              q->value_size);
    if (visible_keys(q, page, first) >= page->n_keys || values_are_finite(q, page)) {
        add_values(q, page, page->n_keys, q->scores, count, sums);
        return;
    }
    for (size_t i = 0; i < count; i++)
        add_values(q, page, visible_keys(q, page, first + i), q->scores + i * PAGE_TOKENS, 1,
                   sums + i * q->sums.stride);
}

static void queries_attend(const Queries *q, const KeyPage *page)
{
    size_t first = page->start > q->position ? (page->start - q->position) * q->heads : 0;
    for (size_t most = q->kernels->task.queries; first < q->count; first += most)
        attend_with(q, page, first, min_size(most, q->count - first));
}

/* Gives query i's result, once it has met every page. `out` may be its own row of sums. */
static void queries_result(const Queries *q, size_t i, float *out)
{
    q->kernels->scale(out, q->sums.data + i * q->sums.stride, 1 / q->softmax[i].total,
                      q->value_size);
}

static const uint8_t *page_at(const CpuProgram *program, const Op *op, const Span *span,
                              size_t start)
{
    const Cache *cache = &program->base.plan->caches[op->attention.cache];
    return cache_page(program->base.plan, cache, span->pages, start) + cache->offset;
}

/* Divides an attention op into tasks of task_rows tokens by task_width heads. Each `group` of heads
 * shares its keys. */
static TaskSet queries_task_set(const CpuProgram *program, const Op *op, size_t group, RunTask *run)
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

/* Calls `attend` for each sequence that has rows in such a task. */
static void queries_run(const CpuProgram *program, const TaskSet *set, size_t task, Attend *attend,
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

/* ---- Grouped-query attention ----
 *
 * A task's heads share a key head, so they read it once. */

size_t attention_scratch(const Plan *plan, const Op *op)
{
    const Cache *cache = &plan->caches[op->attention.cache];
    Carving counted = {.only_counts = true};
    queries_carve(&counted, cache->key_size, cache->value_size, MOST_QUERIES);
    return counted.used;
}

static void attend_grouped(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                           size_t first_head, size_t heads, uint8_t *scratch)
{
    const Rows *rows = cpu_rows(program, op);
    const Cache *cache = &program->base.plan->caches[op->attention.cache];
    Queries q =
        queries_carve(&(Carving){scratch}, cache->key_size, cache->value_size, MOST_QUERIES);
    queries_begin(&q, program->kernels, op, position_of(rows, first_row), n_rows, heads);
    for (size_t i = 0; i < q.count; i++) {
        const float *row = cpu_floats(program, op->attention.queries, first_row + i / heads);
        q.kernels->scale(q.queries.data + i * q.queries.stride,
                         row + (first_head + i % heads) * q.key_size, op->attention.scale,
                         q.key_size);
    }
    KeyPage page = {cache_format(program->base.device)};
    if (key_format(page.format) == PANEL_Q8_0)
        queries_quantize(&q);
    size_t kv_head = first_head * cache->heads / op->attention.heads, end = q.position + n_rows;
    size_t offset = kv_head * cache_head_bytes(page.format, cache);
    const Span *span = span_of(rows, first_row);
    for (; page.start < end; page.start += PAGE_TOKENS) {
        size_t next = page.start + PAGE_TOKENS;
        page.keys = page_at(program, op, span, page.start) + offset;
        page.next = next < end ? page_at(program, op, span, next) + offset : NULL;
        page.values = page.keys + key_panels_bytes(page.format, q.key_size);
        page.n_keys = min_size(end - page.start, PAGE_TOKENS);
        queries_attend(&q, &page);
    }
    for (size_t i = 0; i < q.count; i++) {
        float *row = cpu_floats(program, op->out[0], first_row + i / heads);
        queries_result(&q, i, row + (first_head + i % heads) * q.value_size);
    }
}

static void run_attention(const CpuProgram *program, const TaskSet *set, size_t task,
                          uint8_t *scratch)
{
    queries_run(program, set, task, attend_grouped, scratch);
}

void attention_tasks(CpuProgram *program, const Op *op)
{
    size_t group = op->attention.heads / program->base.plan->caches[op->attention.cache].heads;
    add_task_set(program, queries_task_set(program, op, group, run_attention));
}

/* ---- Latent attention ----
 *
 * Its two forms read the same cache and the same weights.
 *
 * Absorbed: each query is mapped to the latent, all heads attend to the cache as one wide key, and
 * the mean is mapped to a value. Expanded: one head's keys and values are made from each page, and
 * attended to as usual. The first costs more for each pair of tokens, and the second for each
 * key. */

enum { EXPANDED_QUERIES = 512 }; /* The most that share one expansion. */

typedef struct Sizes {
    size_t latent, rotated, plain, value; /* A query is `plain`, then `rotated`. */
} Sizes;

static Sizes sizes_of(const Plan *plan, const Op *op)
{
    return (Sizes){op->attention.to_latent->rows, plan->caches[op->attention.cache].value_size,
                   op->attention.to_latent->columns, op->attention.to_value->rows};
}

/* Compares the multiply-adds of one head. Absorbing a query costs what expanding a key does, or a
 * third of that in integers. */
static bool expands(const CpuProgram *program, const Op *op, const Span *span)
{
    const Device *device = program->base.device;
    if (device->mla != GANDER_MLA_AUTO)
        return device->mla == GANDER_MLA_EXPANDED;
    enum { SETUP_KEYS = 8 };
    Sizes s = sizes_of(program->base.plan, op);
    size_t maps = s.latent * (s.plain + s.value), n = span->n_rows;
    size_t pairs = n * (span->position + (n + 1) / 2);
    size_t keys = divide_up(n, EXPANDED_QUERIES) * (span->position + n + SETUP_KEYS);
    size_t absorbed = n * maps / (cpu_takes_blocks(device, op->attention.to_value) ? 3 : 1);
    return keys * maps + pairs * (s.plain + s.value) < absorbed + pairs * 2 * s.latent;
}

/* What a product works in. */
typedef struct Room {
    float *piece, *blocks;
} Room;

static Room carve_room(Carving *from, Sizes s)
{
    Room room = {carve(from, PIECE_ROOM)};
    room.blocks = carve(from, MOST_QUERIES * max_size(s.latent, s.plain));
    return room;
}

/* The product of one head's matrix with some rows, which it quantises if the matrix asks. */
static Product prepare(const CpuProgram *program, Room room, const Weight *matrix, Strided x,
                       size_t n_rows)
{
    Product p = {matrix, 0, matrix->rows, false, x.data, x.stride * sizeof(float), n_rows};
    if (!cpu_takes_blocks(program->base.device, matrix))
        return p;
    size_t n_blocks = matrix->columns / QUANT_BLOCK;
    ActivationBlock *blocks = (ActivationBlock *)room.blocks;
    for (size_t row = 0; row < n_rows; row++)
        program->kernels->quantize(blocks + row * n_blocks, x.data + row * x.stride,
                                   matrix->columns);
    p.blocks = true;
    p.x = blocks;
    p.x_stride = n_blocks * sizeof *blocks;
    return p;
}

typedef struct Absorbed {
    Queries q;
    Room room;
    float *values;
} Absorbed;

static Absorbed carve_absorbed(Carving *from, Sizes s)
{
    Absorbed a = {queries_carve(from, s.latent + s.rotated, s.latent, MOST_QUERIES)};
    a.room = carve_room(from, s);
    a.values = carve(from, MOST_QUERIES * round_up(s.value, PANEL_ROWS));
    return a;
}

static void map(const CpuProgram *program, const Absorbed *a, Weight matrix, Strided x,
                size_t n_rows, Strided out)
{
    Product p = prepare(program, a->room, &matrix, x, n_rows);
    p.out = out;
    multiply_product(program->kernels, &p, a->room.piece);
}

static Strided rows_of_head(Strided all, size_t head, size_t heads)
{
    return (Strided){all.data + head * all.stride, heads * all.stride};
}

static void attend_absorbed(const CpuProgram *program, const Op *op, size_t first_row,
                            size_t n_rows, size_t first_head, size_t heads, uint8_t *scratch)
{
    const Span *span = span_of(cpu_rows(program, op), first_row);
    if (expands(program, op, span))
        return;
    Sizes s = sizes_of(program->base.plan, op);
    Absorbed a = carve_absorbed(&(Carving){scratch}, s);
    Queries *q = &a.q;
    queries_begin(q, program->kernels, op, position_of(cpu_rows(program, op), first_row), n_rows,
                  heads);
    for (size_t h = 0; h < heads; h++)
        map(program, &a, weight_entry(op->attention.to_latent, first_head + h),
            cpu_strided(program, op->attention.queries, first_row, (first_head + h) * s.plain),
            n_rows, rows_of_head(q->queries, h, heads));
    for (size_t i = 0; i < n_rows * heads; i++) {
        float *query = q->queries.data + i * q->queries.stride;
        const float *rotated =
            cpu_floats(program, op->attention.rotated_queries, first_row + i / heads);
        memcpy(query + s.latent, rotated + (first_head + i % heads) * s.rotated,
               s.rotated * sizeof *query);
        memset(query + q->key_size, 0, (q->queries.stride - q->key_size) * sizeof *query);
        q->kernels->scale(query, query, op->attention.scale, q->key_size);
    }

    KeyPage page = {cache_format(program->base.device)};
    for (size_t end = q->position + n_rows; page.start < end; page.start += PAGE_TOKENS) {
        page.values = page_at(program, op, span, page.start);
        page.n_keys = min_size(end - page.start, PAGE_TOKENS);
        queries_attend(q, &page);
    }

    for (size_t i = 0; i < q->count; i++)
        queries_result(q, i, q->sums.data + i * q->sums.stride);
    Strided values = {a.values, round_up(s.value, PANEL_ROWS)};
    for (size_t h = 0; h < heads; h++) {
        map(program, &a, weight_entry(op->attention.to_value, first_head + h),
            rows_of_head(q->sums, h, heads), n_rows, values);
        for (size_t row = 0; row < n_rows; row++)
            memcpy(cpu_floats(program, op->out[0], first_row + row) + (first_head + h) * s.value,
                   values.data + row * values.stride, s.value * sizeof(float));
    }
}

typedef struct Expanded {
    Queries q;
    Strided key_map; /* [plain][latent] */
    Strided entries; /* A page's: [positions][latent + rotated] */
    Room room;
    float *panel, *turned, *keys, *values;
} Expanded;

static Expanded carve_expanded(Carving *from, Sizes s)
{
    Expanded e = {queries_carve(from, s.plain + s.rotated, s.value, EXPANDED_QUERIES)};
    size_t stride = round_up(s.latent + s.rotated, PANEL_ROWS) + CACHE_LINE / sizeof(float);
    e.key_map = (Strided){carve(from, s.plain * stride), stride};
    e.entries = (Strided){carve(from, PAGE_TOKENS * stride), stride};
    e.room = carve_room(from, s);
    e.panel = carve(from, max_size(s.plain, PAGE_TOKENS) * PANEL_ROWS);
    e.turned = carve(from, stride * PANEL_ROWS);
    e.keys = carve(from, key_panels_bytes(PANEL_F32, s.plain + s.rotated) / sizeof(float));
    e.values = carve(from, value_panels_bytes(PANEL_F32, s.value) / sizeof(float));
    return e;
}

/* Turns the first `columns` columns of some panels into rows of floats. */
static void columns_to_rows(const Expanded *e, PanelFormat format, const uint8_t *panels,
                            size_t panel_stride, size_t width, size_t columns, Strided out)
{
    for (size_t first = 0; first < width; first += PANEL_ROWS, panels += panel_stride) {
        e->q.kernels->unpack_floats[format]((uint8_t *)e->panel, panels, 0, columns);
        for (size_t i = 0; i < columns; i++)
            memcpy(out.data + i * out.stride + first, e->panel + i * PANEL_ROWS,
                   PANEL_ROWS * sizeof(float));
    }
}

static void expand_page(const CpuProgram *program, const Expanded *e, Sizes s,
                        const Weight *to_value, const KeyPage *page)
{
    const Kernels *kernels = e->q.kernels;
    size_t panel_stride = panel_bytes(page->format, PAGE_TOKENS);
    columns_to_rows(e, page->format, page->values, panel_stride, s.latent + s.rotated, page->n_keys,
                    e->entries);
    for (size_t first = 0; first < page->n_keys; first += PANEL_ROWS) {
        size_t n = min_size(PANEL_ROWS, page->n_keys - first);
        /* In this product the latent, a row to a position, is the matrix, and the map is the
         * input. */
        Weight turned = {n, e->entries.stride, TYPE_F32, .data = e->turned};
        pack_panel(&turned, 0, n, (const uint8_t *)(e->entries.data + first * e->entries.stride));
        turned.columns = s.latent;
        float *keys = e->keys + first * e->q.key_size;
        Product p = {&turned,
                     0,
                     n,
                     false,
                     e->key_map.data,
                     e->key_map.stride * sizeof(float),
                     s.plain,
                     {keys, PANEL_ROWS}};
        multiply_product(kernels, &p, e->room.piece);
        memcpy(keys + s.plain * PANEL_ROWS, e->turned + s.latent * PANEL_ROWS,
               s.rotated * PANEL_ROWS * sizeof *keys);
    }
    Product p = prepare(program, e->room, to_value, e->entries, page->n_keys);
    for (p.width = PANEL_ROWS; p.first < s.value; p.first += PANEL_ROWS) {
        p.out = (Strided){e->values + p.first * PAGE_TOKENS, PANEL_ROWS};
        multiply_product(kernels, &p, e->room.piece);
    }
}

static void attend_expanded(const CpuProgram *program, const Op *op, size_t first_row,
                            size_t n_rows, size_t head, uint8_t *scratch)
{
    const Span *span = span_of(cpu_rows(program, op), first_row);
    Sizes s = sizes_of(program->base.plan, op);
    Expanded e = carve_expanded(&(Carving){scratch}, s);
    Queries *q = &e.q;
    Weight to_latent = weight_entry(op->attention.to_latent, head),
           to_value = weight_entry(op->attention.to_value, head);
    queries_begin(q, program->kernels, op, position_of(cpu_rows(program, op), first_row), n_rows,
                  1);
    for (size_t i = 0; i < n_rows; i++) {
        float *query = q->queries.data + i * q->queries.stride;
        q->kernels->scale(
            query, cpu_floats(program, op->attention.queries, first_row + i) + head * s.plain,
            op->attention.scale * weight_scale(&to_latent), s.plain); /* The key map lacks it. */
        q->kernels->scale(query + s.plain,
                          cpu_floats(program, op->attention.rotated_queries, first_row + i) +
                              head * s.rotated,
                          op->attention.scale, s.rotated);
    }
    PanelFormat format = panel_format(to_latent.type);
    columns_to_rows(&e, format, to_latent.data, panel_bytes(format, s.plain), s.latent, s.plain,
                    e.key_map);

    KeyPage page = {cache_format(program->base.device)};
    for (size_t end = q->position + n_rows; page.start < end; page.start += PAGE_TOKENS) {
        page.values = page_at(program, op, span, page.start);
        page.n_keys = min_size(end - page.start, PAGE_TOKENS);
        expand_page(program, &e, s, &to_value, &page);
        queries_attend(q, &(KeyPage){PANEL_F32, (uint8_t *)e.keys, (uint8_t *)e.values, page.start,
                                     page.n_keys});
    }
    for (size_t i = 0; i < n_rows; i++)
        queries_result(q, i, cpu_floats(program, op->out[0], first_row + i) + head * s.value);
}

static void run_absorbed(const CpuProgram *program, const TaskSet *set, size_t task,
                         uint8_t *scratch)
{
    queries_run(program, set, task, attend_absorbed, scratch);
}

static void run_expanded(const CpuProgram *program, const TaskSet *set, size_t task,
                         uint8_t *scratch)
{
    const Op *op = set->op;
    const Span *span = &cpu_rows(program, op)->spans[task / op->attention.heads];
    for (size_t done = 0; done < span->n_rows && expands(program, op, span);
         done += EXPANDED_QUERIES)
        attend_expanded(program, op, span->first_row + done,
                        min_size(EXPANDED_QUERIES, span->n_rows - done), task % op->attention.heads,
                        scratch);
}

/* Each form has its own tasks, which skip the sequences that take the other form. */
void latent_tasks(CpuProgram *program, const Op *op)
{
    const Rows *rows = cpu_rows(program, op);
    size_t n_spans = program->base.batch->n_spans, expanded_rows = 0;
    for (const Span *span = rows->spans; span < rows->spans + n_spans; span++)
        expanded_rows += expands(program, op, span) ? span->n_rows : 0;
    if (expanded_rows > 0)
        add_task_set(program, (TaskSet){run_expanded, op, n_spans * op->attention.heads});
    if (expanded_rows < rows->count)
        add_task_set(program, queries_task_set(program, op, op->attention.heads, run_absorbed));
}

size_t latent_scratch(const Plan *plan, const Op *op)
{
    Carving absorbed = {.only_counts = true}, expanded = {.only_counts = true};
    carve_absorbed(&absorbed, sizes_of(plan, op));
    carve_expanded(&expanded, sizes_of(plan, op));
    return max_size(absorbed.used, expanded.used);
}
