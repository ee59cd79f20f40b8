#include "backend/backend.h"

#include "base/machine.h"
#include "base/pool.h"
#include "gander/device.h"

#include <stdio.h>
#include <string.h>

const char *gander_device_name(size_t index)
{
    return host_backend(index) ? host_backend(index)->name : NULL;
}

const char *gander_device_description(size_t index)
{
    return host_backend(index) ? host_backend(index)->description : NULL;
}

size_t gander_usable_memory(void)
{
    return usable_memory();
}

size_t gander_default_threads(void)
{
    return usable_cores();
}

static const char *unless_auto(const char *name)
{
    return name && strcmp(name, "auto") != 0 ? name : NULL;
}

/* The CPU and the devices that ignore an instruction set refuse the same names. */
static gander_status check_isa(const char *isa, gander_error *err)
{
    char choices[128] = "auto";
    for (size_t i = 0; gander_cpu_isa(i); i++) {
        if (!isa || strcmp(isa, gander_cpu_isa(i)) == 0)
            return GANDER_OK;
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, ", %s", gander_cpu_isa(i));
    }
    return FAIL(err, GANDER_ERROR_ARGUMENT, "this CPU has no instruction set \"%s\": choose %s",
                isa, choices);
}

static gander_status choose_cache_type(const gander_model_options *options, DataType *type,
                                       gander_error *err)
{
    const char *name = unless_auto(options->cache_type);
    *type = options->precision == GANDER_PRECISION_EXACT ? TYPE_F32 : TYPE_F16;
    if (name && (type_parse(name, type, NULL) ||
                 (*type != TYPE_F32 && *type != TYPE_F16 && *type != TYPE_Q8_0)))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no cache type \"%s\": choose f32, f16 or q8_0",
                    name);
    return GANDER_OK;
}

gander_status device_open(const gander_model_options *options, Device *out, gander_error *err)
{
    if (options->threads > MAX_THREADS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%zu threads is too many: the most is %d",
                    options->threads, MAX_THREADS);
    if ((unsigned)options->precision > GANDER_PRECISION_EXACT)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no precision %d: choose fast or exact",
                    (int)options->precision);
    if ((unsigned)options->mla > GANDER_MLA_AUTO)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no MLA mode %d: choose auto, latent or expanded",
                    (int)options->mla);
    TRY(check_isa(unless_auto(options->isa), err));
    DeviceList decode, prefill;
    TRY(read_device_lists(options, &decode, &prefill, err));
    *out = (Device){
        .backend = decode.host,
        .precision = options->precision,
        .mla = options->mla == GANDER_MLA_DEFAULT ? GANDER_MLA_LATENT : options->mla,
        .threads = options->threads ? options->threads : usable_cores(),
        .isa = unless_auto(options->isa),
    };
    TRY(choose_cache_type(options, &out->cache_type, err));
    return decode.host->open(out, err);
}

size_t group_page_bytes(const Plan *plan, size_t group)
{
    size_t bytes = 0;
    for (size_t i = 0; i < plan->n_caches; i++)
        bytes += plan->caches[i].group == group ? plan->caches[i].bytes : 0;
    return bytes;
}

size_t device_place_caches(const Device *device, Plan *plan)
{
    size_t total = 0;
    for (size_t group = 0; group < plan->n_cache_groups; group++) {
        size_t end = 0;
        for (Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++) {
            if (cache->group != group)
                continue;
            cache->offset = end;
            cache->bytes = round_up(device->backend->cache_page_bytes(device, cache), CACHE_LINE);
            end += cache->bytes;
        }
        total += end;
    }
    return total;
}

gander_status program_reserve(Program *program, const size_t rows[ROW_SET_COUNT], gander_error *err)
{
    for (size_t set = 0; set < ROW_SET_COUNT; set++) {
        size_t size;
        if (__builtin_mul_overflow(max_size(rows[set], 1), program->plan->arena_row_bytes[set],
                                   &size))
            return FAIL_MEMORY(err);
        if (size <= program->arena_sizes[set])
            continue;
        uint8_t *arena = pages_alloc(size);
        if (!arena)
            return FAIL(err, GANDER_ERROR_MEMORY,
                        "out of memory for a step of %zu tokens; try a smaller --chunk", rows[set]);
        pages_free(program->arenas[set], program->arena_sizes[set]);
        program->arenas[set] = arena;
        program->arena_sizes[set] = size;
    }
    return GANDER_OK;
}

void program_free(Program *program)
{
    if (!program)
        return;
    for (size_t set = 0; set < ROW_SET_COUNT; set++)
        pages_free(program->arenas[set], program->arena_sizes[set]);
    free(program->seconds);
    program->device->backend->release(program);
}
