/* Running a step on a pipeline. Its workers take turns, each with its own part of the plan. */
#include "backend/gpu/program.h"
#include "backend/placement/partition.h"

typedef struct WorkerProgram {
    GpuProgram gpu;
    Program *host;
} WorkerProgram;

typedef struct PipelineProgram {
    Partition partition;
    WorkerProgram workers[MAX_LISTED + 1];
} PipelineProgram;

typedef struct PlacedProgram {
    Program base;
    PipelineProgram pipelines[PIPELINE_COUNT];
    PipelineProgram *current; /* The latest step's. */
    Batch batch;              /* A copy of the step's, whose taps go to on_tap() below. */
} PlacedProgram;

static gander_status compile_pipeline(const Placement *placement, const Pipeline *pipeline,
                                      const Plan *whole, PipelineProgram *part, gander_error *err)
{
    TRY(partition_plan(pipeline, whole, &part->partition, err));
    for (size_t i = 0; i < pipeline->n_workers; i++) {
        Plan *plan = &part->partition.plans[i];
        WorkerProgram *worker = &part->workers[i];
        if (plan->n_ops && pipeline->workers[i].gpu)
            TRY(gpu_program_init(&worker->gpu, &pipeline->workers[i].shard, plan, err));
        else if (plan->n_ops)
            TRY(placement->host.backend->compile(&placement->host, plan, &worker->host, err));
    }
    return GANDER_OK;
}

gander_status placed_compile(const Device *device, Plan *plan, Program **out, gander_error *err)
{
    const Placement *placement = device->placement;
    PlacedProgram *program = mem_alloc(1, sizeof *program);
    if (!program)
        return FAIL_MEMORY(err);
    *out = &program->base;
    program->base = (Program){.device = device, .plan = plan};
    for (size_t i = 0; i < placement->n_pipelines; i++)
        TRY(compile_pipeline(placement, &placement->pipelines[i], plan, &program->pipelines[i],
                             err));
    return GANDER_OK;
}

void placed_release(Program *base)
{
    PlacedProgram *program = (PlacedProgram *)base;
    for (PipelineProgram *part = program->pipelines; part < program->pipelines + PIPELINE_COUNT;
         part++) {
        for (size_t i = 0; i < COUNT_OF(part->workers); i++) {
            gpu_program_free(&part->workers[i].gpu);
            program_free(part->workers[i].host);
        }
        partition_free(&part->partition);
    }
    free(program);
}

static size_t floats_of(const PlacedProgram *program, Value x)
{
    const ValueInfo *value = &program->base.plan->values[x];
    return program->batch.rows[value->rows].count * value->width;
}

static bool on_tap(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const PlacedProgram *program = context;
    if (tap->tap.probe != TRANSFER_TAP)
        return program->base.batch->on_tap(program->base.batch->context, tap, values);
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        Value x = tap->tap.values[i] ? tap->tap.values[i] : tap->out[i];
        float *transfer = program->current->partition.transfers[x].rows;
        if (floats_of(program, x))
            memcpy(tap->tap.values[i] ? transfer : values[i],
                   tap->tap.values[i] ? values[i] : transfer,
                   floats_of(program, x) * sizeof *transfer);
    }
    return true;
}

static gander_status prepare(PlacedProgram *program, gander_error *err)
{
    const Placement *placement = program->base.device->placement;
    Batch *batch = &program->batch;
    *batch = *program->base.batch;
    batch->on_tap = on_tap;
    batch->context = program;
    PipelineKind pipeline = pipeline_for(placement, batch->prefills);
    PipelineProgram *current = program->current = &program->pipelines[pipeline];
    for (Value x = 0;
         placement->pipelines[pipeline].n_workers > 1 && x < current->partition.n_transfers; x++) {
        Transfer *transfer = &current->partition.transfers[x];
        if (transfer->crosses &&
            !RESERVE(transfer->rows, transfer->capacity, floats_of(program, x)))
            return FAIL_MEMORY(err);
    }
    TRY(hand_over(placement, pipeline, program->base.plan, batch, err));
    size_t rows[ROW_SET_COUNT] = {batch->rows[ROWS_ALL].count, batch->rows[ROWS_WANTED].count};
    for (WorkerProgram *r = current->workers; r < current->workers + COUNT_OF(current->workers);
         r++) {
        if (r->gpu.gpu)
            TRY(gpu_program_prepare(&r->gpu, batch, err));
        if (r->host)
            TRY(program_reserve(r->host, rows, err));
    }
    return GANDER_OK;
}

static gander_status run_segment(PlacedProgram *program, const Segment *segment, gander_error *err)
{
    WorkerProgram *worker = &program->current->workers[segment->worker];
    Program *host = worker->host;
    if (!host)
        return gpu_program_run(&worker->gpu, segment->end_op, err);
    host->batch = &program->batch;
    host->first_op = segment->first_op;
    host->ops_left_out = host->plan->n_ops - segment->end_op;
    return host->device->backend->run(host) ? GANDER_OK : GANDER_ERROR_CANCELLED;
}

bool placed_run(Program *base)
{
    PlacedProgram *program = (PlacedProgram *)base;
    gander_error why;
    gander_status status = prepare(program, &why);
    base->changed_nothing = status != GANDER_OK;
    const Span *spans = base->batch->rows[ROWS_ALL].spans;
    for (size_t i = 0; status == GANDER_OK && i < base->batch->n_spans; i++)
        if (spans[i].slot)
            slot_forget_logits(base->device, spans[i].slot);
    for (size_t i = 0; status == GANDER_OK && i < program->current->partition.n_segments; i++)
        status = run_segment(program, &program->current->partition.segments[i], &why);
    base->failure.status = GANDER_OK;
    if (status != GANDER_OK && status != GANDER_ERROR_CANCELLED)
        base->failure = why;
    return status == GANDER_OK;
}

const float *placed_logits(const Program *base, size_t wanted_row)
{
    const PipelineProgram *current = ((const PlacedProgram *)base)->current;
    size_t last = 0;
    while (!current->partition.plans[last].logits)
        last++;
    const WorkerProgram *worker = &current->workers[last];
    return worker->host ? worker->host->device->backend->logits(worker->host, wanted_row)
                        : gpu_program_logits(&worker->gpu, wanted_row);
}
