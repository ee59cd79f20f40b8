/* The module's table, and opening a device. */
#include "backend/vulkan/vulkan.h"

enum {
    LARGEST_ALLOCATION = 1 << 30, /* Drivers can fail below the limit that they state. */
    SPLIT_KEYS = 2048,
    TILED_FROM = 4,
    CHUNKED_FROM = 4 * CHUNK,
};

/* Multiply-adds in a submit. Watchdogs allow as little as two seconds. */
static const uint64_t DISCRETE_WORK = 100000000000, INTEGRATED_WORK = 10000000000;

static gander_status describe(size_t index, char *text, size_t size, gander_error *err)
{
    PhysicalDevice gpu;
    TRY(physical_device_get(index, &gpu, err));
    bool software = gpu.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    snprintf(text, size, "%s, %s%.1f GiB, %s %s", gpu.properties.deviceName,
             software ? "software on the CPU, " : "",
             (double)gpu.memory.memoryHeaps[gpu.heap].size / (1 << 30),
             gpu.properties_1_2.driverName, gpu.properties_1_2.driverInfo);
    return GANDER_OK;
}

static void apply_switches(GpuDevice *device, const GpuOptions *options)
{
    FastPaths *fast = &device->gpu.fast;
    if (gpu_switch(options->switches, "no-subgroups"))
        fast->subgroup_size = 0;
    if (options->exact || gpu_switch(options->switches, "no-int8"))
        fast->int8_dot = false;
    if (options->exact || gpu_switch(options->switches, "no-matrices") || !fast->subgroup_size)
        fast->matrices = (MatrixShape){0};
    device->chunks = !gpu_switch(options->switches, "no-chunks");
    device->staging = gpu_switch(options->switches, "staging");
}

static GpuInfo info_of(const GpuDevice *device)
{
    const FastPaths *fast = &device->gpu.fast;
    bool discrete = device->gpu.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    GpuInfo info = {
        .largest_allocation =
            min_size(LARGEST_ALLOCATION, device->gpu.properties_1_1.maxMemoryAllocationSize),
        .tile_pairs = TILE_PAIRS,
        .tiled_from = TILED_FROM,
        .chunked_from = CHUNKED_FROM,
        .split_keys = SPLIT_KEYS,
        .submit_work = discrete ? DISCRETE_WORK : INTEGRATED_WORK,
    };
    char subgroups[32] = "no subgroups", matrices[64] = "";
    if (fast->subgroup_size)
        snprintf(subgroups, sizeof subgroups, "subgroups of %u", fast->subgroup_size);
    if (fast->matrices.m)
        snprintf(matrices, sizeof matrices, ", matrices of %ux%ux%u", fast->matrices.m,
                 fast->matrices.n, fast->matrices.k);
    snprintf(info.features, sizeof info.features, "%s%s%s%s%s", subgroups,
             fast->int8_dot ? ", int8 dot" : "", matrices, device->chunks ? ", chunked scans" : "",
             device->staging ? ", staging" : "");
    return info;
}

static VkResult start(GpuDevice *device)
{
    VkDevice handle;
    VK_TRY(create_logical_device(&device->gpu, &handle));
    device->handle = handle;
    volkLoadDeviceTable(&device->vk, handle);
    VK_TRY(lists_open(device));
    VkPushConstantRange push = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(GpuPush)};
    VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .pushConstantRangeCount = 1, .pPushConstantRanges = &push};
    return device->vk.vkCreatePipelineLayout(handle, &layout, NULL, &device->layout);
}

static void close_device(GpuDevice *device)
{
    if (device->handle) {
        if (device->slab)
            buffer_destroy(device, device->slab);
        pipelines_destroy(device);
        device->vk.vkDestroyPipelineLayout(device->handle, device->layout, NULL);
        lists_close(device);
        device->vk.vkDestroyDevice(device->handle, NULL);
    }
    free(device);
}

static gander_status open_device(const GpuOptions *options, GpuDevice **out, GpuInfo *info,
                                 gander_error *err)
{
    *out = NULL;
    PhysicalDevice gpu;
    TRY(physical_device_get(options->index, &gpu, err));
    GpuDevice *device = calloc(1, sizeof *device);
    if (!device)
        return vulkan_fail(err, VK_ERROR_OUT_OF_HOST_MEMORY, "open the device");
    device->gpu = gpu;
    apply_switches(device, options);
    VkResult result = start(device);
    if (result != VK_SUCCESS) {
        close_device(device);
        return vulkan_fail(err, result, "open the device");
    }
    *out = device;
    *info = info_of(device);
    return GANDER_OK;
}

static gander_status allocate(GpuDevice *device, GpuMemoryKind kind, uint64_t bytes, GpuMemory *out,
                              gander_error *err)
{
    Buffer *buffer;
    VkResult result = buffer_create(device, kind == GPU_MEMORY_HOST ? BUFFER_HOST : BUFFER_DEVICE,
                                    bytes, &buffer);
    if (result != VK_SUCCESS)
        return vulkan_fail(err, result, "allocate memory");
    *out = (GpuMemory){buffer->address, buffer->host, buffer};
    return GANDER_OK;
}

static void release(GpuDevice *device, GpuMemory *memory)
{
    buffer_destroy(device, memory->own);
}

const GpuDriver *gander_gpu_driver(void)
{
    static const GpuDriver driver = {
        GPU_DRIVER_VERSION,
        sizeof(GpuLaunch),
        .switches = "no-subgroups,no-int8,no-matrices,no-chunks,staging",
        .count = physical_device_count,
        .describe = describe,
        .open = open_device,
        .close = close_device,
        .free_bytes = memory_free_bytes,
        .allocate = allocate,
        .release = release,
        .scratch_bytes = launch_scratch_bytes,
        .record = list_record,
        .run = list_run,
        .forget = list_forget,
    };
    return &driver;
}
