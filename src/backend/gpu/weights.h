/* Weights on a GPU. Callers hold its lock. */
#ifndef BACKEND_GPU_WEIGHTS_H
#define BACKEND_GPU_WEIGHTS_H

#include "backend/gpu/gpu.h"

/* A matrix that is too large for one allocation is cut into pieces by rows. A vector is one. */
typedef struct GpuWeight {
    size_t piece_rows, n_pieces;
    GpuBuffer *pieces[];
} GpuWeight;

/* Which GPUs have a weight, and where. Each Weight of a model on GPUs points to one. */
typedef struct Replicas {
    bool on_gpu[MAX_GPUS];
    GpuWeight *gpu[MAX_GPUS];
    const struct Placement *placement;
    Weight *weight;
    struct Replicas *next;
} Replicas;

uint64_t gpu_weight_bytes(const Weight *weight);

/* If *out is set, even by a failure, the caller passes it to gpu_weight_free(). */
gander_status gpu_weight_create(Gpu *gpu, const Weight *weight, GpuWeight **out, gander_error *err);
void gpu_weight_free(Gpu *gpu, GpuWeight *weight);

static inline const GpuWeight *gpu_weight(const Gpu *gpu, const Weight *weight)
{
    return weight->replicas->gpu[gpu->index];
}

GpuMatrix gpu_matrix(const Gpu *gpu, const Weight *stack, size_t piece);

/* As the Backend's, on one entry of a stack. */
gander_status gpu_store_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                             const uint8_t *rows, gander_error *err);
gander_status gpu_read_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                            float *rows, gander_error *err);

/* Fills a whole stack with copies of its first `n_rows` rows, without the host. */
gander_status gpu_repeat_rows(Gpu *gpu, const Weight *stack, size_t n_rows, gander_error *err);

#endif
