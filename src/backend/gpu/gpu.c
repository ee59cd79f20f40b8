/* One open GPU: its memory, and moving bytes to and from it. */
#include "backend/gpu/gpu.h"

#include "base/machine.h"

/* ---- Memory ----
 *
 * Drivers allow only a few thousand allocations, so small buffers share them. Slots and pages come
 * in few sizes, so a released buffer simply waits for the next request of its size. They have heaps
 * to themselves, which go back to the driver once the states have left. */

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

/* ---- Opening, submitting and copying ---- */

static gander_status open_device(Gpu *gpu, const char *kind, const GpuOptions *options,
                                 gander_error *err)
{
    size_t count = 0;
    TRY(module_open(kind, &gpu->driver, err));
    TRY(gpu->driver->count(&count, err));
    if (options->index >= count)
        return FAIL(err, GANDER_ERROR_DEVICE, "no such device, as this machine has %zu", count);
    return gpu->driver->open(options, &gpu->device, &gpu->info, err);
}

/* An unknown switch is no error, as it may be for another kind of GPU. But it may be misspelt. */
static void notice_unknown_switches(Gpu *gpu, const char *switches)
{
    for (const char *at = switches; *at; at += strcspn(at, ","), at += *at == ',') {
        char name[32], *notice = gpu->info.notice;
        snprintf(name, sizeof name, "%.*s", (int)strcspn(at, ",="), at);
        if (!*name || gpu_switch("separate,no-fusion,block", name) ||
            gpu_switch(gpu->driver->switches, name))
            continue;
        size_t length = strlen(notice);
        snprintf(notice + length, sizeof gpu->info.notice - length,
                 "%sGANDER_GPU has \"%s\", which is no switch of this device", length ? "; " : "",
                 name);
    }
}

static gander_status start(Gpu *gpu, const char *kind, size_t number, bool exact, gander_error *err)
{
    const char *switches = trusted_variable("GANDER_GPU");
    GpuOptions options = {number, exact, switches ? switches : ""};
    gander_error why = {0};
    gander_status status = open_device(gpu, kind, &options, &why);
    if (status != GANDER_OK)
        return FAIL(err, status,
                    "%s: %s; `gander devices` lists the choices, and --device cpu "
                    "always works",
                    gpu->name, why.message);
    notice_unknown_switches(gpu, options.switches);
    gpu->separates = gpu_switch(options.switches, "separate");
    gpu->fuses = !gpu_switch(options.switches, "no-fusion");
    const char *block = gpu_switch(options.switches, "block");
    gpu->largest_matrix = min_size(gpu->info.largest_allocation - GPU_ALIGNMENT,
                                   block ? strtoull(block, NULL, 10) : SIZE_MAX);
    gpu->queue = mem_alloc(MAX_QUEUED, sizeof *gpu->queue);
    return gpu->queue ? gpu_allocate_host(gpu, STAGING_BYTES, &gpu->staging, err)
                      : FAIL_MEMORY(err);
}

gander_status gpu_open(const char *kind, size_t number, bool exact, Gpu **out, gander_error *err)
{
    Gpu *gpu = *out = mem_alloc(1, sizeof *gpu);
    if (!gpu)
        return FAIL_MEMORY(err);
    gpu->lock = (Mutex)MUTEX_INITIALIZER;
    snprintf(gpu->name, sizeof gpu->name, "%s:%zu", kind, number);
    gander_status status = start(gpu, kind, number, exact, err);
    if (status != GANDER_OK) {
        gpu_close(gpu);
        *out = NULL;
    }
    return status;
}

void gpu_close(Gpu *gpu)
{
    if (!gpu)
        return;
    gpu_release(gpu, gpu->codebooks);
    gpu_release_host(gpu, &gpu->staging);
    if (gpu->device)
        gpu->driver->close(gpu->device);
    free(gpu->queue);
    free(gpu);
}

static gander_status check_alive(const Gpu *gpu, gander_error *err)
{
    if (gpu->loss.status && err)
        *err = gpu->loss;
    return gpu->loss.status;
}

gander_status gpu_record(Gpu *gpu, const GpuLaunch *launches, size_t n_launches, bool reused,
                         Commands *commands, gander_error *err)
{
    TRY(check_alive(gpu, err));
    gander_error why = {0};
    gander_status status = gpu->driver->record(gpu->device, launches, n_launches, reused,
                                               &commands->list, &commands->n_dispatches, &why);
    gpu->counts.recordings++;
    gpu->counts.refusals += status == GANDER_ERROR_MEMORY;
    if (status == GANDER_OK)
        return GANDER_OK;
    commands->list = NULL;
    return FAIL(err, status, "%s: %s", gpu->name, why.message);
}

/* A list that fails may have run in part, so nothing on the device can be trusted after it. */
static gander_status submit(Gpu *gpu, const Commands *commands, gander_error *err)
{
    gander_error why = {0};
    if (!gpu->loss.status && gpu->driver->run(gpu->device, commands->list, &why) != GANDER_OK)
        error_set(&gpu->loss, GANDER_ERROR_DEVICE,
                  "%s was lost: %s; start again, with a smaller --chunk if it timed out, or with "
                  "--device cpu",
                  gpu->name, why.message);
    atomic_store(&gpu->is_lost, gpu->loss.status != GANDER_OK);
    gpu->counts.submits++;
    gpu->counts.dispatches += commands->n_dispatches;
    gpu->counts.bytes_to_device += commands->bytes_to_device;
    gpu->counts.bytes_from_device += commands->bytes_from_device;
    gpu->counts.largest_dispatch = max_size(gpu->counts.largest_dispatch, commands->largest_launch);
    return check_alive(gpu, err);
}

gander_status gpu_run(Gpu *gpu, const Commands *commands, gander_error *err)
{
    TRY(gpu_flush(gpu, err));
    return submit(gpu, commands, err);
}

void gpu_forget(Gpu *gpu, Commands *commands)
{
    if (commands->list)
        gpu->driver->forget(gpu->device, commands->list);
    commands->list = NULL;
}

/* If it cannot be recorded, the queue stays, to be tried again. */
gander_status gpu_flush(Gpu *gpu, gander_error *err)
{
    if (gpu->n_queued == 0)
        return check_alive(gpu, err);
    Commands commands = {0};
    TRY(gpu_record(gpu, gpu->queue, gpu->n_queued, false, &commands, err));
    gander_status status = submit(gpu, &commands, err);
    gpu_forget(gpu, &commands);
    gpu->n_queued = gpu->staged = 0;
    return status;
}

static gander_status make_room(Gpu *gpu, size_t size, gander_error *err)
{
    bool full = gpu->n_queued == MAX_QUEUED || gpu->staged + size > STAGING_BYTES;
    return full ? gpu_flush(gpu, err) : check_alive(gpu, err);
}

static void enqueue(Gpu *gpu, GpuCopy copy)
{
    GpuLaunch *launch = &gpu->queue[gpu->n_queued++];
    launch->kernel = GPU_COPY;
    launch->barrier = true;
    launch->copy = copy;
}

static GpuAddress take_staging(Gpu *gpu, size_t size, uint8_t **bytes)
{
    size_t start = gpu->staged;
    gpu->staged += round_up(size, GPU_ROW_ALIGNMENT);
    *bytes = (uint8_t *)gpu->staging.host + start;
    return gpu->staging.address + start;
}

gander_status gpu_stage(Gpu *gpu, GpuAddress to, size_t size, uint8_t **bytes, gander_error *err)
{
    TRY(make_room(gpu, size, err));
    enqueue(gpu, (GpuCopy){to, take_staging(gpu, size, bytes), size});
    gpu->counts.bytes_to_device += size;
    return GANDER_OK;
}

gander_status gpu_write(Gpu *gpu, GpuAddress to, const void *from, size_t size, gander_error *err)
{
    for (size_t done = 0; done < size; done += STAGING_BYTES) {
        size_t n = min_size(STAGING_BYTES, size - done);
        uint8_t *bytes;
        TRY(gpu_stage(gpu, to + done, n, &bytes, err));
        memcpy(bytes, (const uint8_t *)from + done, n);
    }
    return GANDER_OK;
}

gander_status gpu_copy(Gpu *gpu, GpuAddress to, GpuAddress from, uint64_t size, gander_error *err)
{
    TRY(make_room(gpu, 0, err));
    if (size)
        enqueue(gpu, (GpuCopy){to, from, size});
    return GANDER_OK;
}

gander_status gpu_view(Gpu *gpu, GpuAddress from, size_t size, const uint8_t **bytes,
                       gander_error *err)
{
    uint8_t *room;
    TRY(make_room(gpu, size, err));
    enqueue(gpu, (GpuCopy){take_staging(gpu, size, &room), from, size});
    gpu->counts.bytes_from_device += size;
    *bytes = room;
    return gpu_flush(gpu, err);
}

gander_status gpu_read(Gpu *gpu, void *to, GpuAddress from, size_t size, gander_error *err)
{
    for (size_t done = 0; done < size; done += STAGING_BYTES) {
        size_t n = min_size(STAGING_BYTES, size - done);
        const uint8_t *bytes;
        TRY(gpu_view(gpu, from + done, n, &bytes, err));
        memcpy((uint8_t *)to + done, bytes, n);
    }
    return GANDER_OK;
}
