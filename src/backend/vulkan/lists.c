/* Lists of launches, recorded once as a command buffer. */
#include "backend/vulkan/vulkan.h"

enum {
    GRID_WIDTH = 32768, /* Only 65,535 workgroups to an axis are certain. */
};

struct GpuList {
    /* Where the host cannot write the parameters, `upload` does, before the first run. */
    VkCommandBuffer upload, commands;
    bool uploaded;
    Buffer *slab;
    uint64_t offset, bytes;
    size_t n_dispatches;
};

VkResult lists_open(GpuDevice *device)
{
    device->vk.vkGetDeviceQueue(device->handle, device->gpu.queue_family, 0, &device->queue);
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .queueFamilyIndex = device->gpu.queue_family};
    VK_TRY(device->vk.vkCreateCommandPool(device->handle, &pool, NULL, &device->pool));
    VkFenceCreateInfo fence = {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    return device->vk.vkCreateFence(device->handle, &fence, NULL, &device->fence);
}

void lists_close(GpuDevice *device)
{
    device->vk.vkDestroyFence(device->handle, device->fence, NULL);
    device->vk.vkDestroyCommandPool(device->handle, device->pool, NULL);
}

/* The size of the part of a launch's parameters that is in use. */
static size_t block_bytes(const GpuLaunch *launch)
{
    switch (launch->kernel) {
    case GPU_COPY:
        return 0;
    case GPU_CHAIN:
        return offsetof(GpuChain, ops) + launch->chain.n_ops * sizeof(GpuOp);
    case GPU_GEMV:
        return offsetof(GpuGemv, products) + launch->gemv.n_products * sizeof(GpuProduct);
    case GPU_SCORE_BLOCKS:
    case GPU_CHOOSE_BLOCKS:
        return sizeof(GpuChoose);
    default:
        return max_size(sizeof(GpuGemm), max_size(sizeof(GpuAttend), sizeof(GpuScan)));
    }
}

static size_t block_room(const GpuLaunch *launch)
{
    return round_up(block_bytes(launch), CACHE_LINE);
}

static void barrier(GpuDevice *device, VkCommandBuffer commands, bool to_host)
{
    VkPipelineStageFlags stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    VkAccessFlags reads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;
    VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes,
                              to_host ? VK_ACCESS_HOST_READ_BIT : reads | writes};
    device->vk.vkCmdPipelineBarrier(commands, stages, to_host ? VK_PIPELINE_STAGE_HOST_BIT : stages,
                                    0, 1, &memory, 0, NULL, 0, NULL);
}

/* Everything waits for what was submitted before. */
static VkResult begin(GpuDevice *device, VkCommandBuffer *out)
{
    VkCommandBufferAllocateInfo which = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL,
                                         device->pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkCommandBufferBeginInfo how = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VK_TRY(device->vk.vkAllocateCommandBuffers(device->handle, &which, out));
    VK_TRY(device->vk.vkBeginCommandBuffer(*out, &how));
    barrier(device, *out, false);
    return VK_SUCCESS;
}

static VkResult store_parameters(GpuDevice *device, GpuList *list, const GpuLaunch *launches,
                                 size_t n_launches)
{
    for (size_t i = 0; i < n_launches; i++)
        list->bytes += block_room(&launches[i]);
    if (!list->bytes)
        return VK_SUCCESS;
    VK_TRY(parameters_reserve(device, list->bytes, &list->slab, &list->offset));
    if (!list->slab->host)
        VK_TRY(begin(device, &list->upload));
    uint64_t at = list->offset;
    for (const GpuLaunch *launch = launches; launch < launches + n_launches; launch++) {
        if (list->slab->host)
            memcpy(list->slab->host + at, &launch->chain, block_bytes(launch));
        else if (block_bytes(launch))
            device->vk.vkCmdUpdateBuffer(list->upload, list->slab->handle, at, block_bytes(launch),
                                         &launch->chain);
        at += block_room(launch);
    }
    return list->upload ? device->vk.vkEndCommandBuffer(list->upload) : VK_SUCCESS;
}

static VkResult record_copy(GpuDevice *device, GpuList *list, const GpuCopy *copy)
{
    if (!copy->bytes)
        return VK_SUCCESS;
    const Buffer *to = buffer_holding(device, copy->to), *from = buffer_holding(device, copy->from);
    if (!to || (copy->from && !from))
        return VK_ERROR_UNKNOWN;
    if (from)
        device->vk.vkCmdCopyBuffer(
            list->commands, from->handle, to->handle, 1,
            &(VkBufferCopy){copy->from - from->address, copy->to - to->address, copy->bytes});
    else
        device->vk.vkCmdFillBuffer(list->commands, to->handle, copy->to - to->address, copy->bytes,
                                   0);
    return VK_SUCCESS;
}

static VkResult record_kernel(GpuDevice *device, GpuList *list, const GpuLaunch *launch,
                              GpuAddress block)
{
    Dispatch d;
    for (uint32_t i = 0; launch_dispatch(device, launch, i, &d); i++) {
        VkPipeline pipeline;
        VK_TRY(pipeline_get(device, &d.variant, &pipeline));
        if (i > 0)
            barrier(device, list->commands, false);
        d.push.block = block;
        d.push.scratch = launch->scratch;
        device->vk.vkCmdBindPipeline(list->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
        device->vk.vkCmdPushConstants(list->commands, device->layout, VK_SHADER_STAGE_COMPUTE_BIT,
                                      0, sizeof d.push, &d.push);
        size_t height = divide_up(max_size(d.push.n_groups, 1), GRID_WIDTH);
        device->vk.vkCmdDispatch(list->commands, (uint32_t)divide_up(d.push.n_groups, height),
                                 (uint32_t)height, 1);
        list->n_dispatches++;
    }
    return VK_SUCCESS;
}

static VkResult record(GpuDevice *device, GpuList *list, const GpuLaunch *launches,
                       size_t n_launches)
{
    VK_TRY(store_parameters(device, list, launches, n_launches));
    VK_TRY(begin(device, &list->commands));
    GpuAddress block = list->slab ? list->slab->address + list->offset : 0;
    for (const GpuLaunch *launch = launches; launch < launches + n_launches; launch++) {
        if (launch->barrier && launch > launches)
            barrier(device, list->commands, false);
        VK_TRY(launch->kernel == GPU_COPY ? record_copy(device, list, &launch->copy)
                                          : record_kernel(device, list, launch, block));
        block += block_room(launch);
    }
    barrier(device, list->commands, true);
    return device->vk.vkEndCommandBuffer(list->commands);
}

gander_status list_record(GpuDevice *device, const GpuLaunch *launches, size_t n_launches,
                          bool reused, GpuList **out, size_t *n_dispatches, gander_error *err)
{
    (void)reused;
    *out = NULL;
    for (size_t i = 0; i < n_launches; i++)
        if (launches[i].kernel == GPU_ROUTE && launches[i].route.experts > MAX_EXPERTS)
            return gpu_fail(err, GANDER_ERROR_UNSUPPORTED,
                            "a layer has %u experts, and Vulkan routes among at most %d; use "
                            "--device cpu",
                            launches[i].route.experts, MAX_EXPERTS);
    GpuList *list = calloc(1, sizeof *list);
    VkResult result =
        list ? record(device, list, launches, n_launches) : VK_ERROR_OUT_OF_HOST_MEMORY;
    if (result != VK_SUCCESS) {
        list_forget(device, list);
        return vulkan_fail(err, result, "record a step");
    }
    *out = list;
    *n_dispatches = list->n_dispatches;
    return GANDER_OK;
}

static VkResult run(GpuDevice *device, GpuList *list)
{
    VkCommandBuffer both[] = {list->upload, list->commands};
    uint32_t first = !list->upload || list->uploaded;
    VkSubmitInfo submit = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 2 - first,
                           .pCommandBuffers = both + first};
    VK_TRY(device->vk.vkResetFences(device->handle, 1, &device->fence));
    VK_TRY(device->vk.vkQueueSubmit(device->queue, 1, &submit, device->fence));
    list->uploaded = true;
    return device->vk.vkWaitForFences(device->handle, 1, &device->fence, VK_TRUE, UINT64_MAX);
}

/* Whatever the failure, the list may have run in part. */
gander_status list_run(GpuDevice *device, GpuList *list, gander_error *err)
{
    VkResult result = run(device, list);
    if (result == VK_SUCCESS)
        return GANDER_OK;
    vulkan_fail(err, result, "run a step");
    return err->status = GANDER_ERROR_DEVICE;
}

void list_forget(GpuDevice *device, GpuList *list)
{
    if (!list)
        return;
    VkCommandBuffer both[] = {list->upload, list->commands};
    device->vk.vkFreeCommandBuffers(device->handle, device->pool, COUNT_OF(both), both);
    if (list->slab)
        parameters_release(device, list->slab, list->offset, list->bytes);
    free(list);
}
