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
