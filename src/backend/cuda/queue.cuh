/* An open card, and how kernels are started on it. */
#ifndef BACKEND_CUDA_QUEUE_CUH
#define BACKEND_CUDA_QUEUE_CUH

#include "backend/cuda/common.cuh"
#include "backend/gpu/driver.h"

constexpr uint32_t TILE_PAIRS = 64, CHUNK_TOKENS = 16;

/* The fast paths in use. Each has a plain one beside it. */
struct Paths {
    bool int8, tensor_gemm, tensor_attention, chunks, overlap, graphs, cublas;
};

/* "no-" and the name is the switch that turns one off. */
struct PathName {
    const char *name;
    bool Paths::*field;
};

constexpr PathName PATH_NAMES[] = {
    {"int8", &Paths::int8},
    {"tensor-gemm", &Paths::tensor_gemm},
    {"tensor-attention", &Paths::tensor_attention},
    {"chunks", &Paths::chunks},
    {"overlap", &Paths::overlap},
    {"graphs", &Paths::graphs},
    {"cublas", &Paths::cublas},
};

struct Cublas;

struct GpuDevice {
    int index;
    uint32_t processors;
    size_t most_shared_bytes;
    cudaStream_t stream;
    Paths paths;
    uint32_t cublas_from; /* Rows. */
    Cublas *cublas;       /* May be NULL unless paths.cublas. */
};

/* Takes a list's kernels. A rehearsal starts none, and finds how many there are and how much
 * scratch memory they take. The first error is kept, so that callers need no checks. */
struct Queue {
    GpuDevice *device;
    bool rehearsal;
    cudaError_t error;
    size_t n_kernels;
    bool follows_kernel;
    GpuAddress scratch;
    uint64_t scratch_bytes;
};

/* Stands for any failure of cuBLASLt. The runtime no longer returns it. */
constexpr cudaError_t CUBLAS_FAILED = cudaErrorPriorLaunchFailure;

inline void *pointer_to(GpuAddress address)
{
    return reinterpret_cast<void *>(address); /* NOLINT(performance-no-int-to-ptr) */
}

inline GpuAddress take_scratch(Queue &q, uint64_t bytes)
{
    constexpr uint32_t ALIGNMENT = 256;
    GpuAddress start = parts_of(q.scratch, ALIGNMENT) * ALIGNMENT;
    q.scratch = start + bytes;
    q.scratch_bytes += bytes + ALIGNMENT;
    return start;
}

/* Grids have one axis, the only one that may pass 65,535. */
struct Grid {
    uint64_t blocks;
    uint32_t threads;
    size_t shared_bytes;
};

template <typename Kernel, typename Parameters>
void start(Queue &q, Kernel *kernel, Grid grid, const Parameters &parameters)
{
    constexpr size_t SHARED_WITHOUT_ASKING = 48 << 10;
    q.n_kernels++;
    if (!q.error && grid.blocks > INT32_MAX)
        q.error = cudaErrorInvalidConfiguration;
    if (q.rehearsal || q.error)
        return;
    /* Always the most, since the limit belongs to the kernel and other threads may be using it. */
    if (grid.shared_bytes > SHARED_WITHOUT_ASKING)
        q.error = cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                       cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       int(q.device->most_shared_bytes));
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(uint32_t(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = q.device->stream;
    config.attrs = &early;
    config.numAttrs = q.device->paths.overlap && q.follows_kernel;
    if (!q.error)
        q.error = cudaLaunchKernelEx(&config, kernel, parameters);
    q.follows_kernel = true;
}

/* Takes the next coordinate, below `size`, out of a block's number. */
DEVICE uint32_t peel(uint32_t &index, uint32_t size)
{
    uint32_t coordinate = index % size;
    index /= size;
    return coordinate;
}

void start_chain(Queue &q, const GpuChain &chain);
void start_gemv(Queue &q, const GpuGemv &gemv);
void start_gemm(Queue &q, const GpuGemm &gemm);
void start_group(Queue &q, const GpuGroup &group);
void start_route(Queue &q, const GpuRoute &route);
void start_attention(Queue &q, const GpuAttend &attend);
void start_score_blocks(Queue &q, const GpuChoose &choose);
void start_choose_blocks(Queue &q, const GpuChoose &choose);
void start_scan(Queue &q, const GpuScan &scan, bool chunked);
void start_sample(Queue &q, const GpuSample &sample);

/* These start nothing, and return false, for shapes that they do not serve. */
bool start_tensor_attention(Queue &q, const GpuAttend &attend);
bool start_chunks(Queue &q, const GpuScan &scan); /* Each span's whole chunks. */

void start_tensor_gemm(Queue &q, const GpuGemm &gemm);

/* Of the code that the current card would run, such as 90. Fails if the module has none for it. */
cudaError_t compiled_capability(int *capability);

#endif
