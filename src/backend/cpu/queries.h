/* What every form of attention on the CPU shares.
 *
 * Queries go through the keys a page at a time, with a running softmax. Pages are fixed by absolute
 * position, so a query meets the same blocks however it is batched. */
#ifndef BACKEND_CPU_QUERIES_H
#define BACKEND_CPU_QUERIES_H

#include "backend/cpu/cache.h"
#include "backend/cpu/program.h"

/* Consecutive tokens of one sequence, times some heads: query i is head i % heads of token
 * i / heads. */
typedef struct Queries {
    const Kernels *kernels;
    const AttentionOp *op;
    const Cache *cache;
    const Span *span;
    size_t key_size, value_size;
    size_t count, first_head, heads, position;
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

/* Takes the memory for up to `most` queries. */
Queries queries_carve(Carving *from, size_t key_size, size_t value_size, size_t most);

/* The caller then fills in `queries`. */
void queries_begin(Queries *q, const CpuProgram *program, const Op *op, size_t first_row,
                   size_t n_rows, size_t first_head, size_t heads);

/* Quantises the queries, once they are filled in, if they will meet 8-bit keys. */
void queries_quantize(const Queries *q);

static inline KeyRange token_view(const Queries *q, size_t token)
{
    return keys_in_view(q->cache, q->op, q->span, q->position + token);
}

/* The keys that any of the queries sees, from the start of a page. Earlier pages may be gone. */
static inline KeyRange queries_view(const Queries *q)
{
    return (KeyRange){token_view(q, 0).first / PAGE_TOKENS * PAGE_TOKENS,
                      token_view(q, q->count / q->heads - 1).end};
}

static inline const uint8_t *page_at(const CpuProgram *program, const Queries *q, size_t position)
{
    return span_page(program->base.plan, q->cache, q->span, position) + q->cache->offset;
}

void queries_attend(const Queries *q, const KeyPage *page);

/* Two parts of that, for a caller that scores keys itself. The first applies the op's position bias
 * and skipped keys to query i's scores of some keys. The second turns the page of scores of each of
 * `count` queries into shares, and shrinks their sums to match. */
void queries_adjust(const Queries *q, size_t i, float *scores, KeyRange keys);
void queries_share(const Queries *q, size_t first, size_t count);

/* Gives query i's result, once it has met every page. `out` may be its own row of sums. */
void queries_result(const Queries *q, size_t i, float *out);

/* Divides an attention op into tasks of task_rows tokens by task_width heads. Each `group` of heads
 * shares its keys. */
TaskSet queries_task_set(const CpuProgram *program, const Op *op, size_t group, RunTask *run);

/* Calls `attend` for each sequence that has rows in such a task. */
void queries_run(const CpuProgram *program, const TaskSet *set, size_t task, Attend *attend,
                 uint8_t *scratch);

#endif
