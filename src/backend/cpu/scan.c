/* Ops that go through a sequence's tokens in order, updating its state in place. A task is one
 * head, or some channels, of one sequence. */
#include "backend/cpu/program.h"

#include <string.h>

enum { CONVOLUTION_CHANNELS = 512 };

/* A task's scratch: the kernel's own, a copy of one head's state, and one token's results. */
typedef struct Scratch {
    float *kernel, *state, *results;
} Scratch;

static Scratch carve_scratch(Carving *from, const RecurrenceOp *r)
{
    Scratch s = {carve(from, (2 * SCAN_TOKENS + WIDEST_STRIP) * r->key_size + r->value_size)};
    s.state = carve(from, r->key_size * r->value_size);
    s.results = carve(from, r->heads * r->value_size);
    return s;
}

size_t scan_scratch(const Plan *plan, const Op *op)
{
    (void)plan;
    Carving counted = {.only_counts = true};
    carve_scratch(&counted, &op->recurrence);
    return counted.used;
}

static void scan_head(const Kernels *k, const Op *op, Scan scan, float *slot,
                      bool slot_is_read_only, size_t head, Scratch scratch)
{
    size_t size = scan.keys * scan.values;
    scan.state = slot + op->slot.first + head * size;
    scan.next_state = (uintptr_t)(scan.state + size);
    scan.scratch = scratch.kernel;
    if (slot_is_read_only)
        scan.state = memcpy(scratch.state, scan.state, size * sizeof *scan.state);
    scan_run(k, op->recurrence.rule, &scan);
}

typedef struct InStep {
    const CpuProgram *program;
    size_t first_row;
} InStep;

static Strided locate_in_step(const void *context, Value x)
{
    const InStep *step = context;
    return cpu_strided(step->program, x, step->first_row, 0);
}

static void run_scan(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    const Op *op = set->op;
    const Span *span = &cpu_rows(program, op)->spans[task / op->recurrence.heads];
    size_t head = task % op->recurrence.heads;
    InStep step = {program, span->first_row};
    Scan scan = scan_of_head(&op->recurrence, locate_in_step, &step,
                             locate_in_step(&step, op->out[0]), span->n_rows, head);
    scan_head(program->kernels, op, scan, span->slot, span->slot_is_read_only, head,
              carve_scratch(&(Carving){scratch}, &op->recurrence));
}

void scan_tasks(CpuProgram *program, const Op *op)
{
    add_task_set(program,
                 (TaskSet){run_scan, op, program->base.batch->n_spans * op->recurrence.heads});
}

typedef struct InJournal {
    const Replay *replay;
    const Op *op;
    uint8_t *scratch; /* `scratch_bytes` for each thread. */
    size_t scratch_bytes;
} InJournal;

static Strided locate_in_journal(const void *context, Value x)
{
    const InJournal *j = context;
    const Plan *plan = j->replay->plan;
    return (Strided){(float *)j->replay->journal + journal_offset(plan, j->op, x),
                     plan->journal_floats};
}

static void replay_head(void *context, size_t head, size_t thread)
{
    const InJournal *j = context;
    const RecurrenceOp *r = &j->op->recurrence;
    Scratch scratch = carve_scratch(&(Carving){j->scratch + thread * j->scratch_bytes}, r);
    Strided out = {scratch.results}; /* Nobody reads the results, so all tokens share one row. */
    Scan scan = scan_of_head(r, locate_in_journal, j, out, j->replay->n_tokens, head);
    scan_head(j->replay->device->own, j->op, scan, j->replay->slot, false, head, scratch);
}

static void recur(const Replay *replay, const Op *op, void *scratch)
{
    const CpuProgram *program = (const CpuProgram *)replay->program;
    if (program) {
        InJournal j = {replay, op, program->scratch, program->scratch_bytes};
        pool_run(program->pool, op->recurrence.heads, replay_head, &j);
        return;
    }
    for (size_t head = 0; head < op->recurrence.heads; head++)
        replay_head(&(InJournal){replay, op, scratch}, head, 0);
}

gander_status cpu_replay(const Replay *replay, gander_error *err)
{
    const Plan *plan = replay->plan;
    size_t bytes = 0;
    for (const Op *op = plan->ops; !replay->program && op < plan->ops + plan->n_ops; op++)
        if (op_traits(op)->state == STATE_MATRIX)
            bytes = max_size(bytes, scan_scratch(plan, op));
    void *scratch = bytes ? mem_alloc_aligned(1, bytes) : NULL;
    if (bytes && !scratch)
        return FAIL_MEMORY(err);
    uint64_t callers_mode = denormals_flush();
    journal_replay(replay, recur, scratch);
    denormals_restore(callers_mode);
    free(scratch);
    return GANDER_OK;
}

static void run_convolution(const CpuProgram *program, const TaskSet *set, size_t task,
                            uint8_t *scratch)
{
    (void)scratch;
    const Op *op = set->op;
    const Weight *taps = op->convolve.taps;
    size_t strips = divide_up(taps->columns, CONVOLUTION_CHANNELS);
    size_t first = task % strips * CONVOLUTION_CHANNELS;
    const Span *span = &cpu_rows(program, op)->spans[task / strips];
    program->kernels->convolve(&(Convolution){
        .width = min_size(CONVOLUTION_CHANNELS, taps->columns - first),
        .n_tokens = span->n_rows,
        .n_taps = taps->rows,
        .dilation = op->convolve.dilation,
        .taps = {(float *)taps->data + first, taps->columns},
        .window = {span->slot + op->slot.first + first, taps->columns},
        .x = cpu_strided(program, op->convolve.x, span->first_row, first),
        .out = cpu_strided(program, op->out[0], span->first_row, first),
        .bias = op->convolve.bias ? vector_floats(op->convolve.bias) + first : NULL,
        .activation = op->convolve.activation,
        .window_is_read_only = span->slot_is_read_only,
    });
}

void convolution_tasks(CpuProgram *program, const Op *op)
{
    size_t strips = divide_up(op->convolve.taps->columns, CONVOLUTION_CHANNELS);
    add_task_set(program, (TaskSet){run_convolution, op, program->base.batch->n_spans * strips});
}
