/* The mock's switches: `memory=BYTES` is each device's size, `lose-after=N` loses it at its Nth
 * list of kernels, and `no-driver` finds no device. With `shared`, all who open a device draw on
 * the same memory, as a model and its vision tower do on a real one. */
#include "mock.h"

#include <stdatomic.h>

enum { N_DEVICES = 2, ALIGNMENT = 256 };

typedef struct Allocation {
    uint8_t *bytes;
    uint64_t size;
    GpuMemoryKind kind;
    struct Allocation *next;
} Allocation;

struct GpuDevice {
    Allocation *allocations;
    uint64_t bytes, lists_left;
    _Atomic uint64_t own_used, *used;
    size_t n_lists;
    _Alignas(double) float spare[1 << 17];
};

struct GpuList {
    size_t count;
    bool has_kernels;
    GpuLaunch launches[];
};

/* In static storage, since tests make malloc() fail, and the loader would abort. */
static _Thread_local GpuDevice *running __attribute__((tls_model("initial-exec")));

static void require(bool holds, const char *rule)
{
    if (holds)
        return;
    fprintf(stderr, "mock GPU: %s\n", rule);
    abort();
}

float *spare_floats(size_t count)
{
    require(count <= COUNT_OF(running->spare), "the model is too wide for the mock");
    return running->spare;
}

static void *find_bytes(GpuAddress address, size_t bytes, bool may_be_host)
{
    for (const Allocation *a = running->allocations; a; a = a->next) {
        uint64_t offset = address - (uintptr_t)a->bytes;
        if (offset < a->size && bytes <= a->size - offset &&
            (may_be_host || a->kind == GPU_MEMORY_DEVICE))
            return a->bytes + offset;
    }
    require(bytes == 0, "an access lies outside this device's memory");
    return NULL;
}

void *device_bytes(GpuAddress address, size_t bytes)
{
    return find_bytes(address, bytes, false);
}

static gander_status count(size_t *n_devices, gander_error *err)
{
    const char *switches = getenv("GANDER_GPU");
    if (switches && gpu_switch(switches, "no-driver"))
        return gpu_fail(err, GANDER_ERROR_DEVICE, "no driver is installed");
    *n_devices = N_DEVICES;
    return GANDER_OK;
}

static gander_status describe(size_t index, char *text, size_t size, gander_error *err)
{
    (void)err;
    snprintf(text, size, "mock GPU %zu, in plain C", index);
    return GANDER_OK;
}

static uint64_t number_or(const char *switches, const char *name, uint64_t usual)
{
    return gpu_switch(switches, name) ? strtoull(gpu_switch(switches, name), NULL, 10) : usual;
}

static gander_status open_device(const GpuOptions *options, GpuDevice **out, GpuInfo *info,
                                 gander_error *err)
{
    if (!(*out = calloc(1, sizeof **out)))
        return gpu_fail(err, GANDER_ERROR_MEMORY, "out of memory");
    /* The second has half as much. */
    (*out)->bytes = number_or(options->switches, "memory", 1 << 30) >> options->index;
    static _Atomic uint64_t shared_used[N_DEVICES];
    (*out)->used =
        gpu_switch(options->switches, "shared") ? &shared_used[options->index] : &(*out)->own_used;
    (*out)->lists_left = number_or(options->switches, "lose-after", UINT64_MAX);
    *info =
        (GpuInfo){"a mock", "", 1 << 30,         .tile_pairs = 4,
                  8,        16, GPU_PAGE_TOKENS, number_or(options->switches, "submit-work", 0)};
    return GANDER_OK;
}

static void close_device(GpuDevice *device)
{
    require(!device->allocations && !device->n_lists, "a device is closed with things on it");
    free(device);
}

static uint64_t free_bytes(GpuDevice *device)
{
    return device->bytes - *device->used;
}

static gander_status allocate(GpuDevice *device, GpuMemoryKind kind, uint64_t bytes, GpuMemory *out,
                              gander_error *err)
{
    uint64_t counted = kind == GPU_MEMORY_DEVICE ? bytes : 0;
    Allocation *a = counted <= free_bytes(device) ? malloc(sizeof *a) : NULL;
    uint8_t *memory = a ? aligned_alloc(ALIGNMENT, round_up(bytes, ALIGNMENT)) : NULL;
    if (!memory) {
        free(a);
        return gpu_fail(err, GANDER_ERROR_MEMORY, "out of memory");
    }
    *a = (Allocation){memset(memory, 0xff, min_size(bytes, 1 << 21)), bytes, kind,
                      device->allocations};
    device->allocations = a;
    *device->used += counted;
    *out = (GpuMemory){(uintptr_t)memory, kind == GPU_MEMORY_HOST ? memory : NULL, a};
    return GANDER_OK;
}

static void release(GpuDevice *device, GpuMemory *memory)
{
    Allocation **link = &device->allocations, *a = memory->own;
    while (*link != a)
        link = &(*link)->next;
    *link = a->next;
    *device->used -= a->kind == GPU_MEMORY_DEVICE ? a->size : 0;
    free(a->bytes);
    free(a);
}

/* A GEMM scribbles on some, which shows if it is given memory that is in use. */
static uint64_t scratch_bytes(GpuDevice *device, const GpuLaunch *launch)
{
    (void)device;
    return launch->kernel == GPU_GEMM ? ALIGNMENT : 0;
}

static gander_status record(GpuDevice *device, const GpuLaunch *launches, size_t n_launches,
                            bool reused, GpuList **out, size_t *n_dispatches, gander_error *err)
{
    (void)reused;
    GpuList *list = *out = malloc(sizeof *list + n_launches * sizeof *launches);
    if (!list)
        return gpu_fail(err, GANDER_ERROR_MEMORY, "out of memory");
    memcpy(list->launches, launches, n_launches * sizeof *launches);
    list->count = n_launches;
    *n_dispatches = 0;
    for (size_t i = 0; i < n_launches; i++)
        *n_dispatches += launches[i].kernel != GPU_COPY;
    list->has_kernels = *n_dispatches;
    device->n_lists++;
    return GANDER_OK;
}

static void run_launch(GpuDevice *device, const GpuLaunch *launch)
{
    const GpuCopy *copy = &launch->copy;
    if (scratch_bytes(device, launch))
        memset(device_bytes(launch->scratch, ALIGNMENT), 0xff, ALIGNMENT);
    if (launch->kernel == GPU_ATTEND || launch->kernel == GPU_ATTEND_TILED)
        require(launch->attend.split_keys <= GPU_PAGE_TOKENS, "a launch walks too many keys");
    if (launch->kernel == GPU_CHAIN) {
        run_chain(&launch->chain);
    } else if (launch->kernel != GPU_COPY) {
        run_kernel(launch);
    } else {
        require(copy->bytes && (copy->to | copy->from | copy->bytes) % 4 == 0, "an odd copy");
        if (copy->from)
            memcpy(find_bytes(copy->to, copy->bytes, true),
                   find_bytes(copy->from, copy->bytes, true), copy->bytes);
        else
            memset(device_bytes(copy->to, copy->bytes), 0, copy->bytes);
    }
}

static gander_status run(GpuDevice *device, GpuList *list, gander_error *err)
{
    require(device->lists_left, "a lost device is used again");
    if (list->has_kernels && --device->lists_left == 0)
        return gpu_fail(err, GANDER_ERROR_DEVICE, "the mock was unplugged");
    running = device;
    for (size_t first = 0, end; first < list->count; first = end) {
        for (end = first + 1; end < list->count && !list->launches[end].barrier;)
            end++;
        for (size_t i = end; i-- > first;)
            run_launch(device, &list->launches[i]);
    }
    return GANDER_OK;
}

static void forget(GpuDevice *device, GpuList *list)
{
    device->n_lists--;
    free(list);
}

const GpuDriver *gander_gpu_driver(void)
{
    static const GpuDriver driver = {
        GPU_DRIVER_VERSION,
        sizeof(GpuLaunch),
        "no-driver,memory,lose-after,submit-work,shared",
        count,
        describe,
        open_device,
        close_device,
        free_bytes,
        allocate,
        release,
        .scratch_bytes = scratch_bytes,
        record,
        run,
        forget,
    };
    return &driver;
}
