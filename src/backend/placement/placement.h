/* A model on GPUs, or on several devices. A pipeline is the workers that run the model's layers,
 * one after the other, and there is a second if prefill has devices of its own. The runtime sees
 * one Backend, which has the host's layouts for whatever lies in host memory. */
#ifndef BACKEND_PLACEMENT_PLACEMENT_H
#define BACKEND_PLACEMENT_PLACEMENT_H

#include "backend/gpu/shard.h"
#include "backend/gpu/weights.h"

enum { MAX_WORKERS = 2 * MAX_LISTED + 2 };
_Static_assert(2 * MAX_LISTED <= MAX_GPUS, "both lists may be all GPUs");

typedef enum PipelineKind { PIPELINE_DECODE, PIPELINE_PREFILL, PIPELINE_COUNT } PipelineKind;

/* A GPU, or the host. */
typedef struct Worker {
    Gpu *gpu;
    PipelineKind pipeline;
    double share; /* Of the layers, relative to the other workers'. */
    size_t first_layer, end_layer;
    uint64_t weight_bytes, layer_bytes; /* The latter without the embedding and the head. */
    Shard shard;
    gander_error failure; /* Of storing rows. */
} Worker;

typedef struct Pipeline {
    Worker *workers;
    size_t n_workers;
    Worker *first, *last; /* Of those that have layers. */
    Worker *experts;      /* The host, if it runs all routed experts. */
} Pipeline;

typedef struct Placement {
    Device host;
    Worker workers[MAX_WORKERS];
    Pipeline pipelines[PIPELINE_COUNT];
    size_t n_workers, n_pipelines, n_gpus;
    bool has_experts;
    Replicas *replicas;
    char *name, *description;
    Arena arena;
} Placement;

/* The placement may be NULL, as it is for the host alone. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `worker` is declared here. */
#define FOR_EACH_GPU(worker, placement)                                              \
    for (Worker *worker = (placement) ? (Worker *)(placement)->workers : NULL;       \
         worker && worker < (placement)->workers + (placement)->n_workers; worker++) \
        if (worker->gpu)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline PipelineKind pipeline_for(const Placement *placement, bool prefills)
{
    return prefills && placement->n_pipelines > 1 ? PIPELINE_PREFILL : PIPELINE_DECODE;
}

/* assign.c */
gander_status assign_layers(Pipeline *pipeline, size_t n_layers, gander_error *err);
/* Sets the worker that runs each of the plan's ops. */
gander_status assign_ops(const Pipeline *pipeline, const Plan *plan, Worker **owners,
                         gander_error *err);

/* blocks.c. Takes a step's sequences from the other pipeline. */
gander_status hand_over(const Placement *placement, PipelineKind to, const Plan *plan,
                        const Batch *batch, gander_error *err);

/* pipeline.c. These are the Backend's. */
gander_status placed_compile(const Device *device, Plan *plan, Program **out, gander_error *err);
void placed_release(Program *base);
bool placed_run(Program *base);
const float *placed_logits(const Program *base, size_t wanted_row);

#endif
