#include "backend/placement/partition.h"

#include "plan/passes.h"

typedef struct Partitioner {
    const Pipeline *pipeline;
    const Plan *whole;
    Partition *partition;
    Worker **owners;   /* Of each op. */
    size_t *order;     /* In which the ops run. */
    uint32_t *readers; /* Of each value: a bit for each worker. */
    uint32_t *holders; /* The same, for those that have it so far. */
    bool out_of_memory;
} Partitioner;

static uint32_t bit_of(const Partitioner *s, size_t op)
{
    return 1u << (s->owners[op] - s->pipeline->workers);
}

static bool is_ready(const Partitioner *s, const Op *op)
{
    FOR_EACH_INPUT (x, op)
        if (!s->holders[*x])
            return false;
    return true;
}

/* A worker does all that it can before the next one starts. No op moves past a tap. */
static void order_ops(Partitioner *s)
{
    const Plan *plan = s->whole;
    for (size_t i = 0; i < plan->n_ops; i++)
        s->order[i] = i;
    for (size_t done = 0; done < plan->n_ops;) {
        const Worker *worker = s->owners[s->order[done]];
        for (size_t i = done; i < plan->n_ops; i++) {
            size_t index = s->order[i];
            const Op *op = &plan->ops[index];
            bool goes = s->owners[index] == worker && is_ready(s, op);
            if (op->kind == OP_TAP && (!goes || i > done))
                break;
            if (!goes)
                continue;
            memmove(s->order + done + 1, s->order + done, (i - done) * sizeof *s->order);
            s->order[done++] = index;
            FOR_EACH_RESULT (x, op)
                s->holders[*x] = bit_of(s, index);
            FOR_EACH_INPUT (x, op)
                s->readers[*x] |= bit_of(s, index);
        }
    }
}

static void append(Partitioner *s, Plan *plan, const Op *op)
{
    s->out_of_memory |= !RESERVE(plan->ops, plan->op_capacity, plan->n_ops + 1);
    if (!s->out_of_memory)
        plan->ops[plan->n_ops++] = *op;
}

/* Values of one row set share a tap, if it is the plan's last op and has room. */
static void add_transfer(Partitioner *s, Plan *plan, size_t segment_start, Value x, bool leaves)
{
    Op *tap = plan->n_ops > segment_start ? &plan->ops[plan->n_ops - 1] : NULL;
    RowSet rows = plan->values[x].rows;
    if (!tap || tap->kind != OP_TAP || tap->tap.probe != TRANSFER_TAP || tap->rows != rows ||
        tap->out[MAX_OPERANDS - 1] || (tap->tap.values[0] != NO_VALUE) != leaves) {
        append(s, plan, &(Op){OP_TAP, .tap = {.probe = TRANSFER_TAP}, .rows = rows});
        if (s->out_of_memory)
            return;
        tap = &plan->ops[plan->n_ops - 1];
    }
    size_t i = 0;
    while (tap->out[i])
        i++;
    tap->tap.values[i] = leaves ? x : NO_VALUE;
    tap->out[i] = leaves ? plan_add_value(plan, plan_width(plan, x)) : x;
    plan->values[tap->out[i]].rows = rows;
    s->out_of_memory |= plan->out_of_memory;
    s->partition->transfers[x].crosses = true;
}

static void add_segment(Partitioner *s, size_t first, size_t end)
{
    Partition *partition = s->partition;
    size_t worker = (size_t)(s->owners[s->order[first]] - s->pipeline->workers);
    uint32_t bit = bit_of(s, s->order[first]);
    Plan *plan = &partition->plans[worker];
    size_t start = plan->n_ops;
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_INPUT (x, op) {
            if (!(s->holders[*x] & bit))
                add_transfer(s, plan, start, *x, false);
            s->holders[*x] |= bit;
        }
    }
    for (size_t i = first; i < end; i++)
        append(s, plan, &s->whole->ops[s->order[i]]);
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_RESULT (x, op) {
            if (s->readers[*x] & ~bit)
                add_transfer(s, plan, start, *x, true);
            plan->logits = *x == s->whole->logits ? *x : plan->logits;
        }
    }
    if (end < s->whole->n_ops && !s->out_of_memory && plan->ops[plan->n_ops - 1].kind != OP_TAP)
        append(s, plan,
               &(Op){OP_TAP, .tap = {.probe = TRANSFER_TAP}}); /* A GPU can stop only at a tap. */
    s->out_of_memory |=
        !RESERVE(partition->segments, partition->segment_capacity, partition->n_segments + 1);
    if (!s->out_of_memory)
        partition->segments[partition->n_segments++] = (Segment){worker, start, plan->n_ops};
}

static bool begin_plan(Plan *plan, const Plan *whole)
{
    *plan = *whole;
    plan->ops = NULL;
    plan->n_ops = plan->op_capacity = 0;
    plan->logits = NO_VALUE;
    plan->values = mem_alloc(plan->value_capacity = whole->n_values, sizeof *plan->values);
    /* A worker may get no ops, and the passes expect an array all the same. */
    return plan->values && RESERVE(plan->ops, plan->op_capacity, 1) &&
           memcpy(plan->values, whole->values, whole->n_values * sizeof *plan->values);
}

static gander_status cut_plan(Partitioner *s, gander_error *err)
{
    size_t n_ops = s->whole->n_ops;
    TRY(assign_ops(s->pipeline, s->whole, s->owners, err));
    for (size_t i = 0; i < s->pipeline->n_workers; i++)
        if (!begin_plan(&s->partition->plans[i], s->whole))
            return FAIL_MEMORY(err);
    order_ops(s);
    for (size_t first = 0, end = 0; first < n_ops && !s->out_of_memory; first = end) {
        while (end < n_ops && s->owners[s->order[end]] == s->owners[s->order[first]])
            end++;
        add_segment(s, first, end);
    }
    if (s->out_of_memory)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < s->pipeline->n_workers; i++)
        TRY(plan_restage(&s->partition->plans[i], err));
    return GANDER_OK;
}

gander_status partition_plan(const Pipeline *pipeline, const Plan *whole, Partition *partition,
                             gander_error *err)
{
    Partitioner s = {pipeline,
                     whole,
                     partition,
                     (Worker **)mem_alloc(whole->n_ops, sizeof(Worker *)),
                     mem_alloc(whole->n_ops, sizeof *s.order),
                     mem_alloc(whole->n_values, sizeof *s.readers),
                     mem_alloc(whole->n_values, sizeof *s.holders)};
    partition->transfers = mem_alloc(whole->n_values, sizeof *partition->transfers);
    partition->n_transfers = partition->transfers ? whole->n_values : 0;
    gander_status status = s.owners && s.order && s.readers && s.holders && partition->transfers
                               ? cut_plan(&s, err)
                               : FAIL_MEMORY(err);
    free((void *)s.owners);
    free(s.order);
    free(s.readers);
    free(s.holders);
    return status;
}

void partition_free(Partition *partition)
{
    for (size_t i = 0; i < COUNT_OF(partition->plans); i++) {
        free(partition->plans[i].ops);
        free(partition->plans[i].values);
    }
    for (size_t i = 0; i < partition->n_transfers; i++)
        free(partition->transfers[i].rows);
    free(partition->transfers);
    free(partition->segments);
}
