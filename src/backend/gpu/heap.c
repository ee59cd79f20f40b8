/* Drivers allow only a few thousand allocations, so small buffers share them. Slots and pages come
 * in few sizes, so a released buffer simply waits for the next of its own. They have heaps to
 * themselves, which go back to the driver once the states have left. */
#include "backend/gpu/gpu.h"

enum { SMALLEST_HEAP = 1 << 20, LARGEST_HEAP = 128 << 20, OWN_HEAP_FROM = 16 << 20 };

typedef struct Heap {
    GpuMemory memory;
    uint64_t bytes, used;
    size_t n_live;
    bool for_blocks;
} Heap;

static gander_status ask_driver(Gpu *gpu, GpuMemoryKind kind, uint64_t bytes, GpuMemory *out,
                                gander_error *err)
{
    gander_error why = {0};
    if (gpu->loss.status)
        return FAIL(err, GANDER_ERROR_DEVICE, "%s", gpu->loss.message);
    if (bytes > gpu->info.largest_allocation)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "a step needs %llu bytes in one piece, and %s allows %.0f MiB; use a smaller "
                    "--chunk",
                    (unsigned long long)bytes, gpu->name,
                    in_mebibytes(gpu->info.largest_allocation));
    gander_status status = gpu->driver->allocate(gpu->device, kind, bytes, out, &why);
    gpu->counts.allocations++;
    if (status == GANDER_OK)
        return GANDER_OK;
    *out = (GpuMemory){0};
    if (status != GANDER_ERROR_MEMORY)
        return FAIL(err, status, "%s: %s", gpu->name, why.message);
    return FAIL(err, status,
                "%s is out of %s memory: %llu bytes more are needed, with %.0f MiB in use; use a "
                "smaller --chunk, --type or --cache-type, or leave it fewer layers, with cpu in a "
                "list of devices and a --split",
                gpu->name, kind == GPU_MEMORY_HOST ? "host" : "device", (unsigned long long)bytes,
                in_mebibytes(gpu->counts.memory));
}

gander_status gpu_allocate_host(Gpu *gpu, uint64_t bytes, GpuMemory *out, gander_error *err)
{
    return ask_driver(gpu, GPU_MEMORY_HOST, bytes, out, err);
}

void gpu_release_host(Gpu *gpu, GpuMemory *memory)
{
    if (memory->host)
        gpu->driver->release(gpu->device, memory);
    *memory = (GpuMemory){0};
}

static gander_status create_heap(Gpu *gpu, uint64_t bytes, bool for_blocks, Heap **out,
                                 gander_error *err)
{
    Heap *heap = mem_alloc(1, sizeof *heap);
    if (!heap)
        return FAIL_MEMORY(err);
    gander_status status = ask_driver(gpu, GPU_MEMORY_DEVICE, bytes, &heap->memory, err);
    if (status != GANDER_OK) {
        free(heap);
        return status;
    }
    gpu->counts.memory += heap->bytes = bytes;
    heap->for_blocks = for_blocks;
    *out = heap;
    return GANDER_OK;
}

/* Shared heaps grow with what is in use, so that a small model wastes little. */
static gander_status find_heap(Gpu *gpu, uint64_t bytes, bool for_blocks, Heap **out,
                               gander_error *err)
{
    if (gpu->separates || bytes >= OWN_HEAP_FROM)
        return create_heap(gpu, bytes, for_blocks, out, err);
    Heap **heap = &gpu->heaps[for_blocks];
    if (!*heap || (*heap)->bytes - (*heap)->used < bytes) {
        uint64_t size = min_size(max_size(gpu->counts.memory / 2, SMALLEST_HEAP), LARGEST_HEAP);
        /* They shrink again as the memory runs out, so that little of the last lies unused. */
        size = max_size(min_size(size, gpu->driver->free_bytes(gpu->device) / 4), 1);
        if (create_heap(gpu, round_up(size, bytes), for_blocks, heap, NULL) != GANDER_OK)
            return create_heap(gpu, bytes, for_blocks, out, err);
    }
    *out = *heap;
    return GANDER_OK;
}

static gander_status allocate(Gpu *gpu, uint64_t bytes, bool for_blocks, GpuBuffer **out,
                              gander_error *err)
{
    bytes = round_up(max_size(bytes, 1), gpu->separates ? sizeof(float) : GPU_ALIGNMENT);
    for (GpuBuffer **link = &gpu->spares; *link; link = &(*link)->next) {
        if ((*link)->bytes == bytes && (*link)->heap->for_blocks == for_blocks) {
            *out = *link;
            *link = (*link)->next;
            (*out)->heap->n_live++;
            return GANDER_OK;
        }
    }
    GpuBuffer *buffer = mem_alloc(1, sizeof *buffer);
    Heap *heap = NULL;
    gander_status status =
        buffer ? find_heap(gpu, bytes, for_blocks, &heap, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK) {
        gpu->counts.refusals += status == GANDER_ERROR_MEMORY && buffer;
        free(buffer);
        return status;
    }
    *buffer = (GpuBuffer){heap->memory.address + heap->used, bytes, heap};
    heap->used += bytes;
    heap->n_live++;
    *out = buffer;
    return GANDER_OK;
}

gander_status gpu_allocate(Gpu *gpu, uint64_t bytes, GpuBuffer **out, gander_error *err)
{
    return allocate(gpu, bytes, false, out, err);
}

gander_status gpu_allocate_block(Gpu *gpu, uint64_t bytes, GpuBuffer **out, gander_error *err)
{
    return allocate(gpu, bytes, true, out, err);
}

static bool is_within(const Heap *heap, GpuAddress address)
{
    return address - heap->memory.address < heap->bytes;
}

static void destroy_heap(Gpu *gpu, Heap *heap)
{
    size_t kept = 0; /* Queued writes to it would outlive it, and nobody can read them. */
    for (size_t i = 0; i < gpu->n_queued; i++)
        if (!is_within(heap, gpu->queue[i].copy.to) && !is_within(heap, gpu->queue[i].copy.from))
            gpu->queue[kept++].copy = gpu->queue[i].copy;
    gpu->n_queued = kept;
    gpu->staged = kept ? gpu->staged : 0;
    for (GpuBuffer **link = &gpu->spares, *spare; (spare = *link);) {
        if (spare->heap == heap) {
            *link = spare->next;
            free(spare);
        } else {
            link = &spare->next;
        }
    }
    if (gpu->heaps[heap->for_blocks] == heap)
        gpu->heaps[heap->for_blocks] = NULL;
    gpu->counts.memory -= heap->bytes;
    gpu->driver->release(gpu->device, &heap->memory);
    free(heap);
}

void gpu_release(Gpu *gpu, GpuBuffer *buffer)
{
    if (!buffer)
        return;
    buffer->next = gpu->spares;
    gpu->spares = buffer;
    if (--buffer->heap->n_live == 0)
        destroy_heap(gpu, buffer->heap);
}
