/* A libvulkan.so.1 that passes calls on to the real one, but for the faults in its environment:
 *
 *     FAULT_NO_ADDRESSES     devices lack bufferDeviceAddress
 *     FAULT_MEMORY=BYTES     allocations fail once they add up to more
 *     FAULT_LOST=FILE        the device is lost once that file exists
 *     FAULT_CALL=N           the Nth call that makes or begins something runs out of memory
 *
 * With COUNT_CALLS=FILE, it writes a line there for each such call and each submission. With
 * DRAIN_QUEUE, each submission first waits until the queue is idle. */
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan.h>

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void note(const char *call)
{
    const char *path = getenv("COUNT_CALLS");
    FILE *file = path ? fopen(path, "a") : NULL;
    if (file) {
        fprintf(file, "%s\n", call);
        fclose(file);
    }
}

static bool fails(const char *call)
{
    static long calls;
    const char *which = getenv("FAULT_CALL");
    note(call);
    return which && ++calls == strtol(which, NULL, 10);
}

/* The functions that only FAULT_CALL touches. */
#define FALLIBLE(X)                                                                                \
    X(vkCreateDevice, (VkPhysicalDevice a, const VkDeviceCreateInfo *b, Callbacks c, VkDevice *d), \
      (a, b, c, d))                                                                                \
    X(vkCreateCommandPool,                                                                         \
      (VkDevice a, const VkCommandPoolCreateInfo *b, Callbacks c, VkCommandPool *d), (a, b, c, d)) \
    X(vkCreateFence, (VkDevice a, const VkFenceCreateInfo *b, Callbacks c, VkFence *d),            \
      (a, b, c, d))                                                                                \
    X(vkCreateBuffer, (VkDevice a, const VkBufferCreateInfo *b, Callbacks c, VkBuffer *d),         \
      (a, b, c, d))                                                                                \
    X(vkBindBufferMemory, (VkDevice a, VkBuffer b, VkDeviceMemory c, VkDeviceSize d),              \
      (a, b, c, d))                                                                                \
    X(vkCreateShaderModule,                                                                        \
      (VkDevice a, const VkShaderModuleCreateInfo *b, Callbacks c, VkShaderModule *d),             \
      (a, b, c, d))                                                                                \
    X(vkBeginCommandBuffer, (VkCommandBuffer a, const VkCommandBufferBeginInfo *b), (a, b))

typedef const VkAllocationCallbacks *Callbacks;

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists. */
#define WRAP(name, parameters, arguments)                                          \
    static PFN_##name real_##name;                                                 \
    static VkResult faulty_##name parameters                                       \
    {                                                                              \
        return fails(#name) ? VK_ERROR_OUT_OF_HOST_MEMORY : real_##name arguments; \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
FALLIBLE(WRAP)

static PFN_vkGetPhysicalDeviceFeatures2 real_vkGetPhysicalDeviceFeatures2;
static PFN_vkAllocateMemory real_vkAllocateMemory;
static PFN_vkQueueSubmit real_vkQueueSubmit;
static PFN_vkQueueWaitIdle real_vkQueueWaitIdle;
static PFN_vkGetDeviceProcAddr real_vkGetDeviceProcAddr;

static void faulty_vkGetPhysicalDeviceFeatures2(VkPhysicalDevice gpu,
                                                VkPhysicalDeviceFeatures2 *features)
{
    real_vkGetPhysicalDeviceFeatures2(gpu, features);
    for (VkBaseOutStructure *link = features->pNext; link; link = link->pNext)
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES &&
            getenv("FAULT_NO_ADDRESSES"))
            ((VkPhysicalDeviceVulkan12Features *)link)->bufferDeviceAddress = VK_FALSE;
}

static VkResult faulty_vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                                        Callbacks callbacks, VkDeviceMemory *out)
{
    static uint64_t taken;
    const char *limit = getenv("FAULT_MEMORY");
    if (fails("vkAllocateMemory") ||
        (limit && taken + info->allocationSize > strtoull(limit, NULL, 10)))
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    taken += info->allocationSize;
    return real_vkAllocateMemory(device, info, callbacks, out);
}

static VkResult faulty_vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *submits,
                                     VkFence fence)
{
    const char *sign = getenv("FAULT_LOST");
    note("vkQueueSubmit");
    if (sign && access(sign, F_OK) == 0)
        return VK_ERROR_DEVICE_LOST;
    VkResult result = getenv("DRAIN_QUEUE") ? real_vkQueueWaitIdle(queue) : VK_SUCCESS;
    return result == VK_SUCCESS ? real_vkQueueSubmit(queue, count, submits, fence) : result;
}

static PFN_vkVoidFunction faulty_vkGetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction intercept(const char *name, PFN_vkVoidFunction real)
{
#define INTERCEPT(function, ...)                      \
    if (real && strcmp(name, #function) == 0) {       \
        real_##function = (PFN_##function)real;       \
        return (PFN_vkVoidFunction)faulty_##function; \
    }
    FALLIBLE(INTERCEPT)
    INTERCEPT(vkGetPhysicalDeviceFeatures2, )
    INTERCEPT(vkAllocateMemory, )
    INTERCEPT(vkQueueSubmit, )
    INTERCEPT(vkGetDeviceProcAddr, )
    return real;
}

static PFN_vkVoidFunction faulty_vkGetDeviceProcAddr(VkDevice device, const char *name)
{
    real_vkQueueWaitIdle = (PFN_vkQueueWaitIdle)real_vkGetDeviceProcAddr(device, "vkQueueWaitIdle");
    return intercept(name, real_vkGetDeviceProcAddr(device, name));
}

__attribute__((visibility("default"))) PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                const char *name);

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name)
{
    static PFN_vkGetInstanceProcAddr real;
    if (!real) {
        void *symbol = dlsym(dlopen(REAL_LOADER, RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr");
        memcpy((void *)&real, (const void *)&symbol, sizeof real);
    }
    return intercept(name, real(instance, name));
}
