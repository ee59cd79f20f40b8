/* Fetching weights ahead of need: from memory into the cache while threads wait between stages, and
 * from the disk into memory for the weights that stay in their file. Neither changes a result. */
#include "backend/cpu/program.h"

#include "base/file.h"

enum { DENSE_AHEAD_BYTES = 64 << 20 }; /* How far the disk may run ahead of the dense matrices. */

static size_t few_token_width(const Op *op)
{
    return direct_task_width(op->matmul.matrix);
}

static size_t few_token_tasks(const Op *op)
{
    if (op->kind != OP_MATMUL || is_fused_away(op))
        return 0;
    return divide_up(op->matmul.matrix->rows, few_token_width(op));
}

static const uint8_t *matrix_row(const Weight *matrix, size_t row)
{
    return (const uint8_t *)matrix->data + row * type_bytes(matrix->type, matrix->columns);
}

/* Where each thread will start to read the matrices of a stage. Returns false if it has none. */
static bool find_starts(const CpuProgram *program, const Op *op, const Op *end, Upcoming *starts)
{
    size_t n_tasks = 0, threads = program->base.device->threads;
    for (const Op *other = op; other < end; other++)
        n_tasks += few_token_tasks(other);
    for (size_t thread = 0, passed = 0; n_tasks && thread < threads; thread++) {
        size_t task = min_size(pool_first_task(n_tasks, thread, threads), n_tasks - 1);
        for (; task >= passed + few_token_tasks(op); op++)
            passed += few_token_tasks(op);
        size_t row = (task - passed) * few_token_width(op);
        const Op *gate = gate_of(program, op);
        uintptr_t own = (uintptr_t)matrix_row(op->matmul.matrix, row);
        starts[thread] = (Upcoming){
            {own, gate ? (uintptr_t)matrix_row(gate->matmul.matrix, row) : own + UPCOMING_BYTES}};
    }
    return n_tasks;
}

gander_status lookahead_begin(CpuProgram *program, gander_error *err)
{
    const Plan *plan = program->base.plan;
    Lookahead *l = &program->lookahead;
    size_t n_stages = plan->n_ops ? plan->ops[plan->n_ops - 1].stage + 1 : 0;
    size_t threads = program->base.device->threads;
    l->starts = arena_alloc(&program->arena, n_stages * threads, sizeof *l->starts);
    l->next_starts = (const Upcoming **)arena_alloc(&program->arena, n_stages, sizeof(Upcoming *));
    if (!l->starts || !l->next_starts)
        return FAIL_MEMORY(err);
    const Upcoming *next = NULL;
    for (size_t end = plan->n_ops, first = end; end > 0; end = first) {
        size_t stage = plan->ops[end - 1].stage;
        while (first > 0 && plan->ops[first - 1].stage == stage)
            first--;
        l->next_starts[stage] = next;
        if (find_starts(program, plan->ops + first, plan->ops + end, l->starts + stage * threads))
            next = l->starts + stage * threads;
    }
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        l->has_mapped |= op->kind == OP_LOOKUP ||
                         (op_traits(op)->multiplies && op->matmul.matrix->mapped) ||
                         (op->kind == OP_EMBED && op->embed.table->mapped);
    l->disk_reads = UINT64_MAX;
    return GANDER_OK;
}

/* Asking for pages that are in memory already takes time, so it stops when the disk does. */
void lookahead_step(CpuProgram *program)
{
    Lookahead *l = &program->lookahead;
    if (!l->has_mapped || program->base.first_op > 0)
        return;
    uint64_t reads = disk_reads();
    l->reads_ahead = reads != l->disk_reads;
    l->disk_reads = reads;
    l->next_dense = 0;
    l->dense_bytes = 0;
}

static size_t matrix_bytes(const Weight *matrix)
{
    return matrix->rows * type_bytes(matrix->type, matrix->columns);
}

static size_t mapped_dense_bytes(const Op *op)
{
    return op->kind == OP_MATMUL && op->matmul.matrix->mapped ? matrix_bytes(op->matmul.matrix) : 0;
}

static void read_dense(CpuProgram *program)
{
    const Plan *plan = program->base.plan;
    Lookahead *l = &program->lookahead;
    for (; l->next_dense < plan->n_ops; l->next_dense++) {
        const Op *op = &plan->ops[l->next_dense];
        if (op >= program->stage_end && l->dense_bytes >= DENSE_AHEAD_BYTES)
            break;
        if (mapped_dense_bytes(op) && cpu_rows(program, op)->count)
            file_read_ahead(op->matmul.matrix->data, mapped_dense_bytes(op));
        l->dense_bytes += mapped_dense_bytes(op);
    }
    for (const Op *op = program->stage; op < program->stage_end; op++)
        l->dense_bytes -= mapped_dense_bytes(op);
}

static void read_table_rows(const CpuProgram *program, const Op *op)
{
    const Weight *table = op->embed.table;
    for (size_t row = 0; row < cpu_rows(program, op)->count; row++)
        file_read_ahead(matrix_row(table, (size_t)program->base.batch->tokens[row]),
                        type_bytes(table->type, table->columns));
}

/* The rows lie far apart, so the disk should have all the requests before it answers the first. */
static void read_looked_up_rows(const CpuProgram *program, const Op *op)
{
    const Weight *table = op->lookup.table;
    size_t heads = plan_width(program->base.plan, op->out[0]) / table->columns;
    for (size_t i = 0; i < cpu_rows(program, op)->count * heads; i++) {
        size_t row = lookup_row(program->base.batch, op, i / heads, i % heads);
        Weight shard = weight_entry(table, row / table->rows);
        file_read_ahead(matrix_row(&shard, row % table->rows),
                        type_bytes(table->type, table->columns));
    }
}

void lookahead_stage(CpuProgram *program)
{
    const Lookahead *l = &program->lookahead;
    bool is_few = program->base.batch->rows[ROWS_ALL].count <= DIRECT_TOKENS;
    pool_expect(program->pool, is_few ? l->next_starts[program->stage->stage] : NULL);
    if (!l->reads_ahead)
        return;
    for (const Op *op = program->stage; op < program->stage_end; op++)
        if (op->kind == OP_EMBED && op->embed.table->mapped)
            read_table_rows(program, op);
        else if (op->kind == OP_LOOKUP)
            read_looked_up_rows(program, op);
    read_dense(program);
}

static bool shares_choice(const Op *op, const Op *experts)
{
    return op->kind == OP_EXPERTS && op->matmul.chosen == experts->matmul.chosen;
}

/* An op whose input has a part for each expert follows one that has read ahead for it. */
void read_experts_ahead(const CpuProgram *program, const Op *op, const ExpertWork *work,
                        size_t count)
{
    if (!program->lookahead.reads_ahead ||
        plan_width(program->base.plan, op->matmul.x) != op->matmul.matrix->columns)
        return;
    const Plan *plan = program->base.plan;
    for (const Op *user = program->stage; user < plan->ops + plan->n_ops; user++) {
        if (!shares_choice(user, op) || !user->matmul.matrix->mapped)
            continue;
        for (size_t i = 0; i < count; i++)
            file_read_ahead(user->matmul.matrix->mapped[work[i].expert],
                            matrix_bytes(user->matmul.matrix));
    }
}
