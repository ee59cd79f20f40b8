#include "backend/gpu/gpu.h"

static gander_status open_device(Gpu *gpu, const char *kind, const GpuOptions *options,
                                 gander_error *err)
{
    size_t count = 0;
    TRY(module_open(kind, &gpu->module, err));
    gpu->driver = gpu->module.driver;
    TRY(gpu->driver->count(&count, err));
    if (options->index >= count)
        return FAIL(err, GANDER_ERROR_DEVICE, "no such device, as this machine has %zu", count);
    return gpu->driver->open(options, &gpu->device, &gpu->info, err);
}

/* No error, as it may be meant for a GPU of another kind. But a misspelt one would mislead. */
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
    const char *switches = secure_getenv("GANDER_GPU");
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
    pthread_mutex_init(&gpu->lock, NULL);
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
    module_close(&gpu->module);
    pthread_mutex_destroy(&gpu->lock);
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
