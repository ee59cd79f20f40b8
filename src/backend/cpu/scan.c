/* Ops that go through a sequence's tokens in order, updating its state in place. A task is one
 * head, or some channels, of one sequence. */
#include "backend/cpu/program.h"
#include "base/machine.h"

enum { CONVOLUTION_CHANNELS = 512 };

static Strided from_column(Strided rows, size_t column)
{
    return (Strided){rows.data ? rows.data + column : NULL, rows.stride};
}

Scan scan_of_head(const Plan *plan, const Op *op, const Strided rows[MAX_OPERANDS + 1],
                  size_t n_tokens, size_t head)
{
    size_t keys = plan_width(plan, op->in[2]) / op->key_heads;
    size_t values = plan_width(plan, op->in[3]) / op->heads;
    size_t key = head * op->key_heads / op->heads * keys,
           own = op->kind == OP_DELTA_RULE ? head : key;
    return (Scan){
        .keys = keys,
        .values = values,
        .n_tokens = n_tokens,
        .r = from_column(rows[0], key),
        .log_decay = from_column(rows[1], own),
        .k = from_column(rows[2], key),
        .v = from_column(rows[3], head * values),
        .rate = from_column(rows[4], own),
        .erase_key = from_column(rows[5], key),
        .out = from_column(rows[MAX_OPERANDS], head * values),
    };
}

static void scan_head(const Kernels *k, const Plan *plan, const Op *op, const Strided *rows,
                      size_t n_tokens, float *slot, size_t head, void *scratch)
{
    Scan scan = scan_of_head(plan, op, rows, n_tokens, head);
    scan.state = slot + op->slot + head * scan.keys * scan.values;
    scan.scratch = scratch;
    scan_run(k, op, &scan);
}

static void run_scan(const CpuProgram *program, const Job *job, size_t task, uint8_t *scratch)
{
    const Op *op = job->op;
    const Span *span = &cpu_rows(program, op)->spans[task / op->heads];
    Strided rows[MAX_OPERANDS + 1] = {0};
    for (size_t i = 0; i < MAX_OPERANDS && op->in[i]; i++)
        rows[i] = cpu_strided(program, op->in[i], span->first_row, 0);
    rows[MAX_OPERANDS] = cpu_strided(program, op->out[0], span->first_row, 0);
    scan_head(program->kernels, program->base.plan, op, rows, span->n_rows, span->slot,
              task % op->heads, scratch);
}

void scan_jobs(CpuProgram *program, const Op *op)
{
    add_job(program, (Job){run_scan, op, program->base.batch->n_spans * op->heads});
}

size_t scan_scratch(const Plan *plan, const Op *op)
{
    size_t keys = plan_width(plan, op->in[2]) / op->key_heads;
    size_t values = plan_width(plan, op->in[3]) / op->heads;
    return ((2 * SCAN_TOKENS + WIDEST_STRIP) * keys + values) * sizeof(float);
}

/* The results, which nobody reads, follow the kernel's own scratch. */
static void recur(const Replay *replay, const Op *op, void *scratch)
{
    const Plan *plan = replay->plan;
    Strided rows[MAX_OPERANDS + 1] = {0};
    for (size_t i = 0; i < MAX_OPERANDS && op->in[i]; i++)
        rows[i] =
            (Strided){(float *)replay->journal + journal_offset(plan, op, i), plan->journal_floats};
    rows[MAX_OPERANDS] = (Strided){(float *)scratch + scan_scratch(plan, op) / sizeof(float),
                                   plan_width(plan, op->out[0])};
    for (size_t head = 0; head < op->heads; head++)
        scan_head(replay->device->own, plan, op, rows, replay->n_tokens, replay->slot, head,
                  scratch);
}

gander_status cpu_replay(const Replay *replay, gander_error *err)
{
    const Plan *plan = replay->plan;
    size_t bytes = 0;
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        size_t results = replay->n_tokens * plan_width(plan, op->out[0]) * sizeof(float);
        if (op_traits(op->kind)->writes_slot && op->heads)
            bytes = max_size(bytes, scan_scratch(plan, op) + results);
    }
    void *scratch = mem_alloc_aligned(1, bytes);
    if (!scratch)
        return FAIL_MEMORY(err);
    uint64_t callers_mode = denormals_flush();
    journal_replay(replay, recur, scratch);
    denormals_restore(callers_mode);
    free(scratch);
    return GANDER_OK;
}

static void run_convolution(const CpuProgram *program, const Job *job, size_t task,
                            uint8_t *scratch)
{
    (void)scratch;
    const Op *op = job->op;
    const Weight *taps = op->weight[0];
    size_t strips = divide_up(taps->columns, CONVOLUTION_CHANNELS);
    size_t first = task % strips * CONVOLUTION_CHANNELS;
    const Span *span = &cpu_rows(program, op)->spans[task / strips];
    program->kernels->convolve(&(Convolution){
        .width = min_size(CONVOLUTION_CHANNELS, taps->columns - first),
        .n_tokens = span->n_rows,
        .n_taps = taps->rows,
        .taps = {(float *)taps->data + first, taps->columns},
        .window = {span->slot + op->slot + first, taps->columns},
        .x = cpu_strided(program, op->in[0], span->first_row, first),
        .out = cpu_strided(program, op->out[0], span->first_row, first),
        .bias = op->weight[1] ? (const float *)op->weight[1]->data + first : NULL,
        .activation = op->activation,
    });
}

void convolution_jobs(CpuProgram *program, const Op *op)
{
    size_t strips = divide_up(op->weight[0]->columns, CONVOLUTION_CHANNELS);
    add_job(program, (Job){run_convolution, op, program->base.batch->n_spans * strips});
}
