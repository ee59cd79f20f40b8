/* Grouped-query attention on the CPU. A task's heads share a key head, so they read it once. */
#include "backend/cpu/queries.h"

#include <math.h>
#include <string.h>

/* `offset` is that of the key head, in the cache's part of a page. */
static void attend_to_pages(const CpuProgram *program, const Queries *q, size_t offset)
{
    KeyRange view = queries_view(q);
    KeyPage page = {cache_format(program->base.device), .start = view.first};
    if (key_format(page.format) == PANEL_Q8_0)
        queries_quantize(q);
    for (; page.start < view.end; page.start += PAGE_TOKENS) {
        size_t next = page.start + PAGE_TOKENS;
        page.keys = page_at(program, q, page.start) + offset;
        page.next = next < view.end ? page_at(program, q, next) + offset : NULL;
        page.values = page.keys + key_panels_bytes(page.format, q->key_size);
        page.n_keys = min_size(view.end - page.start, PAGE_TOKENS);
        queries_attend(q, &page);
    }
}

/* ---- Sparse attention ----
 *
 * Each token has keys of its own. It takes them in sets as large as a page, which depend only on
 * its choice of blocks, and reads them where they lie. */

/* A token's way through its chosen blocks, and then its tail. */
typedef struct Walk {
    const float *chosen, *chosen_end;
    KeyRange block, tail; /* What is left of each. */
} Walk;

typedef struct KeySet {
    size_t token, count;
    const uint8_t *keys[PAGE_TOKENS], *values[PAGE_TOKENS];
    size_t positions[PAGE_TOKENS];
} KeySet;

static KeyRange block_in_view(const Queries *q, size_t token, size_t block)
{
    KeyRange view = token_view(q, token);
    size_t first = q->op->skipped_keys + block * q->op->block_size;
    return (KeyRange){max_size(first, view.first), min_size(first + q->op->block_size, view.end)};
}

static Walk begin_walk(const CpuProgram *program, const Queries *q, size_t first_row, size_t token)
{
    if (!q->op->chosen_blocks) /* It shares the cache of a layer that does choose. */
        return (Walk){.tail = token_view(q, token)};
    const float *chosen = cpu_floats(program, q->op->chosen_blocks, first_row + token);
    size_t tail = (q->position + token + 1 - q->op->skipped_keys) / q->op->block_size;
    return (Walk){chosen, chosen + plan_width(program->base.plan, q->op->chosen_blocks),
                  .tail = block_in_view(q, token, tail)};
}

/* Returns false at the end of the walk. */
static bool reach_next_key(const Queries *q, size_t token, Walk *walk)
{
    while (walk->block.first >= walk->block.end) {
        if (walk->chosen != walk->chosen_end && *walk->chosen != NO_BLOCK) {
            walk->block = block_in_view(q, token, (size_t)*walk->chosen++);
        } else if (walk->tail.first < walk->tail.end) {
            walk->block = walk->tail;
            walk->tail = (KeyRange){0};
        } else {
            return false;
        }
    }
    return true;
}

/* Returns false, with an empty set, at the end of the walk. */
static bool gather_keys(const CpuProgram *program, const Queries *q, size_t offset, size_t token,
                        Walk *walk, KeySet *set)
{
    PanelFormat format = cache_format(program->base.device);
    size_t key_bytes = gathered_bytes(format, q->key_size), count = 0;
    size_t entry_bytes = gathered_entry_bytes(format, q->cache);
    while (count < PAGE_TOKENS && reach_next_key(q, token, walk)) {
        size_t position = walk->block.first, index = position % PAGE_TOKENS;
        size_t n = min_size(walk->block.end - position, PAGE_TOKENS - max_size(count, index));
        const uint8_t *keys = page_at(program, q, position) + offset;
        for (size_t i = 0; i < n; i++, count++) {
            set->keys[count] = keys + (index + i) * entry_bytes;
            set->values[count] = set->keys[count] + key_bytes;
            set->positions[count] = position + i;
        }
        walk->block.first += n;
    }
    set->token = token;
    set->count = count;
    return count > 0;
}

/* Memory cannot foresee the chosen blocks, so each product prefetches half of the next set. */
static void attend_to_set(const Queries *q, PanelFormat format, const KeySet *set,
                          const KeySet *next)
{
    size_t first = set->token * q->heads;
    Entries keys = {set->keys, set->count, gathered_bytes(format, q->key_size)};
    Entries values = {set->values, set->count, gathered_bytes(format, q->value_size)};
    Strided queries = {q->queries.data + first * q->queries.stride, q->queries.stride};
    Strided sums = {q->sums.data + first * q->sums.stride, q->sums.stride};
    Strided scores = {q->scores, PAGE_TOKENS};
    Entries early = {next->keys, next->count / 2, keys.bytes + values.bytes};
    Entries late = {next->keys + early.count, next->count - early.count, early.bytes};
    q->kernels->score_gathered[format](&(Gathered){keys, queries, scores, q->heads, early});
    bool adjusts = q->op->position_bias || set->positions[0] < q->op->skipped_keys;
    for (size_t i = 0; i < q->heads; i++) {
        float *own = q->scores + i * PAGE_TOKENS;
        for (size_t key = 0; adjusts && key < set->count; key++)
            queries_adjust(q, first + i, own + key,
                           (KeyRange){set->positions[key], set->positions[key] + 1});
        for (size_t key = set->count; key < PAGE_TOKENS; key++)
            own[key] = -INFINITY;
    }
    queries_share(q, first, q->heads);
    q->kernels->add_gathered[format](&(Gathered){values, scores, sums, q->heads, late});
}

/* Each token goes through all its sets before the next one starts. If they took turns, the keys
 * that stream past would push their queries and sums out of the cache. */
static void attend_to_blocks(const CpuProgram *program, const Queries *q, size_t offset,
                             size_t first_row)
{
    PanelFormat format = cache_format(program->base.device);
    for (size_t i = 0; i < q->count; i++)
        memset(q->queries.data + i * q->queries.stride + q->key_size, 0,
               -q->key_size % PANEL_ROWS * sizeof(float));
    KeySet sets[2], *waiting = NULL, *next = sets;
    for (size_t token = 0; token < q->count / q->heads; token++) {
        Walk walk = begin_walk(program, q, first_row, token);
        while (gather_keys(program, q, offset, token, &walk, next)) {
            if (waiting)
                attend_to_set(q, format, waiting, next);
            waiting = next;
            next = &sets[next == sets];
        }
    }
    if (waiting)
        attend_to_set(q, format, waiting, next);
}

/* ---- Tasks ---- */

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
    const Cache *cache = &program->base.plan->caches[op->attention.cache];
    Queries q =
        queries_carve(&(Carving){scratch}, cache->key_size, cache->value_size, MOST_QUERIES);
    queries_begin(&q, program, op, first_row, n_rows, first_head, heads);
    for (size_t i = 0; i < q.count; i++) {
        const float *row = cpu_floats(program, op->attention.queries, first_row + i / heads);
        q.kernels->scale(q.queries.data + i * q.queries.stride,
                         row + (first_head + i % heads) * q.key_size, op->attention.scale,
                         q.key_size);
    }
    size_t kv_head = first_head * cache->heads / op->attention.heads;
    size_t offset = kv_head * cache_head_bytes(cache_format(program->base.device), cache);
    if (cache->sparse)
        attend_to_blocks(program, &q, offset, first_row);
    else
        attend_to_pages(program, &q, offset);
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
