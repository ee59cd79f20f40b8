/* What a model's devices can do at best. */
#include "backend/gpu/spread.h"
#include "runtime/model.h"

#include <string.h>

static gander_status measure_host(const gander_model *model, gander_limits *limits,
                                  gander_error *err)
{
    /* A process may take 256 MiB beyond its weights, and needs a little of that for itself. */
    enum { SPARE = 224 << 20, BEYOND_CACHES = 1 << 30 };
    const Device *device = &model->device;
    if (!device->backend->measure)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "device %s has no limits worth measuring",
                    device->backend->name);
    size_t room =
        model->weights ? SPARE : min_size(model->info.weight_bytes + SPARE, BEYOND_CACHES);
    bool own_memory = !model->weights || model->weights_size < room;
    size_t size = own_memory ? room : model->weights_size;
    uint8_t *memory = own_memory ? pages_alloc(size) : model->weights;
    if (!memory)
        return FAIL_MEMORY(err);
    if (own_memory) /* Untouched pages would all be the same one. */
        memset(memory, 1, size);
    gander_status status =
        device->backend->measure(device, model->main_type, memory, size, limits, err);
    if (own_memory)
        pages_free(memory, size);
    return status;
}

static gander_status measure(const gander_model *model, bool prefills, gander_limits *limits,
                             gander_error *err)
{
    const Spread *spread = model->device.spread;
    return spread && spread_starts_on_gpu(spread, prefills)
               ? spread_measure(spread, prefills, limits, err)
               : measure_host(model, limits, err);
}

/* Bandwidth bounds decoding and arithmetic bounds prompts, so each is that of its own device. */
gander_status gander_measure_limits(const gander_model *model, gander_limits *limits,
                                    gander_error *err)
{
    gander_limits found = {0};
    TRY(measure(model, false, &found, err));
    if (model->device.spread && spread_prefills_apart(model->device.spread)) {
        double bytes_per_second = found.bytes_per_second;
        TRY(measure(model, true, &found, err));
        found.bytes_per_second = bytes_per_second;
    }
    options_write(limits, &found, sizeof found);
    return GANDER_OK;
}
