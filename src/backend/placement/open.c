/* Opening a model's devices, the Backend that stands for them, and what they report. */
#include "backend/placement/placement.h"

#include "backend/journal.h"
#include "base/machine.h"

static gander_status add_worker(Placement *placement, PipelineKind pipeline, const DeviceName *name,
                                gander_error *err)
{
    Worker *worker = &placement->workers[placement->n_workers++];
    worker->pipeline = pipeline;
    if (!name->is_gpu)
        return GANDER_OK;
    TRY(gpu_open(name->kind, name->number, placement->host.precision == GANDER_PRECISION_EXACT,
                 &worker->gpu, err));
    worker->gpu->index = placement->n_gpus++;
    return GANDER_OK;
}

static gander_status add_pipeline(Placement *placement, const DeviceList *list, bool cpu_experts,
                                  gander_error *err)
{
    PipelineKind kind = (PipelineKind)placement->n_pipelines++;
    Pipeline *pipeline = &placement->pipelines[kind];
    pipeline->workers = &placement->workers[placement->n_workers];
    for (size_t i = 0; i < list->count; i++) {
        TRY(add_worker(placement, kind, &list->names[i], err));
        Worker *worker = &pipeline->workers[pipeline->n_workers++];
        worker->share = list->has_shares ? list->names[i].share
                        : worker->gpu
                            ? (double)worker->gpu->driver->free_bytes(worker->gpu->device) + 1
                            : (double)usable_memory() + 1;
        pipeline->experts = cpu_experts && !worker->gpu ? worker : pipeline->experts;
    }
    if (cpu_experts && !pipeline->experts) {
        TRY(add_worker(placement, kind, &(DeviceName){0}, err));
        pipeline->experts = &pipeline->workers[pipeline->n_workers++];
    }
    return GANDER_OK;
}

static const Device *host_of(const Device *device)
{
    return device->placement ? &device->placement->host : device;
}

static void store_rows(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    const Placement *placement = matrix->replicas->placement;
    if (!matrix->device_only && !matrix->mapped)
        placement->host.backend->store_rows(matrix, first_row, n_rows, rows);
    FOR_EACH_GPU (worker, placement) {
        pthread_mutex_lock(&worker->gpu->lock);
        if (gpu_weight(worker->gpu, matrix) && !worker->failure.status)
            gpu_store_rows(worker->gpu, matrix, first_row, n_rows, rows, &worker->failure);
        pthread_mutex_unlock(&worker->gpu->lock);
    }
}

static gander_status read_rows(const Device *device, const Weight *matrix, size_t first_row,
                               size_t n_rows, float *rows, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement) {
        if (!matrix->device_only || !gpu_weight(worker->gpu, matrix))
            continue;
        pthread_mutex_lock(&worker->gpu->lock);
        gander_status status = gpu_read_rows(worker->gpu, matrix, first_row, n_rows, rows, err);
        pthread_mutex_unlock(&worker->gpu->lock);
        return status;
    }
    const Device *host = host_of(device);
    return host->backend->read_rows(host, matrix, first_row, n_rows, rows, err);
}

static size_t cache_page_bytes(const Device *device, const Cache *cache)
{
    return host_of(device)->backend->cache_page_bytes(host_of(device), cache);
}

static void read_entry(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                       float *keys, float *values)
{
    host_of(device)->backend->read_entry(host_of(device), cache, page, index, keys, values);
}

static void write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                        const float *keys, const float *values)
{
    host_of(device)->backend->write_entry(host_of(device), cache, page, index, keys, values);
}

static gander_status replay(const Replay *given, gander_error *err)
{
    Replay own = *given;
    own.device = host_of(given->device);
    return own.device->backend->replay(&own, err);
}

/* Host memory is sized before the devices are opened, so there is no matrix_bytes(). */
static const Backend placed_backend = {
    .store_rows = store_rows,
    .read_rows = read_rows,
    .cache_page_bytes = cache_page_bytes,
    .read_entry = read_entry,
    .write_entry = write_entry,
    .compile = placed_compile,
    .release = placed_release,
    .run = placed_run,
    .logits = placed_logits,
    .replay = replay,
};

gander_status device_start(Device *device, const gander_model_options *options, size_t n_layers,
                           gander_error *err)
{
    DeviceList decode, prefill;
    TRY(read_device_lists(options, &decode, &prefill, err));
    if (decode.count == 1 && !decode.names[0].is_gpu && prefill.count == 0)
        return GANDER_OK;
    Placement *placement = mem_alloc(1, sizeof *placement);
    if (!placement)
        return FAIL_MEMORY(err);
    placement->host = *device;
    device->placement = placement;
    device->backend = &placed_backend;
    device->has_own_memory = device->can_draw = true;
    device->separates_prefill = prefill.count > 0;
    placement->name =
        mem_printf("%s", options->device ? options->device : placement->host.backend->name);
    if (!placement->name)
        return FAIL_MEMORY(err);
    TRY(add_pipeline(placement, &decode, options->cpu_experts, err));
    if (prefill.count)
        TRY(add_pipeline(placement, &prefill, options->cpu_experts, err));
    for (size_t i = 0; i < placement->n_pipelines; i++)
        TRY(assign_layers(&placement->pipelines[i], n_layers, err));
    return GANDER_OK;
}

void device_close(Device *device)
{
    Placement *placement = device->placement;
    if (!placement)
        return;
    FOR_EACH_GPU (worker, placement) {
        for (Replicas *replicas = placement->replicas; replicas; replicas = replicas->next)
            gpu_weight_free(worker->gpu, replicas->gpu[worker->gpu->index]);
        shard_free(&worker->shard);
        gpu_close(worker->gpu);
    }
    arena_free(&placement->arena);
    free(placement->name);
    free(placement->description);
    free(placement);
}

void device_describe(const Device *device, gander_model_info *info)
{
    const Placement *placement = device->placement;
    info->device = placement ? placement->name : device->backend->name;
    info->isa = !placement || placement->n_gpus < placement->n_workers ? device->isa : NULL;
    info->placement = placement ? placement->description : NULL;
}

void device_count(const Device *device, gander_counts *counts)
{
    FOR_EACH_GPU (worker, device->placement) {
        pthread_mutex_lock(&worker->gpu->lock);
        const gander_counts *own = &worker->gpu->counts;
        counts->dispatches += own->dispatches;
        counts->submits += own->submits;
        counts->recordings += own->recordings;
        counts->allocations += own->allocations;
        counts->refusals += own->refusals;
        counts->bytes_to_device += own->bytes_to_device;
        counts->bytes_from_device += own->bytes_from_device;
        counts->memory += own->memory;
        counts->largest_dispatch = max_size(counts->largest_dispatch, own->largest_dispatch);
        pthread_mutex_unlock(&worker->gpu->lock);
    }
}

/* It does not take the lock, because a step holds that for as long as it runs. */
gander_status device_check(const Device *device, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        if (atomic_load(&worker->gpu->is_lost))
            return FAIL(err, GANDER_ERROR_DEVICE, "%s", worker->gpu->loss.message);
    return GANDER_OK;
}

static gander_status measure_host(const Device *host, DataType type, const void *weights,
                                  size_t size, gander_limits *limits, gander_error *err)
{
    /* A process may take 256 MiB beyond its weights, and needs a little of that for itself. */
    enum { SPARE = 224 << 20, BEYOND_CACHES = 1 << 30 };
    if (!host->backend->measure)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "device %s has no limits worth measuring",
                    host->backend->name);
    if (weights && size >= SPARE)
        return host->backend->measure(host, type, weights, size, limits, err);
    size = weights ? SPARE : min_size(size + SPARE, BEYOND_CACHES);
    uint8_t *memory = pages_alloc(size);
    if (!memory)
        return FAIL_MEMORY(err);
    memset(memory, 1, size); /* Untouched pages would all be the same one. */
    gander_status status = host->backend->measure(host, type, memory, size, limits, err);
    pages_free(memory, size);
    return status;
}

static gander_status measure_gpu(Gpu *gpu, gander_limits *limits, gander_error *err)
{
    pthread_mutex_lock(&gpu->lock);
    gander_status status = gpu_measure(gpu, limits, err);
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

/* Bandwidth bounds decode and arithmetic bounds prefill, so each is measured on the first worker of
 * its own pipeline. */
gander_status device_measure(const Device *device, DataType type, const void *weights, size_t size,
                             gander_limits *limits, gander_error *err)
{
    const Placement *placement = device->placement;
    double bandwidth = 0;
    for (size_t i = 0; i < (placement ? placement->n_pipelines : 1); i++) {
        Gpu *gpu = placement ? placement->pipelines[i].first->gpu : NULL;
        TRY(gpu ? measure_gpu(gpu, limits, err)
                : measure_host(host_of(device), type, weights, size, limits, err));
        bandwidth = i == PIPELINE_DECODE ? limits->bytes_per_second : bandwidth;
    }
    limits->bytes_per_second = bandwidth;
    return GANDER_OK;
}
