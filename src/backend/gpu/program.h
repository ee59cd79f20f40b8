/* A plan, or one device's part of it, made ready for a GPU. Its functions take the lock. */
#ifndef BACKEND_GPU_PROGRAM_H
#define BACKEND_GPU_PROGRAM_H

#include "backend/gpu/lower.h"

/* The lists for steps of one shape. */
typedef struct RecordedStep {
    StepShape shape;
    IoLayout io;
    GpuAddress tables, journal, logits;
    Submit *submits;
    size_t n_submits;
    GpuBuffer **own; /* Its buffers, with the switch `separate`. */
    size_t n_own;
    struct RecordedStep *next; /* The next most recently used. */
} RecordedStep;

typedef struct GpuProgram {
    const Shard *shard;
    Gpu *gpu;
    const Plan *plan;
    GpuBuffer *turns, *arena;
    GpuMemory io_buffer;
    uint64_t io_bytes;
    RecordedStep *recordings; /* The first is the current step's. */
    const Batch *batch;
    size_t next_submit;
} GpuProgram;

/* How many of a span's source pages a plan uses. */
static inline size_t source_pages_for(const Plan *plan, const Span *span)
{
    bool uses = span->source_pages && group_page_bytes(plan, SOURCE_GROUP);
    return uses ? divide_up(span->source_length, PAGE_TOKENS) : 0;
}

/* Whether it is an encoder's plan. A decoder's only reads those pages. */
static inline bool writes_source(const Plan *plan)
{
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == OP_CACHE_WRITE && plan->caches[op->cache_write.cache].group == SOURCE_GROUP)
            return true;
    return false;
}

/* The program must be zeroed, and is passed to gpu_program_free() even after a failure. */
gander_status gpu_program_init(GpuProgram *program, const Shard *shard, const Plan *plan,
                               gander_error *err);
void gpu_program_free(GpuProgram *program);

/* Does all that can run out of memory, and changes no sequence. */
gander_status gpu_program_prepare(GpuProgram *program, const Batch *batch, gander_error *err);

/* Runs on, up to and including the op before `end`, which is a tap or the plan's last. A tap that
 * stops the step is GANDER_ERROR_CANCELLED. */
gander_status gpu_program_run(GpuProgram *program, size_t end, gander_error *err);

/* NULL if they stayed on the GPU. */
const float *gpu_program_logits(const GpuProgram *program, size_t wanted_row);

#endif
