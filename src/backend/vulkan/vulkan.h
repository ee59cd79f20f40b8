/* The Vulkan module: devices, their memory, pipelines, and lists of launches. */
#ifndef BACKEND_VULKAN_VULKAN_H
#define BACKEND_VULKAN_VULKAN_H

#include "backend/gpu/driver.h"
#include "backend/vulkan/interface.h"
#include "base/memory.h"

#include <volk.h>

/* ---- Physical devices ---- */

/* The shape of a cooperative product: m by k halves, times k by n. */
typedef struct MatrixShape {
    uint32_t m, n, k;
} MatrixShape;

/* The optional features. Each is 0 where the card lacks it or it is switched off. */
typedef struct FastPaths {
    uint32_t subgroup_size;
    bool int8_dot;
    MatrixShape matrices;
} FastPaths;

enum { MAX_KNOWN_EXTENSIONS = 5 };

typedef struct PhysicalDevice {
    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceVulkan11Properties properties_1_1;
    VkPhysicalDeviceVulkan12Properties properties_1_2;
    VkPhysicalDeviceMemoryProperties memory;
    const char *lacks; /* A feature that gander needs, or NULL. */
    uint32_t queue_family, heap;
    FastPaths fast;
    bool pins_subgroups, has_budget;
    const char *extensions[MAX_KNOWN_EXTENSIONS]; /* Those that it has and gander knows. */
    uint32_t n_extensions;
} PhysicalDevice;

/* Discrete GPUs come first, and software last. Getting one that lacks a needed feature fails. */
gander_status physical_device_count(size_t *n_devices, gander_error *err);
gander_status physical_device_get(size_t index, PhysicalDevice *gpu, gander_error *err);

/* With the features of `gpu->fast`. */
VkResult create_logical_device(const PhysicalDevice *gpu, VkDevice *out);

/* Says that `action` failed, and why. */
gander_status vulkan_fail(gander_error *err, VkResult result, const char *action);

/* Returns from the caller if a Vulkan call fails. */
#define VK_TRY(call)               \
    do {                           \
        VkResult result_ = (call); \
        if (result_ < VK_SUCCESS)  \
            return result_;        \
    } while (0)

/* ---- Memory ---- */

typedef struct Buffer {
    struct Buffer *next;
    VkBuffer handle;
    VkDeviceMemory memory;
    GpuAddress address;
    uint64_t bytes;
    uint8_t *host; /* NULL unless it is mapped. */
    bool on_device;
    uint64_t used, n_users; /* Of a slab of parameters. */
} Buffer;

typedef enum BufferUse { BUFFER_DEVICE, BUFFER_HOST, BUFFER_PARAMETERS } BufferUse;

VkResult buffer_create(GpuDevice *device, BufferUse use, uint64_t bytes, Buffer **out);
void buffer_destroy(GpuDevice *device, Buffer *buffer);
const Buffer *buffer_holding(const GpuDevice *device, GpuAddress address); /* Or NULL. */
uint64_t memory_free_bytes(GpuDevice *device);

/* Finds room for a list's parameters. Lists share slabs, as drivers may allow few allocations. */
VkResult parameters_reserve(GpuDevice *device, uint64_t bytes, Buffer **slab, uint64_t *offset);
void parameters_release(GpuDevice *device, Buffer *slab, uint64_t offset, uint64_t bytes);

/* ---- Pipelines ---- */

/* What a shader may be compiled with. */
enum { WITH_SUBGROUPS = 1, WITH_INT8_DOT = 2, WITH_MATRICES = 4, WITH_BLOCKS = 8 };

typedef struct Variant {
    const char *shader; /* Its file's name. */
    uint32_t features;
    uint32_t constants[CONSTANT_COUNT];
} Variant;

typedef struct Pipeline {
    struct Pipeline *next;
    Variant variant;
    VkPipeline handle;
} Pipeline;

/* Whether this build's compiler could make such shaders. */
bool shaders_have(uint32_t feature);
VkResult pipeline_get(GpuDevice *device, const Variant *variant, VkPipeline *out);
void pipelines_destroy(GpuDevice *device);

/* ---- Launches ---- */

typedef struct Dispatch {
    Variant variant;
    GpuPush push;
} Dispatch;

enum {
    TILE_PAIRS = 32,
    MAX_EXPERTS = 2048, /* They are ranked and counted in shared memory. */
};

/* Sets `out` to dispatch `index` of a launch, or returns false if it has no more. Each waits for
 * the one before. The caller fills in the addresses. */
bool launch_dispatch(const GpuDevice *device, const GpuLaunch *launch, uint32_t index,
                     Dispatch *out);
uint64_t launch_scratch_bytes(GpuDevice *device, const GpuLaunch *launch);

/* What a device's lists share. Closing follows even an opening that failed. */
VkResult lists_open(GpuDevice *device);
void lists_close(GpuDevice *device);

gander_status list_record(GpuDevice *device, const GpuLaunch *launches, size_t n_launches,
                          bool reused, GpuList **out, size_t *n_dispatches, gander_error *err);
gander_status list_run(GpuDevice *device, GpuList *list, gander_error *err);
void list_forget(GpuDevice *device, GpuList *list);

struct GpuDevice {
    PhysicalDevice gpu;
    bool chunks;  /* Long spans are scanned chunkwise. */
    bool staging; /* Parameters reach the device by a copy, even where the host could write them. */
    struct VolkDeviceTable vk;
    VkDevice handle;
    VkQueue queue;
    VkCommandPool pool;
    VkFence fence;
    VkPipelineLayout layout;
    Buffer *buffers, *slab;
    Pipeline *pipelines;
};

#endif
