/* The module's table of functions, over the CUDA runtime. */
#include "backend/cuda/cublas.cuh"
#include "backend/cuda/list.cuh"

#include <stdlib.h>

namespace
{

constexpr int OLDEST_CAPABILITY = 75;
constexpr uint64_t LARGEST_ALLOCATION = 1ull << 40; /* CUDA has no limit of its own. */
constexpr uint32_t CUBLAS_FROM = 128, CHUNKED_FROM = 2 * CHUNK_TOKENS, SPLIT_PAGES = 64;

gander_status status_of(cudaError_t error, const char *task, gander_error *err)
{
    if (error == cudaErrorMemoryAllocation)
        return gpu_fail(err, GANDER_ERROR_MEMORY,
                        "too little GPU memory is free to %s; close other programs on the card",
                        task);
    if (error == CUBLAS_FAILED)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "cuBLASLt failed to multiply; GANDER_GPU=no-cublas does without it");
    if (error)
        return gpu_fail(err, GANDER_ERROR_DEVICE, "CUDA failed to %s: %s (error %d)", task,
                        cudaGetErrorString(error), int(error));
    return GANDER_OK;
}

gander_status count(size_t *n_devices, gander_error *err)
{
    int n = 0, version = 0;
    cudaError_t error = cudaGetDeviceCount(&n);
    cudaDriverGetVersion(&version);
    *n_devices = error ? 0 : size_t(n);
    if (error && (!version || error == cudaErrorStubLibrary))
        return gpu_fail(err, GANDER_ERROR_DEVICE, "no NVIDIA driver is installed");
    if (error == cudaErrorInsufficientDriver)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "the NVIDIA driver supports CUDA %d.%d, but gander was built for CUDA %d; "
                        "update the driver, or use --device vulkan",
                        version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    if (error == cudaErrorNoDevice)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "the NVIDIA driver finds no card: check nvidia-smi and "
                        "CUDA_VISIBLE_DEVICES");
    return status_of(error, "list its cards", err);
}

gander_status examine(int index, cudaDeviceProp *card, gander_error *err)
{
    TRY(status_of(cudaGetDeviceProperties(card, index), "describe the card", err));
    if (10 * card->major + card->minor < OLDEST_CAPABILITY)
        return gpu_fail(
            err, GANDER_ERROR_DEVICE,
            "%s has compute capability %d.%d, but gander needs 7.5; use --device vulkan",
            card->name, card->major, card->minor);
    return GANDER_OK;
}

gander_status describe(size_t index, char *text, size_t size, gander_error *err)
{
    cudaDeviceProp card;
    int version = 0;
    TRY(examine(int(index), &card, err));
    cudaDriverGetVersion(&version);
    snprintf(text, size, "%s, %zu MiB, compute capability %d.%d, driver for CUDA %d.%d", card.name,
             card.totalGlobalMem >> 20, card.major, card.minor, version / 1000,
             version % 1000 / 10);
    return GANDER_OK;
}

/* *capability gets that of the code which the card will run. It may be less than the card's. */
gander_status enter_card(int index, cudaDeviceProp *card, int *capability, gander_error *err)
{
    TRY(examine(index, card, err));
    TRY(status_of(cudaSetDevice(index), "open the card", err));
    cudaError_t error = compiled_capability(capability);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
        error == cudaErrorUnsupportedPtxVersion)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "this build has no kernels for %s; build with "
                        "-DGANDER_CUDA_ARCHITECTURES=%d%d, or use --device vulkan",
                        card->name, card->major, card->minor);
    return status_of(error, "load the kernels", err);
}

uint32_t switched_number(const GpuOptions &options, const char *name, uint32_t usual)
{
    const char *text = gpu_switch(options.switches, name);
    unsigned long number = text ? strtoul(text, nullptr, 10) : 0;
    return number ? uint32_t(lesser(number, 1ul << 20)) : usual;
}

Paths choose_paths(const GpuOptions &options, int capability)
{
    Paths paths = {};
    paths.int8 = paths.tensor_gemm = paths.tensor_attention = paths.cublas = !options.exact;
    paths.chunks = !options.exact && capability >= 80;
    paths.overlap = capability >= 90;
    paths.graphs = true;
    for (const PathName &path : PATH_NAMES) {
        char name[32];
        snprintf(name, sizeof name, "no-%s", path.name);
        paths.*path.field &= !gpu_switch(options.switches, name);
    }
    return paths;
}

void list_features(const GpuDevice &device, GpuInfo *info)
{
    auto &text = info->features;
    int length = 0;
    for (const PathName &path : PATH_NAMES)
        if (device.paths.*path.field)
            length += snprintf(text + length, sizeof text - length, "%s%s", length ? ", " : "",
                               path.name);
    if (!length)
        snprintf(text, sizeof text, "plain kernels");
}

void close_device(GpuDevice *device)
{
    cudaSetDevice(device->index);
    cublas_close(device->cublas);
    if (device->stream)
        cudaStreamDestroy(device->stream);
    free(device);
}

gander_status open_device(const GpuOptions *options, GpuDevice **out, GpuInfo *info,
                          gander_error *err)
{
    cudaDeviceProp card;
    int capability = 0;
    TRY(enter_card(int(options->index), &card, &capability, err));
    GpuDevice *device = static_cast<GpuDevice *>(malloc(sizeof *device));
    if (!device)
        return gpu_fail(err, GANDER_ERROR_MEMORY, "out of memory");
    *device = {int(options->index), uint32_t(card.multiProcessorCount),
               card.sharedMemPerBlockOptin};
    device->paths = choose_paths(*options, capability);
    device->cublas_from = switched_number(*options, "cublas-from", CUBLAS_FROM);
    uint32_t pages = switched_number(*options, "split-pages", SPLIT_PAGES);
    *info = {"",
             "",
             LARGEST_ALLOCATION,
             TILE_PAIRS,
             GPU_GEMV_ROWS + 1,
             CHUNKED_FROM,
             pages * GPU_PAGE_TOKENS};
    const char *fatal = nullptr;
    cudaError_t error = cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking);
    if (device->paths.cublas && device->paths.tensor_gemm)
        device->cublas = cublas_open();
    device->paths.cublas = device->cublas;
    if (!error)
        error = check_paths(device, info, &fatal);
    if (error) {
        close_device(device);
        if (fatal)
            return gpu_fail(
                err, GANDER_ERROR_DEVICE,
                "%s failed its check on this card: %s; GANDER_GPU=no-%s does without it", fatal,
                cudaGetErrorString(error), fatal);
        char task[64];
        snprintf(task, sizeof task, "check the card, which takes %zu bytes", check_bytes());
        return status_of(error, error == cudaErrorMemoryAllocation ? task : "check the card", err);
    }
    list_features(*device, info);
    *out = device;
    return GANDER_OK;
}

uint64_t free_bytes(GpuDevice *device)
{
    size_t available = 0, total = 0;
    return cudaSetDevice(device->index) || cudaMemGetInfo(&available, &total) ? 0 : available;
}

gander_status allocate(GpuDevice *device, GpuMemoryKind kind, uint64_t bytes, GpuMemory *out,
                       gander_error *err)
{
    void *memory = nullptr;
    cudaError_t error = cudaSetDevice(device->index);
    if (!error)
        error = kind == GPU_MEMORY_HOST ? cudaHostAlloc(&memory, bytes, cudaHostAllocDefault)
                                        : cudaMalloc(&memory, bytes);
    TRY(status_of(error, "allocate", err));
    *out = {uintptr_t(memory), kind == GPU_MEMORY_HOST ? memory : nullptr, nullptr};
    return GANDER_OK;
}

void release(GpuDevice *device, GpuMemory *memory)
{
    cudaSetDevice(device->index);
    (memory->host ? cudaFreeHost : cudaFree)(pointer_to(memory->address));
}

uint64_t scratch_bytes(GpuDevice *device, const GpuLaunch *launch)
{
    cudaSetDevice(device->index); /* cuBLASLt may be asked what it can do. */
    return issue(device, launch, 1, true).scratch_bytes;
}

gander_status record(GpuDevice *device, const GpuLaunch *launches, size_t n_launches, bool reused,
                     GpuList **out, size_t *n_dispatches, gander_error *err)
{
    TRY(status_of(cudaSetDevice(device->index), "prepare a step", err));
    Queue rehearsal = issue(device, launches, n_launches, true);
    GpuList list = {nullptr, launches, n_launches};
    TRY(status_of(rehearsal.error, "prepare a step", err));
    /* Another library's thread can ruin a capture. Then the kernels are started one by one. */
    if (reused && device->paths.graphs && n_launches)
        capture(device, &list);

    size_t bytes = list.graph ? 0 : n_launches * sizeof *launches;
    *out = static_cast<GpuList *>(malloc(sizeof list + bytes));
    if (!*out) {
        if (list.graph)
            cudaGraphExecDestroy(list.graph);
        return gpu_fail(err, GANDER_ERROR_MEMORY, "out of memory");
    }
    list.launches = bytes ? static_cast<GpuLaunch *>(memcpy(*out + 1, launches, bytes)) : nullptr;
    **out = list;
    *n_dispatches = rehearsal.n_kernels;
    return GANDER_OK;
}

/* Part of the list may have run, so whatever went wrong, the device's contents are lost. */
gander_status run(GpuDevice *device, GpuList *list, gander_error *err)
{
    cudaError_t error = cudaSetDevice(device->index);
    if (status_of(error ? error : run_list(device, *list), "run a step", err))
        return err->status = GANDER_ERROR_DEVICE;
    return GANDER_OK;
}

void forget(GpuDevice *device, GpuList *list)
{
    cudaSetDevice(device->index);
    if (list->graph)
        cudaGraphExecDestroy(list->graph);
    free(list);
}

} // namespace

const GpuDriver *gander_gpu_driver()
{
    static const GpuDriver driver = {GPU_DRIVER_VERSION,
                                     sizeof(GpuLaunch),
                                     "no-int8,no-tensor-gemm,no-cublas,no-tensor-attention,no-"
                                     "chunks,no-graphs,no-overlap,cublas-from,split-pages",
                                     count,
                                     describe,
                                     open_device,
                                     close_device,
                                     free_bytes,
                                     allocate,
                                     release,
                                     scratch_bytes,
                                     record,
                                     run,
                                     forget};
    return &driver;
}
