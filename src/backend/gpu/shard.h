/* A shard is the part of every sequence that one GPU holds. This keeps it in step with the host.
 *
 * A slot or a page always has host memory, in the CPU's layout, which is what files, forks, hooks
 * and rewinding see. A GPU keeps a mirror of its own layers' part. Bytes cross only when the other
 * side asks for them, so a sequence that stays on a GPU never touches its host memory. */
#ifndef BACKEND_GPU_SHARD_H
#define BACKEND_GPU_SHARD_H

#include "backend/device.h"
#include "backend/gpu/gpu.h"

typedef enum Freshness {
    MIRROR_BLANK, /* The host's copy is all zeros, and the GPU's is undefined. */
    MIRROR_STALE,
    MIRROR_SAME,
    MIRROR_NEWER,
} Freshness;

typedef struct Mirror {
    GpuBuffer *buffer;
    Freshness freshness;
    bool has_logits; /* The latest logits lie in `buffer`, after the slot's floats. */
} Mirror;

typedef struct Shard {
    Gpu *gpu;
    const Device *host;
    const Plan *plan;
    size_t first_layer, end_layer; /* It holds the caches that these layers made. */
    size_t first_float, end_float; /* This GPU's range of the slot. */
    size_t n_logits;               /* Room for them follows, on the GPU that makes them. */
    GpuCache *caches;              /* For each of the plan's. Another device's has no heads. */
    bool has_caches;
    float *entry; /* Room for the widest cache entry. It needs the GPU's lock. */
} Shard;

/* Takes its caches, and the slot tensors of the ops for which `runs` is set. */
gander_status shard_init(Shard *shard, const bool *runs, gander_error *err);
void shard_free(Shard *shard);

/* The index in the shard of one of a plan's caches. The source's caches come last, and an
 * encoder's plan has only those. */
static inline size_t shard_cache(const Shard *shard, const Plan *plan, size_t index)
{
    bool of_source = plan->caches[index].group == SOURCE_GROUP;
    return of_source ? index + shard->plan->n_caches - plan->n_caches : index;
}

static inline Mirror *mirror_of(const Shard *shard, const void *block)
{
    return &block_header(block)->mirrors[shard->gpu->index];
}

/* Where the slot's float 0 would be, which is what kernels count from. */
static inline GpuAddress slot_address(const Shard *shard, const float *slot)
{
    return mirror_of(shard, slot)->buffer->address - shard->first_float * sizeof(float);
}

/* These need the GPU's lock. */
gander_status mirror_reserve(const Shard *shard, void *block, gander_error *err);
gander_status mirror_push(const Shard *shard, void *block, gander_error *err);
gander_status mirror_fetch(const Shard *shard, void *block, gander_error *err);
gander_status mirror_evict(const Shard *shard, void *block, gander_error *err);
gander_status mirror_copy(const Shard *shard, void *to, void *from, gander_error *err);

/* For a hook in the middle of a step: some floats of a slot, or one cache's part of a page. */
gander_status mirror_read_floats(const Shard *shard, float *slot, size_t first, size_t count,
                                 gander_error *err);
gander_status mirror_read_cache(const Shard *shard, size_t index, uint8_t *page, gander_error *err);

#endif
