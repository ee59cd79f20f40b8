#include "backend/gpu/program.h"

#include <math.h>

/* In fixed point, so that F32 hardware finds the angle at any position as exactly as double. */
static gander_status store_turns(GpuProgram *program, const Weight *frequencies, gander_error *err)
{
    size_t bytes = frequencies->columns * sizeof(uint64_t);
    uint8_t *turns;
    TRY(gpu_allocate(program->gpu, bytes, &program->turns, err));
    TRY(gpu_stage(program->gpu, program->turns->address, bytes, &turns, err));
    for (size_t i = 0; i < frequencies->columns; i++) {
        double each = ((const float *)frequencies->data)[i] / (2 * M_PI), part = each - floor(each);
        uint64_t fixed = part < 1 ? (uint64_t)(part * 0x1p64) : 0;
        memcpy(turns + i * sizeof fixed, &fixed, sizeof fixed);
    }
    return GANDER_OK;
}

gander_status gpu_program_init(GpuProgram *program, const Holding *holding, const Plan *plan,
                               gander_error *err)
{
    *program = (GpuProgram){holding, holding->gpu, plan};
    gander_status status = GANDER_OK;
    pthread_mutex_lock(&program->gpu->lock);
    for (size_t i = 0; i < plan->n_ops && !program->turns && !status; i++)
        if (plan->ops[i].kind == OP_ANGLES)
            status = store_turns(program, plan->ops[i].angles.frequencies, err);
    pthread_mutex_unlock(&program->gpu->lock);
    return status;
}

void gpu_program_free(GpuProgram *program)
{
    Gpu *gpu = program->gpu;
    if (!gpu)
        return;
    pthread_mutex_lock(&gpu->lock);
    drop_recordings(program);
    gpu_release(gpu, program->turns);
    gpu_release(gpu, program->arena);
    gpu_release_host(gpu, &program->mailbox);
    pthread_mutex_unlock(&gpu->lock);
}

gander_status gpu_program_prepare(GpuProgram *program, const Batch *batch, gander_error *err)
{
    program->batch = batch;
    program->next_leg = 0;
    StepShape shape = shape_of(program);
    pthread_mutex_lock(&program->gpu->lock);
    gander_status status = find_recording(program, &shape, err);
    if (status == GANDER_OK)
        status = fill_tables(program, err);
    pthread_mutex_unlock(&program->gpu->lock);
    return status;
}

static void claim_sequences(const GpuProgram *program)
{
    const Holding *h = program->holding;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++) {
        if (span->slot)
            mirror_of(h, span->slot)->freshness = MIRROR_NEWER;
        size_t end = h->page_bytes && span->pages ? span->position + span->n_rows : 0;
        for (size_t i = span->position / PAGE_TOKENS; i < divide_up(end, PAGE_TOKENS); i++)
            mirror_of(h, span->pages[i])->freshness = MIRROR_NEWER;
    }
}

static gander_status fetch_for_tap(const GpuProgram *program, const TapAccess *access,
                                   gander_error *err)
{
    const Holding *h = program->holding;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++) {
        if (access->slot.count)
            TRY(mirror_read_floats(h, span->slot, access->slot.first, access->slot.count, err));
        size_t end = access->reads_cache ? span->position + span->n_rows : 0;
        for (size_t i = 0; i < divide_up(end, PAGE_TOKENS); i++)
            if (mirror_of(h, span->pages[i])->freshness == MIRROR_NEWER)
                TRY(mirror_read_cache(h, access->cache, span->pages[i], err));
    }
    return GANDER_OK;
}

static gander_status return_from_tap(const GpuProgram *program, const TapAccess *access,
                                     gander_error *err)
{
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (size_t i = 0; access->writes_slot && i < program->batch->n_spans; i++)
        TRY(gpu_write(program->gpu,
                      slot_address(program->holding, spans[i].slot) +
                          access->slot.first * sizeof(float),
                      spans[i].slot + access->slot.first, access->slot.count * sizeof(float), err));
    return gpu_flush(program->gpu, err);
}

/* Without the lock, since a hook may use the GPU itself. */
static gander_status call_tap(const GpuProgram *program, const Op *tap, gander_error *err)
{
    const Recording *r = program->recordings;
    float *values[MAX_OPERANDS] = {0};
    size_t offset = r->mailbox.values;
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        values[i] = in_mailbox(program, offset);
        offset += tap_value_bytes(program->plan, &r->shape, tap, i);
    }
    TRY(fetch_for_tap(program, &tap->tap.access, err));
    pthread_mutex_unlock(&program->gpu->lock);
    bool go_on = program->batch->on_tap(program->batch->context, tap, values);
    pthread_mutex_lock(&program->gpu->lock);
    return go_on ? return_from_tap(program, &tap->tap.access, err) : FAIL_CANCELLED(err);
}

static gander_status run_legs(GpuProgram *program, size_t end, gander_error *err)
{
    const Recording *r = program->recordings;
    const Op *last = end < program->plan->n_ops ? &program->plan->ops[end - 1] : NULL;
    if (program->next_leg == 0)
        claim_sequences(program);
    while (program->next_leg < r->n_legs) {
        const Leg *leg = &r->legs[program->next_leg++];
        if (leg->commands.list)
            TRY(gpu_run(program->gpu, &leg->commands, err));
        if (leg->tap && r->shape.n_rows[leg->tap->rows])
            TRY(call_tap(program, leg->tap, err));
        if (last && leg->tap == last)
            return GANDER_OK;
    }
    take_results(program);
    return GANDER_OK;
}

gander_status gpu_program_run(GpuProgram *program, size_t end, gander_error *err)
{
    pthread_mutex_lock(&program->gpu->lock);
    gander_status status = run_legs(program, end, err);
    pthread_mutex_unlock(&program->gpu->lock);
    return status;
}

const float *gpu_program_logits(const GpuProgram *program, size_t wanted_row)
{
    const Recording *r = program->recordings;
    const float *rows = in_mailbox(program, r->mailbox.values);
    return r->shape.keeps_logits
               ? NULL
               : rows + wanted_row * plan_width(program->plan, program->plan->logits);
}
