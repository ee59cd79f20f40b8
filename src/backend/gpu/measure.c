/* What a GPU can do at best. Bandwidth is the faster of the driver's copy and of an F16 product of
 * one row, so that a slow kernel is not its own yardstick. Arithmetic is a product of many rows. */
#include "backend/gpu/gpu.h"

#include "base/machine.h"

#include <math.h>

enum { COLUMNS = 4096, MOST_ROWS = 65536, GEMM_ROWS = 4096, GEMM_TOKENS = 1024 };
static const double SECONDS = 0.4;

typedef struct Bench {
    Gpu *gpu;
    GpuBuffer *matrix, *values, *scratch;
    GpuLaunch launch;
} Bench;

/* The shortest run, of as many as fit in the time. */
static gander_status time_launch(Bench *b, double *best, gander_error *err)
{
    Gpu *gpu = b->gpu;
    gpu_release(gpu, b->scratch);
    b->scratch = NULL;
    TRY(gpu_allocate(gpu, gpu->driver->scratch_bytes(gpu->device, &b->launch), &b->scratch, err));
    b->launch.scratch = b->scratch->address;
    Commands commands = {0};
    gander_status status = gpu_record(gpu, &b->launch, 1, true, &commands, err);
    *best = 1e30;
    for (double start = seconds_now(), now = start; !status && now < start + SECONDS;) {
        double before = now;
        status = gpu_run(gpu, &commands, err);
        now = seconds_now();
        *best = now - before < *best ? now - before : *best;
    }
    gpu_forget(gpu, &commands);
    return status;
}

static gander_status measure(Bench *b, gander_limits *limits, gander_error *err)
{
    Gpu *gpu = b->gpu;
    size_t row_bytes = type_bytes(TYPE_F16, COLUMNS);
    size_t room = min_size(gpu->driver->free_bytes(gpu->device), gpu->info.largest_allocation) / 2;
    size_t rows = max_size(min_size(room / row_bytes, MOST_ROWS), GEMM_ROWS);
    size_t input_bytes = sizeof(float) * GEMM_TOKENS * COLUMNS;
    TRY(gpu_allocate(gpu, (rows + 1) * row_bytes, &b->matrix, err));
    TRY(gpu_allocate(gpu, input_bytes + sizeof(float) * GEMM_TOKENS * GEMM_ROWS, &b->values, err));
    TRY(gpu_copy(gpu, b->matrix->address, 0, b->matrix->bytes, err));
    TRY(gpu_copy(gpu, b->values->address, 0, b->values->bytes, err));
    GpuAddress zeros = b->values->address;
    GpuProduct product = {{b->matrix->address, rows * row_bytes, TYPE_F16, (uint32_t)rows, COLUMNS,
                           (uint32_t)row_bytes},
                          {zeros, .width = COLUMNS},
                          zeros + input_bytes,
                          .parts = 1,
                          .out_width = (uint32_t)rows,
                          .entries = 1};
    double seconds;
    b->launch = (GpuLaunch){
        GPU_GEMV, .gemv = {{zeros, zeros, 1, 1, 1}, .n_products = 1, .products = {product}}};
    TRY(time_launch(b, &seconds, err));
    limits->bytes_per_second = (double)(rows * row_bytes) / seconds;
    size_t half = rows / 2 * row_bytes; /* Read once and written once, so as many bytes. */
    b->launch =
        (GpuLaunch){GPU_COPY, .copy = {b->matrix->address + half, b->matrix->address, half}};
    TRY(time_launch(b, &seconds, err));
    limits->bytes_per_second = fmax(limits->bytes_per_second, (double)(2 * half) / seconds);

    product.matrix.rows = product.out_width = GEMM_ROWS;
    b->launch = (GpuLaunch){GPU_GEMM, .gemm = {product, .n_rows = GEMM_TOKENS}};
    TRY(time_launch(b, &seconds, err));
    limits->operations_per_second = 2.0 * GEMM_TOKENS * GEMM_ROWS * COLUMNS / seconds;
    limits->instructions = "gander's own F16 GEMM";
    return GANDER_OK;
}

gander_status gpu_measure(Gpu *gpu, gander_limits *limits, gander_error *err)
{
    Bench b = {gpu};
    gander_status status = measure(&b, limits, err);
    gpu_release(gpu, b.matrix);
    gpu_release(gpu, b.values);
    gpu_release(gpu, b.scratch);
    return status;
}
