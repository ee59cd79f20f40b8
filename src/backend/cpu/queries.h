/* Queries that go through the keys a page at a time, with a running softmax. Pages are fixed by
 * absolute position, so a query meets the same blocks however it is batched. */
#ifndef BACKEND_CPU_QUERIES_H
#define BACKEND_CPU_QUERIES_H

#include "backend/cpu/cache.h"
#include "backend/cpu/program.h"

enum { TASK_QUERIES = 96 }; /* The most that meet a page at once. */

/* Consecutive tokens of one sequence, times some heads: query i is head i % heads of token
 * i / heads. */
typedef struct Queries {
    const Kernels *kernels;
    size_t key_size, value_size;
    size_t count, heads, position;
    Strided queries;         /* Already scaled. Rows are whole panels. */
    ActivationBlock *blocks; /* The same, for 8-bit keys. */
    Strided sums;
    Softmax *softmax;
    float *scores, *unpacked;
} Queries;

/* Gives the memory for up to `most` queries. */
Queries queries_carve(Carving *from, size_t key_size, size_t value_size, size_t most);
void queries_begin(Queries *q, const Kernels *kernels, size_t position, size_t n_tokens,
                   size_t heads);

/* Once the queries are filled in, if they will meet 8-bit keys. */
void queries_quantize(const Queries *q);

/* The first `n_keys` of a page, whose first position is `start`. */
typedef struct KeyPage {
    PanelFormat format;
    const uint8_t *keys, *values; /* NULL keys: the values' panels are the keys as well. */
    size_t start, n_keys;
} KeyPage;

void queries_attend(const Queries *q, const KeyPage *page);

/* Query i's result, once it has met every page. `out` may be its own row of sums. */
void queries_result(const Queries *q, size_t i, float *out);

/* Shares the rows and heads of an attention op among tasks of task_rows tokens by task_width heads,
 * where `group` heads share their keys. */
TaskSet queries_task_set(const CpuProgram *program, const Op *op, size_t group, RunTask *run);

/* Calls `attend` for each sequence that has rows in such a task. */
typedef void Attend(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                    size_t first_head, size_t heads, uint8_t *scratch);
void queries_run(const CpuProgram *program, const TaskSet *set, size_t task, Attend *attend,
                 uint8_t *scratch);

#endif
