/* Buffers. Shaders reach them by address, so no descriptor limits what one may span. */
#include "backend/vulkan/vulkan.h"

enum { SLAB_BYTES = 4 << 20, ALIGNMENT = 256 };

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

/* Takes the first type that has `flags`, since drivers list plainer and faster types first. */
static VkResult allocate(GpuDevice *device, Buffer *buffer, const VkMemoryRequirements *needs,
                         VkMemoryPropertyFlags flags)
{
    const PhysicalDevice *gpu = &device->gpu;
    for (uint32_t i = 0; i < gpu->memory.memoryTypeCount; i++) {
        VkMemoryType type = gpu->memory.memoryTypes[i];
        if (!(needs->memoryTypeBits >> i & 1) || (type.propertyFlags & flags) != flags ||
            (flags == LOCAL && type.heapIndex != gpu->heap) ||
            needs->size > gpu->memory.memoryHeaps[type.heapIndex].size)
            continue;
        VkMemoryAllocateFlagsInfo addressed = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                               .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
        VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &addressed,
                                     needs->size, i};
        VkDeviceMemory memory;
        VK_TRY(device->vk.vkAllocateMemory(device->handle, &info, NULL, &memory));
        buffer->memory = memory;
        buffer->on_device = type.heapIndex == gpu->heap;
        if (!(flags & MAPPABLE))
            return VK_SUCCESS;
        return device->vk.vkMapMemory(device->handle, memory, 0, VK_WHOLE_SIZE, 0,
                                      (void **)&buffer->host);
    }
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

static VkResult make_buffer(GpuDevice *device, BufferUse use, Buffer *buffer)
{
    if (buffer->bytes > device->gpu.properties_1_1.maxMemoryAllocationSize)
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = buffer->bytes,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer handle;
    VK_TRY(device->vk.vkCreateBuffer(device->handle, &info, NULL, &handle));
    buffer->handle = handle;
    VkMemoryRequirements needs;
    device->vk.vkGetBufferMemoryRequirements(device->handle, handle, &needs);

    VkMemoryPropertyFlags needed = use == BUFFER_HOST ? MAPPABLE : LOCAL, preferred = needed;
    if (use == BUFFER_HOST)
        preferred |= CACHED;
    else if (use == BUFFER_PARAMETERS && !device->staging)
        preferred |= MAPPABLE;
    VkResult result = allocate(device, buffer, &needs, preferred);
    if (!buffer->memory && preferred != needed)
        result = allocate(device, buffer, &needs, needed);
    VK_TRY(result);
    VK_TRY(device->vk.vkBindBufferMemory(device->handle, handle, buffer->memory, 0));
    VkBufferDeviceAddressInfo which = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, NULL, handle};
    buffer->address = device->vk.vkGetBufferDeviceAddress(device->handle, &which);
    return VK_SUCCESS;
}

VkResult buffer_create(GpuDevice *device, BufferUse use, uint64_t bytes, Buffer **out)
{
    Buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    *buffer = (Buffer){device->buffers, .bytes = bytes ? bytes : 4};
    device->buffers = buffer;
    VkResult result = make_buffer(device, use, buffer);
    if (result == VK_SUCCESS)
        *out = buffer;
    else
        buffer_destroy(device, buffer);
    return result;
}

void buffer_destroy(GpuDevice *device, Buffer *buffer)
{
    Buffer **link = &device->buffers;
    while (*link != buffer)
        link = &(*link)->next;
    *link = buffer->next;
    device->vk.vkDestroyBuffer(device->handle, buffer->handle, NULL);
    device->vk.vkFreeMemory(device->handle, buffer->memory, NULL);
    free(buffer);
}

const Buffer *buffer_holding(const GpuDevice *device, GpuAddress address)
{
    const Buffer *buffer = device->buffers;
    while (buffer && address - buffer->address >= buffer->bytes)
        buffer = buffer->next;
    return buffer;
}

/* Only the budget extension knows what other programs hold. */
uint64_t memory_free_bytes(GpuDevice *device)
{
    const PhysicalDevice *gpu = &device->gpu;
    uint64_t limit = gpu->memory.memoryHeaps[gpu->heap].size, used = 0;
    for (const Buffer *buffer = device->buffers; buffer; buffer = buffer->next)
        used += buffer->on_device ? buffer->bytes : 0;
    if (gpu->has_budget) {
        VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
        VkPhysicalDeviceMemoryProperties2 all = {
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, &budget};
        vkGetPhysicalDeviceMemoryProperties2(gpu->handle, &all);
        limit = budget.heapBudget[gpu->heap];
        used = budget.heapUsage[gpu->heap];
    }
    return limit > used ? limit - used : 0;
}

VkResult parameters_reserve(GpuDevice *device, uint64_t bytes, Buffer **slab, uint64_t *offset)
{
    Buffer *old = device->slab;
    if (!old || old->used + bytes > old->bytes) {
        VK_TRY(
            buffer_create(device, BUFFER_PARAMETERS, max_size(bytes, SLAB_BYTES), &device->slab));
        if (old && !old->n_users)
            buffer_destroy(device, old);
    }
    *slab = device->slab;
    *offset = device->slab->used;
    device->slab->used += round_up(bytes, ALIGNMENT);
    device->slab->n_users++;
    return VK_SUCCESS;
}

/* The latest room is taken back at once, so lists that run once do not use up a slab. */
void parameters_release(GpuDevice *device, Buffer *slab, uint64_t offset, uint64_t bytes)
{
    if (offset + round_up(bytes, ALIGNMENT) == slab->used)
        slab->used = offset;
    if (--slab->n_users)
        return;
    slab->used = 0;
    if (slab != device->slab)
        buffer_destroy(device, slab);
}
