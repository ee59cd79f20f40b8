/* The passes that every backend wants done to a recorded plan. */
#include "plan/plan.h"

#include <string.h>

/* What the passes know of a value. */
typedef struct Usage {
    size_t readers;
    size_t producer; /* The index of its op. */
    bool all_rows;   /* Some reader needs every row. */
    Value selected;  /* Its wanted rows, once an op has asked for them. */
} Usage;

/* An op that writes state or calls hooks must run, and on every row. */
static bool has_effect(const Op *op)
{
    return op_traits(op)->state != STATE_NONE || op->kind == OP_TAP;
}

/* Drops the ops whose results nobody reads, and counts the readers that remain. */
static void drop_unread(Plan *p, Usage *usage)
{
    usage[p->logits].readers = 1;
    size_t first_kept = p->n_ops;
    for (size_t i = p->n_ops; i-- > 0;) {
        Op op = p->ops[i];
        bool needed = has_effect(&op);
        FOR_EACH_RESULT (out, &op)
            needed |= usage[*out].readers > 0;
        if (!needed)
            continue;
        FOR_EACH_INPUT (in, &op)
            usage[*in].readers++;
        p->ops[--first_kept] = op;
    }
    p->n_ops -= first_kept;
    memmove(p->ops, p->ops + first_kept, p->n_ops * sizeof *p->ops);
}

/* A matmul applies its bias, activation and residual in that order, so it can take on only what
 * comes later than all that it has. Experts take only an activation. */
static bool absorb(Op *op, const Op *next)
{
    MatmulOp *m = &op->matmul;
    Value product = op->out[0];
    if (!op_traits(op)->multiplies || m->residual || (m->chosen && next->kind != OP_ACTIVATE))
        return false;
    if (next->kind == OP_BIAS && next->by_vector.x == product && !m->bias && !m->activation)
        m->bias = next->by_vector.vector;
    else if (next->kind == OP_ACTIVATE && next->activate.x == product && !m->activation)
        m->activation = next->activate.activation;
    else if (next->kind == OP_ADD && (next->binary.a == product || next->binary.b == product))
        m->residual = next->binary.a == product ? next->binary.b : next->binary.a;
    else
        return false;
    op->out[0] = next->out[0];
    return true;
}

static void fold_into_matmuls(Plan *p, const Usage *usage)
{
    size_t kept = 0;
    for (size_t i = 0; i < p->n_ops; i++) {
        Op *last = kept ? &p->ops[kept - 1] : NULL;
        bool open = last && usage[last->out[0]].readers == 1;
        if (!open || !absorb(last, &p->ops[i]))
            p->ops[kept++] = p->ops[i];
    }
    p->n_ops = kept;
}

/* An op needs every row only if they reach the state or a hook through it. */
static void choose_rows(Plan *p, Usage *usage)
{
    for (size_t i = p->n_ops; i-- > 0;) {
        Op *op = &p->ops[i];
        bool all_rows = has_effect(op);
        FOR_EACH_RESULT (out, op)
            all_rows |= usage[*out].all_rows;
        op->rows = all_rows ? ROWS_ALL : ROWS_WANTED;
        FOR_EACH_RESULT (out, op)
            p->values[*out].rows = op->rows;
        FOR_EACH_INPUT (in, op)
            usage[*in].all_rows |= all_rows;
    }
}

static Value wanted_rows_of(Plan *p, Usage *usage, Value x)
{
    if (p->values[x].rows == ROWS_WANTED || plan_width(p, x) == 0)
        return x;
    if (!usage[x].selected) {
        Value selected = usage[x].selected = plan_add_value(p, plan_width(p, x));
        p->values[selected].rows = ROWS_WANTED;
        plan_add_op(p, &(Op){OP_SELECT, .select = {x}, .out = {selected}, .rows = ROWS_WANTED});
    }
    return usage[x].selected;
}

static void insert_selections(Plan *p, Usage *usage)
{
    Op *ops = p->ops;
    size_t n_ops = p->n_ops;
    p->ops = NULL;
    p->n_ops = p->op_capacity = p->journal_floats = 0;
    for (size_t i = 0; i < n_ops; i++) {
        p->layer = ops[i].layer;
        if (ops[i].rows == ROWS_WANTED)
            FOR_EACH_INPUT (in, &ops[i])
                *in = wanted_rows_of(p, usage, *in);
        plan_add_op(p, &ops[i]);
    }
    p->layer = NO_LAYER;
    p->logits = wanted_rows_of(p, usage, p->logits);
    free(ops);
}

/* Puts each op in the earliest stage that its inputs allow. That groups independent matmuls, and
 * chains row-wise ops. A tap has a stage to itself, so hooks fire in the model's order. */
static void assign_stages(Plan *p, Usage *usage)
{
    size_t earliest = 0, n_stages = 0;
    for (size_t i = 0; i < p->n_ops; i++) {
        Op *op = &p->ops[i];
        bool can_chain = op_traits(op)->row_wise && !op_traits(op)->reads_other_rows;
        op->stage = op->kind == OP_TAP ? n_stages : earliest;
        FOR_EACH_INPUT (in, op) {
            const Op *producer = &p->ops[usage[*in].producer];
            bool chained = can_chain && op_traits(producer)->row_wise;
            op->stage = max_size(op->stage, producer->stage + !chained);
        }
        FOR_EACH_RESULT (out, op)
            usage[*out].producer = i;
        n_stages = max_size(n_stages, op->stage + 1);
        if (op->kind == OP_TAP)
            earliest = n_stages;
    }
}

/* Stable, so that a chain stays in order; and quick, as ops move only within their layer. */
static void sort_by_stage(Plan *p)
{
    for (size_t i = 1; i < p->n_ops; i++) {
        Op op = p->ops[i];
        size_t at = i;
        for (; at > 0 && p->ops[at - 1].stage > op.stage; at--)
            p->ops[at] = p->ops[at - 1];
        p->ops[at] = op;
    }
}

gander_status plan_optimize(Plan *p, gander_error *err)
{
    /* Each value may gain a selection. */
    Usage *usage = p->out_of_memory ? NULL : mem_alloc(2 * p->n_values, sizeof *usage);
    if (!usage)
        return FAIL_MEMORY(err);
    drop_unread(p, usage);
    fold_into_matmuls(p, usage);
    choose_rows(p, usage);
    insert_selections(p, usage);
    if (!p->out_of_memory) {
        assign_stages(p, usage);
        sort_by_stage(p);
    }
    free(usage);
    return p->out_of_memory ? FAIL_MEMORY(err) : GANDER_OK;
}

gander_status plan_restage(Plan *p, gander_error *err)
{
    Usage *usage = mem_alloc(p->n_values, sizeof *usage);
    if (!usage)
        return FAIL_MEMORY(err);
    assign_stages(p, usage);
    sort_by_stage(p);
    free(usage);
    return GANDER_OK;
}

size_t place_buffer(LiveBuffers *live, size_t stage, size_t size, size_t last_stage)
{
    size_t kept = 0, at = 0, start = 0;
    LiveBuffer *list = live->list;
    for (size_t i = 0; i < live->count; i++)
        if (list[i].last_stage >= stage)
            list[kept++] = list[i];
    for (; at < kept && list[at].start - start < size; at++)
        start = list[at].end;
    memmove(list + at + 1, list + at, (kept - at) * sizeof *list);
    list[at] = (LiveBuffer){start, start + size, last_stage};
    live->count = kept + 1;
    return start;
}

gander_status plan_assign_buffers(Plan *p, const size_t *row_bytes, gander_error *err)
{
    size_t *last_stage = mem_alloc(p->n_values, sizeof *last_stage);
    LiveBuffer *room = mem_alloc(ROW_SET_COUNT * p->n_values, sizeof *room);
    if (!last_stage || !room) {
        free(last_stage);
        free(room);
        return FAIL_MEMORY(err);
    }
    for (Op *op = p->ops; op < p->ops + p->n_ops; op++) {
        FOR_EACH_INPUT (in, op)
            last_stage[*in] = op->stage;
        FOR_EACH_RESULT (out, op)
            last_stage[*out] = op->stage;
    }
    last_stage[p->logits] = SIZE_MAX;

    LiveBuffers arenas[ROW_SET_COUNT] = {{room}, {room + p->n_values}};
    for (Op *op = p->ops; op < p->ops + p->n_ops; op++) {
        FOR_EACH_RESULT (out, op) {
            size_t size = round_up(row_bytes[*out], CACHE_LINE);
            size_t offset = place_buffer(&arenas[op->rows], op->stage, size, last_stage[*out]);
            p->values[*out].offset = offset;
            p->arena_row_bytes[op->rows] = max_size(p->arena_row_bytes[op->rows], offset + size);
        }
    }
    free(last_stage);
    free(room);
    return GANDER_OK;
}
