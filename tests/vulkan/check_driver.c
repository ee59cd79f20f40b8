/* check_driver MODULE CASE: gives a module launches that no small model would.
 *
 * It prints the device's features. Two cases are faults, for a validation layer to find. */
#include "backend/gpu/driver.h"
#include "quant/quant.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { MOST_MEMORIES = 8 };

static const GpuDriver *driver;
static GpuDevice *device;
static GpuMemory memories[MOST_MEMORIES];
static size_t n_memories;
static gander_error err;

static void require(bool holds, const char *otherwise)
{
    if (!holds) {
        fprintf(stderr, "check_driver: %s\n", otherwise);
        exit(1);
    }
}

static GpuMemory allocate(GpuMemoryKind kind, uint64_t bytes)
{
    require(!driver->allocate(device, kind, bytes, &memories[n_memories], &err), err.message);
    return memories[n_memories++];
}

static void run(const GpuLaunch *launches, size_t n_launches)
{
    GpuList *list;
    size_t n_dispatches;
    require(!driver->record(device, launches, n_launches, false, &list, &n_dispatches, &err) &&
                !driver->run(device, list, &err),
            err.message);
    driver->forget(device, list);
}

static void copy(GpuAddress to, GpuAddress from, uint64_t bytes)
{
    run(&(GpuLaunch){GPU_COPY, .copy = {to, from, bytes}}, 1);
}

/* One row of ones times a matrix of zeros, whose last `n_set` rows begin with their own numbers. */
static void multiply(uint32_t kernel, uint32_t rows, uint32_t columns, uint32_t rows_held)
{
    const uint32_t n_set = 3, row_bytes = columns * sizeof(float);
    GpuMemory host = allocate(GPU_MEMORY_HOST, (rows + columns) * sizeof(float));
    GpuAddress matrix = allocate(GPU_MEMORY_DEVICE, (uint64_t)rows_held * row_bytes).address;
    GpuAddress x = allocate(GPU_MEMORY_DEVICE, row_bytes).address;
    GpuAddress y = allocate(GPU_MEMORY_DEVICE, rows * sizeof(float)).address;
    float *floats = host.host;
    for (size_t i = 0; i < columns; i++)
        floats[i] = 1;
    copy(x, host.address, row_bytes);
    copy(matrix, 0, (uint64_t)rows_held * row_bytes);
    for (uint32_t row = rows_held - n_set; row < rows_held; row++) {
        floats[0] = (float)row;
        copy(matrix + (uint64_t)row * row_bytes, host.address, sizeof(float));
    }

    GpuProduct product = {{matrix, 0, TYPE_F32, rows, columns, row_bytes},
                          {x, .width = columns},
                          y,
                          .parts = 1,
                          .out_width = rows,
                          .entries = 1};
    GpuLaunch launch = {kernel, .gemm = {product, .n_rows = 1}};
    if (kernel == GPU_GEMV)
        launch.gemv = (GpuGemv){{.n_rows = 1}, .n_products = 1, .products = {product}};
    run(&launch, 1);
    copy(host.address, y, rows * sizeof(float));
    for (uint32_t row = 0; row < rows && rows == rows_held; row++)
        require(floats[row] == (row < rows - n_set ? 0 : (float)row), "a product is wrong");
}

/* lavapipe's descriptors span 128 MiB. */
static void beyond_a_descriptor(void)
{
    multiply(GPU_GEMV, 8200, 4096, 8200);
}

static void beyond_a_descriptor_tiled(void)
{
    multiply(GPU_GEMM, 8200, 4096, 8200);
}

/* Rows of 256 take 16 to a workgroup, and from 32,768 workgroups a grid has a second axis. */
static void beyond_an_axis(void)
{
    multiply(GPU_GEMV, 16 * 32768 + 5, 256, 16 * 32768 + 5);
}

static void within_bounds(void)
{
    multiply(GPU_GEMV, 16, 64, 16);
}

static void planted_overrun(void)
{
    multiply(GPU_GEMV, 16, 64, 15);
}

static void two_copies(bool barrier)
{
    GpuAddress at = allocate(GPU_MEMORY_DEVICE, 768).address;
    GpuLaunch launches[] = {{GPU_COPY, .copy = {at + 256, at, 256}},
                            {GPU_COPY, barrier, .copy = {at + 512, at + 256, 256}}};
    run(launches, 2);
}

static void in_order(void)
{
    two_copies(true);
}

static void planted_race(void)
{
    two_copies(false);
}

static void nothing(void)
{
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
#define CASE(name) {#name, name}
        CASE(beyond_a_descriptor), CASE(beyond_a_descriptor_tiled),
        CASE(beyond_an_axis),      CASE(within_bounds),
        CASE(planted_overrun),     CASE(in_order),
        CASE(planted_race),        CASE(nothing),
    };
    require(argc == 3, "usage: check_driver MODULE CASE");
    size_t which = 0;
    while (which < COUNT_OF(cases) && strcmp(cases[which].name, argv[2]) != 0)
        which++;
    require(which < COUNT_OF(cases), "no such case");
    void *module = dlopen(argv[1], RTLD_NOW);
    void *symbol = module ? dlsym(module, "gander_gpu_driver") : NULL;
    require(symbol, "cannot load the module");
    const GpuDriver *(*entry)(void);
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);
    driver = entry();

    const char *switches = getenv("GANDER_GPU");
    GpuInfo info;
    require(
        !driver->open(&(GpuOptions){.switches = switches ? switches : ""}, &device, &info, &err),
        err.message);
    puts(info.features);
    cases[which].run();
    while (n_memories)
        driver->release(device, &memories[--n_memories]);
    driver->close(device);
    return 0;
}
