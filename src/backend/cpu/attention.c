/* Grouped-query attention. A task's heads share a key head, so they read it once. */
#include "backend/cpu/queries.h"

size_t attention_scratch(const Plan *plan, const Op *op)
{
    const Cache *cache = &plan->caches[op->attention.cache];
    Carving counted = {.only_counts = true};
    queries_carve(&counted, cache->key_size, cache->value_size, TASK_QUERIES);
    return counted.used;
}

static void attend(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                   size_t first_head, size_t heads, uint8_t *scratch)
{
    const Rows *rows = cpu_rows(program, op);
    const Cache *cache = &program->base.plan->caches[op->attention.cache];
    Queries q =
        queries_carve(&(Carving){scratch}, cache->key_size, cache->value_size, TASK_QUERIES);
    queries_begin(&q, program->kernels, position_of(rows, first_row), n_rows, heads);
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
    for (; page.start < end; page.start += PAGE_TOKENS) {
        page.keys =
            cache_page(program->base.plan, cache, span_of(rows, first_row)->pages, page.start) +
            cache->offset + kv_head * cache_head_bytes(page.format, cache);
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
    queries_run(program, set, task, attend, scratch);
}

void attention_tasks(CpuProgram *program, const Op *op)
{
    size_t group = op->attention.heads / program->base.plan->caches[op->attention.cache].heads;
    add_task_set(program, queries_task_set(program, op, group, run_attention));
}
