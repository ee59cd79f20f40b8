/* A slot or a page on all of a model's devices. A pipeline's workers hold different layers, so only
 * the other pipeline, or the host acting for the whole model, can make a mirror stale. */
#include "backend/placement/placement.h"

_Static_assert(sizeof(BlockHeader) <= CACHE_LINE, "the header lies in one cache line");

/* Small blocks come from the heap, since a process may have only so many mappings. A large one that
 * stays on a GPU takes hardly any host memory if it is mapped. */
static bool is_mapped(const Device *device, size_t group, size_t bytes)
{
    return bytes >= (size_t)1 << 20 && (group == SLOT_BLOCK || device->placement);
}

void *block_create(const Device *device, const Plan *plan, size_t group)
{
    size_t bytes =
        group == SLOT_BLOCK ? plan->slot_floats * sizeof(float) : group_page_bytes(plan, group);
    BlockHeader *header = is_mapped(device, group, bytes)
                              ? pages_alloc(CACHE_LINE + bytes)
                              : mem_alloc_aligned(1, CACHE_LINE + bytes);
    if (!header)
        return NULL;
    *header = (BlockHeader){group, bytes, .holders = 1};
    void *block = (uint8_t *)header + CACHE_LINE;
    if (!device->placement ||
        (header->mirrors = mem_alloc(device->placement->n_gpus, sizeof(Mirror))))
        return block;
    block_free(device, block);
    return NULL;
}

void block_free(const Device *device, void *block)
{
    if (!block)
        return;
    BlockHeader *header = block_header(block);
    FOR_EACH_GPU (worker, device->placement) {
        GpuBuffer *buffer = header->mirrors ? mirror_of(&worker->shard, block)->buffer : NULL;
        if (!buffer)
            continue;
        pthread_mutex_lock(&worker->gpu->lock);
        gpu_release(worker->gpu, buffer);
        pthread_mutex_unlock(&worker->gpu->lock);
    }
    free(header->mirrors);
    if (is_mapped(device, header->group, header->bytes))
        pages_free(header, CACHE_LINE + header->bytes);
    else
        free(header);
}

typedef gander_status MirrorAction(const Shard *shard, void *block, gander_error *err);

static gander_status with_lock(const Worker *worker, MirrorAction *act, void *block,
                               gander_error *err)
{
    pthread_mutex_lock(&worker->gpu->lock);
    gander_status status = act(&worker->shard, block, err);
    pthread_mutex_unlock(&worker->gpu->lock);
    return status;
}

gander_status block_reserve(const Device *device, void *block, bool prefills, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        if (worker->pipeline == pipeline_for(device->placement, prefills))
            TRY(with_lock(worker, mirror_reserve, block, err));
    return GANDER_OK;
}

gander_status block_fetch(const Device *device, void *block, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        TRY(with_lock(worker, mirror_fetch, block, err));
    return GANDER_OK;
}

gander_status block_evict(const Device *device, void *block, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        TRY(with_lock(worker, mirror_evict, block, err));
    return GANDER_OK;
}

void block_changed(const Device *device, void *block, bool to_zeros)
{
    FOR_EACH_GPU (worker, device->placement)
        mirror_of(&worker->shard, block)->freshness = to_zeros ? MIRROR_BLANK : MIRROR_STALE;
}

static gander_status hand_block(const Placement *placement, PipelineKind to, void *block,
                                bool written, gander_error *err)
{
    FOR_EACH_GPU (worker, placement) {
        if (worker->pipeline == to)
            continue;
        TRY(with_lock(worker, mirror_fetch, block, err));
        if (written)
            mirror_of(&worker->shard, block)->freshness = MIRROR_STALE;
    }
    return GANDER_OK;
}

gander_status hand_over(const Placement *placement, PipelineKind to, const Plan *plan,
                        const Batch *batch, gander_error *err)
{
    const Span *spans = batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; placement->n_pipelines > 1 && span < spans + batch->n_spans;
         span++) {
        if (span->slot)
            TRY(hand_block(placement, to, span->slot, true, err));
        size_t end = span->pages ? pages_for(plan, span->position + span->n_rows) : 0;
        for (size_t i = 0; i < end; i++)
            TRY(hand_block(placement, to, span->pages[i], i >= page_row(plan, span->position),
                           err));
    }
    return GANDER_OK;
}

gander_status slot_fetch_logits(const Device *device, float *slot, float *logits, gander_error *err)
{
    gander_status status = GANDER_OK;
    FOR_EACH_GPU (worker, device->placement) {
        const Shard *shard = &worker->shard;
        Mirror *mirror = mirror_of(shard, slot);
        pthread_mutex_lock(&worker->gpu->lock);
        if (mirror->has_logits) {
            status = gpu_read(worker->gpu, logits,
                              slot_address(shard, slot) + shard->end_float * sizeof *slot,
                              shard->n_logits * sizeof *logits, err);
            mirror->has_logits = status != GANDER_OK;
        }
        pthread_mutex_unlock(&worker->gpu->lock);
    }
    return status;
}

void slot_forget_logits(const Device *device, float *slot)
{
    FOR_EACH_GPU (worker, device->placement)
        mirror_of(&worker->shard, slot)->has_logits = false;
}

void draw_release(Draw *draw)
{
    if (!draw->buffer)
        return;
    pthread_mutex_lock(&draw->gpu->lock);
    gpu_release(draw->gpu, draw->buffer);
    pthread_mutex_unlock(&draw->gpu->lock);
    draw->buffer = NULL;
}
