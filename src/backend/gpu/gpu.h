/* One open GPU: its memory, and moving bytes to and from it. */
#ifndef BACKEND_GPU_GPU_H
#define BACKEND_GPU_GPU_H

#include "backend/backend.h"
#include "backend/gpu/driver.h"
#include "base/thread.h"
#include "gander/device.h"

#include <stdatomic.h>

enum {
    MAX_GPUS = 16,
    GPU_ALIGNMENT = 256,
    STAGING_BYTES = 8 << 20,
    MAX_QUEUED = 256,
};

/* module.c */
gander_status module_open(const char *name, const GpuDriver **out, gander_error *err);

/* A piece of device memory. */
typedef struct GpuBuffer {
    GpuAddress address;
    uint64_t bytes;
    struct Heap *heap;
    struct GpuBuffer *next; /* While it is spare. */
} GpuBuffer;

/* Threads share a Gpu. Every call but gpu_open() and gpu_close() needs its lock. */
typedef struct Gpu {
    char name[32];
    size_t index; /* Among its model's GPUs. */
    const GpuDriver *driver;
    GpuDevice *device;
    GpuInfo info;
    bool separates, fuses; /* See docs/gpu.md for the switches. */
    uint64_t largest_matrix;

    Mutex lock;
    gander_error loss;   /* Once set, all work fails with it. */
    atomic_bool is_lost; /* Once this is set, `loss` may be read without the lock. */
    gander_counts counts;

    struct Heap *heaps[2]; /* Those being filled. The second is for slots and pages. */
    GpuBuffer *spares;
    GpuBuffer *codebooks; /* Made for the first matrix that needs them. */

    /* Writes wait here until something must see them. */
    GpuMemory staging;
    size_t staged;
    GpuLaunch *queue;
    size_t n_queued;
} Gpu;

gander_status gpu_open(const char *kind, size_t number, bool exact, Gpu **out, gander_error *err);
void gpu_close(Gpu *gpu);

/* New memory is not zeroed. */
gander_status gpu_allocate(Gpu *gpu, uint64_t bytes, GpuBuffer **out, gander_error *err);
gander_status gpu_allocate_block(Gpu *gpu, uint64_t bytes, GpuBuffer **out, gander_error *err);
void gpu_release(Gpu *gpu, GpuBuffer *buffer);
gander_status gpu_allocate_host(Gpu *gpu, uint64_t bytes, GpuMemory *out, gander_error *err);
void gpu_release_host(Gpu *gpu, GpuMemory *memory);

/* A recorded list, and what a run of it adds to the counts. */
typedef struct Commands {
    GpuList *list;
    size_t n_dispatches;
    uint64_t bytes_to_device, bytes_from_device, largest_launch;
} Commands;

gander_status gpu_record(Gpu *gpu, const GpuLaunch *launches, size_t n_launches, bool reused,
                         Commands *commands, gander_error *err);
gander_status gpu_run(Gpu *gpu, const Commands *commands, gander_error *err);
void gpu_forget(Gpu *gpu, Commands *commands);

/* Queues a write of up to STAGING_BYTES, whose contents the caller then puts at *bytes. */
gander_status gpu_stage(Gpu *gpu, GpuAddress to, size_t size, uint8_t **bytes, gander_error *err);
gander_status gpu_write(Gpu *gpu, GpuAddress to, const void *from, size_t size, gander_error *err);
/* Queues a copy within the device, or zeros if `from` is 0. */
gander_status gpu_copy(Gpu *gpu, GpuAddress to, GpuAddress from, uint64_t size, gander_error *err);
gander_status gpu_flush(Gpu *gpu, gander_error *err);

/* Reads up to STAGING_BYTES, which stay at *bytes until the next call on this GPU. */
gander_status gpu_view(Gpu *gpu, GpuAddress from, size_t size, const uint8_t **bytes,
                       gander_error *err);
gander_status gpu_read(Gpu *gpu, void *to, GpuAddress from, size_t size, gander_error *err);

/* ---- Weights ---- */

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

/* These do Backend.store_rows() and read_rows(), on one entry of a stack. */
gander_status gpu_store_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                             const uint8_t *rows, gander_error *err);
gander_status gpu_read_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                            float *rows, gander_error *err);

/* Fills a whole stack with copies of its first `n_rows` rows, without the host. */
gander_status gpu_repeat_rows(Gpu *gpu, const Weight *stack, size_t n_rows, gander_error *err);

/* measure.c */
gander_status gpu_measure(Gpu *gpu, gander_limits *limits, gander_error *err);

static inline double in_mebibytes(uint64_t bytes)
{
    return (double)bytes / (1 << 20);
}

#endif
