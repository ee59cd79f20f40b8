/* Latent attention on the CPU.
 *
 * Its two forms read the same cache and the same weights.
 *
 * Absorbed: each query is mapped to the latent, all heads attend to the cache as one wide key, and
 * the mean is mapped to a value. Expanded: one head's keys and values are made from each page, and
 * attended to as usual. The first costs more for each pair of tokens, and the second for each
 * key. */
#include "backend/cpu/queries.h"

#include <string.h>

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
    queries_begin(q, program, op, first_row, n_rows, first_head, heads);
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
        page.values = page_at(program, q, page.start);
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
    Sizes s = sizes_of(program->base.plan, op);
    Expanded e = carve_expanded(&(Carving){scratch}, s);
    Queries *q = &e.q;
    Weight to_latent = weight_entry(op->attention.to_latent, head),
           to_value = weight_entry(op->attention.to_value, head);
    queries_begin(q, program, op, first_row, n_rows, head, 1);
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
        page.values = page_at(program, q, page.start);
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
