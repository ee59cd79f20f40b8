/* Opening a model's devices, and the Backend that stands for them. */
#include "backend/gpu/members.h"

#include "backend/journal.h"
#include "base/machine.h"

static gander_status add_member(Spread *spread, TeamKind team, const DeviceName *name,
                                gander_error *err)
{
    Member *m = &spread->members[spread->n_members++];
    m->team = team;
    if (!name->is_gpu)
        return GANDER_OK;
    TRY(gpu_open(name->kind, name->number, spread->host.precision == GANDER_PRECISION_EXACT,
                 &m->gpu, err));
    m->gpu->index = spread->n_gpus++;
    return GANDER_OK;
}

static gander_status add_team(Spread *spread, const DeviceList *list, bool cpu_experts,
                              gander_error *err)
{
    TeamKind kind = (TeamKind)spread->n_teams++;
    Team *team = &spread->teams[kind];
    team->members = &spread->members[spread->n_members];
    for (size_t i = 0; i < list->count; i++) {
        TRY(add_member(spread, kind, &list->names[i], err));
        Member *m = &team->members[team->n_members++];
        m->share = list->has_shares ? list->names[i].share
                   : m->gpu         ? (double)m->gpu->driver->free_bytes(m->gpu->device) + 1
                                    : (double)usable_memory() + 1;
        team->experts = cpu_experts && !m->gpu ? m : team->experts;
    }
    if (cpu_experts && !team->experts) {
        TRY(add_member(spread, kind, &(DeviceName){0}, err));
        team->experts = &team->members[team->n_members++];
    }
    return GANDER_OK;
}

gander_status spread_open(const gander_model_options *options, Device *device, gander_error *err)
{
    DeviceList decode, prefill;
    TRY(read_device_lists(options, &decode, &prefill, err));
    if (decode.count == 1 && !decode.names[0].is_gpu && prefill.count == 0)
        return GANDER_OK;
    Spread *spread = device->spread = mem_alloc(1, sizeof *spread);
    if (!spread)
        return FAIL_MEMORY(err);
    spread->host = *device;
    device->backend = &spread_backend;
    spread->name = mem_printf("%s", options->device ? options->device : spread->host.backend->name);
    if (!spread->name)
        return FAIL_MEMORY(err);
    TRY(add_team(spread, &decode, options->cpu_experts, err));
    return prefill.count ? add_team(spread, &prefill, options->cpu_experts, err) : GANDER_OK;
}

void spread_free(Spread *spread)
{
    if (!spread)
        return;
    FOR_EACH_GPU (m, spread) {
        for (Copies *copies = spread->copies; copies; copies = copies->next)
            gpu_weight_free(m->gpu, copies->gpu[m->gpu->index]);
        holding_free(&m->holding);
        gpu_close(m->gpu);
    }
    arena_free(&spread->arena);
    free(spread->name);
    free(spread->placement);
    free(spread);
}

const char *spread_name(const Spread *spread)
{
    return spread->name;
}

bool spread_uses_host(const Spread *spread)
{
    return spread->n_gpus < spread->n_members;
}

bool spread_prefills_apart(const Spread *spread)
{
    return spread->n_teams > 1;
}

void spread_count(const Spread *spread, gander_counts *counts)
{
    FOR_EACH_GPU (m, spread) {
        pthread_mutex_lock(&m->gpu->lock);
        const gander_counts *own = &m->gpu->counts;
        counts->dispatches += own->dispatches;
        counts->submits += own->submits;
        counts->recordings += own->recordings;
        counts->allocations += own->allocations;
        counts->refusals += own->refusals;
        counts->bytes_to_device += own->bytes_to_device;
        counts->bytes_from_device += own->bytes_from_device;
        counts->memory += own->memory;
        counts->largest_dispatch = max_size(counts->largest_dispatch, own->largest_dispatch);
        pthread_mutex_unlock(&m->gpu->lock);
    }
}

/* Without the lock, which a step holds for as long as it runs. */
gander_status spread_check(const Spread *spread, gander_error *err)
{
    FOR_EACH_GPU (m, spread)
        if (atomic_load(&m->gpu->is_lost))
            return FAIL(err, GANDER_ERROR_DEVICE, "%s", m->gpu->loss.message);
    return GANDER_OK;
}

static const Device *host_of(const Device *device)
{
    return &device->spread->host;
}

static void store_rows(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    const Spread *spread = matrix->copies->spread;
    if (!matrix->away && !matrix->mapped)
        spread->host.backend->store_rows(matrix, first_row, n_rows, rows);
    FOR_EACH_GPU (m, spread) {
        pthread_mutex_lock(&m->gpu->lock);
        if (gpu_weight(m->gpu, matrix) && !m->failure.status)
            gpu_store_rows(m->gpu, matrix, first_row, n_rows, rows, &m->failure);
        pthread_mutex_unlock(&m->gpu->lock);
    }
}

static gander_status read_rows(const Device *device, const Weight *matrix, size_t first_row,
                               size_t n_rows, float *rows, gander_error *err)
{
    FOR_EACH_GPU (m, device->spread) {
        if (!matrix->away || !gpu_weight(m->gpu, matrix))
            continue;
        pthread_mutex_lock(&m->gpu->lock);
        gander_status status = gpu_read_rows(m->gpu, matrix, first_row, n_rows, rows, err);
        pthread_mutex_unlock(&m->gpu->lock);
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

static gander_status measure(const Device *device, DataType type, const void *memory, size_t size,
                             gander_limits *limits, gander_error *err)
{
    const Device *host = host_of(device);
    if (!host->backend->measure)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "device %s has no limits worth measuring",
                    host->backend->name);
    return host->backend->measure(host, type, memory, size, limits, err);
}

bool spread_starts_on_gpu(const Spread *spread, bool prefills)
{
    return spread->teams[team_for(spread, prefills)].first->gpu;
}

gander_status spread_measure(const Spread *spread, bool prefills, gander_limits *limits,
                             gander_error *err)
{
    Gpu *gpu = spread->teams[team_for(spread, prefills)].first->gpu;
    pthread_mutex_lock(&gpu->lock);
    gander_status status = gpu_measure(gpu, limits, err);
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

/* Host memory is sized before the devices are opened, so there is no matrix_bytes(). */
const Backend spread_backend = {
    .name = "spread",
    .store_rows = store_rows,
    .read_rows = read_rows,
    .cache_page_bytes = cache_page_bytes,
    .read_entry = read_entry,
    .write_entry = write_entry,
    .compile = relay_compile,
    .release = relay_release,
    .run = relay_run,
    .logits = relay_logits,
    .replay = replay,
    .measure = measure,
};
