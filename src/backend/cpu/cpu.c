/* The CPU backend: choosing kernels, laying out values, and running stages. */
#include "backend/cpu/cache.h"
#include "backend/cpu/program.h"

#include <string.h>

_Static_assert((int)PANEL_ROWS == (int)WEIGHT_ROW_GROUP, "a group of rows is packed as one panel");

static void cpu_open(Device *device)
{
    const Isa *isa = isa_named(device->isa); /* device_open() has checked the name. */
    device->isa = isa->name;
    device->own = device->only_prefills && device->precision == GANDER_PRECISION_FAST
                      ? isa_prefill_kernels(isa)
                      : isa_kernels(isa, device->precision);
}

/* An odd number of cache lines, so that a column's rows do not crowd into a few cache sets. */
static size_t padded(size_t bytes)
{
    return bytes ? (divide_up(bytes, CACHE_LINE) | 1) * CACHE_LINE : 0;
}

static void keep_floats(CpuProgram *program, Value x)
{
    size_t width = plan_width(program->base.plan, x);
    if (!program->storage[x].float_stride)
        program->storage[x].float_stride = padded(width * sizeof(float)) / sizeof(float);
}

/* Other ops cannot quantise as they go, since their tasks do not end on block boundaries. */
static bool quantizes_results(const Op *op)
{
    return op_traits(op)->multiplies ? multiplier_quantizes(op) : op_traits(op)->row_wise;
}

static void choose_storage(CpuProgram *program, const Op *op)
{
    const Plan *plan = program->base.plan;
    bool takes_blocks =
        op_traits(op)->multiplies && cpu_takes_blocks(program->base.device, op->matmul.matrix);
    FOR_EACH_INPUT (x, op) {
        if (takes_blocks && x == &op->matmul.x)
            program->storage[*x].block_stride =
                padded(plan_width(plan, *x) / QUANT_BLOCK * sizeof(ActivationBlock));
        else
            keep_floats(program, *x);
    }
    if (op->kind == OP_EXPERTS)
        program->storage[op->matmul.chosen].choice_bytes =
            plan_width(plan, op->matmul.chosen) * sizeof(Choice);
    program->storage[op->out[0]].sparse = op_activation(op) == ACT_RELU_SQUARED;
    for (size_t i = 0; op->kind == OP_TAP && i < MAX_OPERANDS; i++) /* Hooks see dense rows. */
        program->storage[op->out[i]].float_stride = plan_width(plan, op->out[i]);
    if (!quantizes_results(op))
        keep_floats(program, op->out[0]);
}

typedef struct OpTasks {
    void (*add_tasks)(CpuProgram *program, const Op *op);
    size_t (*scratch)(const Plan *plan, const Op *op);
} OpTasks;

static OpTasks op_tasks(const Op *op)
{
    switch (op->kind) {
    case OP_MATMUL:
        return (OpTasks){matmul_tasks, matmul_scratch};
    case OP_EXPERTS:
        return (OpTasks){experts_tasks, matmul_scratch};
    case OP_ATTENTION:
        return (OpTasks){attention_tasks, attention_scratch};
    case OP_LATENT_ATTENTION:
        return (OpTasks){latent_tasks, latent_scratch};
    case OP_CHOOSE_BLOCKS:
        return (OpTasks){indexer_tasks, indexer_scratch};
    case OP_RECURRENCE:
        return (OpTasks){scan_tasks, scan_scratch};
    case OP_CONVOLVE:
        return (OpTasks){convolution_tasks, chain_scratch};
    default:
        return (OpTasks){chain_tasks, chain_scratch};
    }
}

static gander_status lay_out(CpuProgram *program, Plan *plan, gander_error *err)
{
    size_t *row_bytes = mem_alloc(plan->n_values, sizeof *row_bytes);
    if (!row_bytes)
        return FAIL_MEMORY(err);
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        choose_storage(program, op);
        program->scratch_bytes =
            max_size(program->scratch_bytes, padded(op_tasks(op).scratch(plan, op)));
    }
    keep_floats(program, plan->logits);
    size_t widest_sparse = 0;
    for (Value x = 0; x < plan->n_values; x++) {
        const Storage *s = &program->storage[x];
        row_bytes[x] = s->float_stride * sizeof(float) + s->block_stride + s->choice_bytes;
        widest_sparse = max_size(widest_sparse, s->sparse ? plan_width(plan, x) : 0);
    }
    program->nonzeros.items = mem_alloc(widest_sparse, sizeof *program->nonzeros.items);
    gander_status status =
        program->nonzeros.items ? plan_assign_buffers(plan, row_bytes, err) : FAIL_MEMORY(err);
    free(row_bytes);
    return status;
}

static gander_status prepare_multipliers(CpuProgram *program, Plan *plan, gander_error *err)
{
    program->multipliers = arena_alloc(&program->arena, plan->n_ops, sizeof *program->multipliers);
    if (!program->multipliers)
        return FAIL_MEMORY(err);
    TRY(fuse_gates(program, plan, err));
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        Multiplier *m = multiplier_of(program, op);
        if (op->kind == OP_EXPERTS && !is_fused_away(op) &&
            !(m->work = arena_alloc(&program->arena, op->matmul.matrix->count, sizeof *m->work)))
            return FAIL_MEMORY(err);
    }
    return GANDER_OK;
}

static gander_status cpu_compile(const Device *device, Plan *plan, Program **out, gander_error *err)
{
    CpuProgram *program = mem_alloc(1, sizeof *program);
    if (!program)
        return FAIL_MEMORY(err);
    *out = &program->base;
    program->base = (Program){.device = device, .plan = plan};
    program->kernels = device->own;
    program->storage = mem_alloc(plan->n_values, sizeof *program->storage);
    program->sets = mem_alloc(2 * plan->n_ops, sizeof *program->sets);
    if (!program->storage || !program->sets)
        return FAIL_MEMORY(err);
    TRY(prepare_multipliers(program, plan, err));
    TRY(lay_out(program, plan, err));
    TRY(lookahead_begin(program, err));
    TRY(indexer_begin(program, err));
    program->scratch = pages_alloc(device->threads * program->scratch_bytes);
    return program->scratch ? pool_create(device->threads, &program->pool, err) : FAIL_MEMORY(err);
}

static void cpu_release(Program *base)
{
    CpuProgram *program = (CpuProgram *)base;
    pool_free(program->pool);
    pages_free(program->scratch, base->device->threads * program->scratch_bytes);
    arena_free(&program->arena);
    free(program->storage);
    free(program->sets);
    free(program->nonzeros.items);
    free(program);
}

static void run_task(void *context, size_t task, size_t thread)
{
    const CpuProgram *program = context;
    const TaskSet *set = program->sets;
    for (; task >= set->n_tasks; set++)
        task -= set->n_tasks;
    uint8_t *scratch = program->scratch + thread * program->scratch_bytes;
    /* A chain of row-wise ops times each of them itself. */
    bool timed = program->base.seconds && !op_traits(set->op)->row_wise;
    double start = timed ? seconds_now() : 0;
    set->run(program, set, task, scratch);
    if (timed)
        cpu_account(program, set->op, scratch, start);
}

static void run_tasks(CpuProgram *program)
{
    size_t n_tasks = 0;
    for (size_t i = 0; i < program->n_sets; i++)
        n_tasks += program->sets[i].n_tasks;
    pool_run(program->pool, n_tasks, run_task, program);
    program->n_sets = 0;
}

/* Hooks run in the caller's floating-point mode. */
static bool run_tap(const CpuProgram *program, const Op *op, uint64_t callers_mode)
{
    const Batch *batch = program->base.batch;
    float *values[MAX_OPERANDS] = {0};
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++) {
        size_t width = plan_width(program->base.plan, op->tap.values[i]);
        values[i] = cpu_floats(program, op->out[i], 0);
        for (size_t row = 0; op->tap.values[i] && row < batch->rows[op->rows].count; row++)
            memcpy(values[i] + row * width, cpu_floats(program, op->tap.values[i], row),
                   width * sizeof(float));
    }
    denormals_restore(callers_mode);
    bool go_on = batch->on_tap(batch->context, op, values);
    denormals_flush();
    return go_on;
}

static const float *row_of(const Program *base, Value x, size_t row)
{
    return cpu_floats((const CpuProgram *)base, x, row);
}

static bool run_stage(CpuProgram *program, uint64_t callers_mode)
{
    bool has_chain[ROW_SET_COUNT] = {false};
    lookahead_stage(program);
    for (const Op *op = program->stage; op < program->stage_end; op++) {
        if (cpu_rows(program, op)->count == 0 || is_fused_away(op))
            continue;
        if (op_writes_slot(op))
            journal_record(&program->base, op, row_of);
        if (op->kind == OP_TAP) {
            if (!run_tap(program, op, callers_mode))
                return false;
        } else if (!op_traits(op)->row_wise || !has_chain[op->rows]) {
            /* The first row-wise op's tasks run the whole chain. */
            has_chain[op->rows] |= op_traits(op)->row_wise;
            op_tasks(op).add_tasks(program, op);
        }
    }
    run_tasks(program);
    for (const Op *op = program->stage; op < program->stage_end; op++) {
        if (op->kind == OP_CHOOSE_BLOCKS)
            indexer_merge_tasks(program, op);
        else if (!quantizes_results(op))
            quantize_tasks(program, op);
    }
    run_tasks(program);
    return true;
}

static bool cpu_run(Program *base)
{
    CpuProgram *program = (CpuProgram *)base;
    const Op *end = base->plan->ops + base->plan->n_ops - base->ops_left_out;
    uint64_t callers_mode = denormals_flush();
    bool going = true;
    lookahead_step(program);
    program->stage_end = base->plan->ops + base->first_op;
    while (going && program->stage_end < end) {
        program->stage = program->stage_end;
        while (program->stage_end < end && program->stage_end->stage == program->stage->stage)
            program->stage_end++;
        going = run_stage(program, callers_mode);
    }
    denormals_restore(callers_mode);
    return going;
}

static const float *cpu_logits(const Program *base, size_t wanted_row)
{
    return cpu_floats((const CpuProgram *)base, base->plan->logits, wanted_row);
}

static gander_status cpu_read_rows(const Device *device, const Weight *matrix, size_t first_row,
                                   size_t n_rows, float *rows, gander_error *err)
{
    (void)device, (void)err;
    unpack_rows(rows, matrix, first_row, n_rows);
    return GANDER_OK;
}

const Backend cpu_backend = {
    .name = "cpu",
    .description = "this processor, with kernels chosen for it",
    .has_read_only_slots = true,
    .open = cpu_open,
    .matrix_bytes = packed_bytes,
    .store_rows = pack_panel,
    .read_rows = cpu_read_rows,
    .cache_page_bytes = cache_page_bytes,
    .read_entry = cache_read_entry,
    .write_entry = cache_write_entry,
    .compile = cpu_compile,
    .release = cpu_release,
    .run = cpu_run,
    .logits = cpu_logits,
    .replay = cpu_replay,
    .measure = cpu_measure,
};
