/* Takes the place of the module's memory.c and lists.c, for a driver that can compile shaders but
 * has no card to run them on. A list only makes its pipelines, and names each on standard error. */
#include "backend/vulkan/vulkan.h"

static const uint64_t CAPACITY = 80ull << 30;

struct GpuList {
    char nothing;
};

VkResult buffer_create(GpuDevice *device, BufferUse use, uint64_t bytes, Buffer **out)
{
    static GpuAddress next = 1 << 20;
    (void)device;
    Buffer *buffer = malloc(sizeof *buffer);
    uint8_t *host = use == BUFFER_HOST ? calloc(1, bytes) : NULL;
    if (!buffer || (use == BUFFER_HOST && !host)) {
        free(buffer);
        free(host);
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    }
    *buffer = (Buffer){.address = next, .host = host};
    next += round_up(bytes, 256);
    *out = buffer;
    return VK_SUCCESS;
}

void buffer_destroy(GpuDevice *device, Buffer *buffer)
{
    (void)device;
    free(buffer->host);
    free(buffer);
}

uint64_t memory_free_bytes(GpuDevice *device)
{
    (void)device;
    return CAPACITY;
}

VkResult lists_open(GpuDevice *device)
{
    (void)device;
    return VK_SUCCESS;
}

void lists_close(GpuDevice *device)
{
    (void)device;
}

static VkResult compile(GpuDevice *device, const Variant *variant)
{
    const Pipeline *latest = device->pipelines;
    VkPipeline pipeline;
    VK_TRY(pipeline_get(device, variant, &pipeline));
    if (device->pipelines == latest)
        return VK_SUCCESS;
    fprintf(stderr, "compiled %s, features %u, constants", variant->shader, variant->features);
    for (size_t i = 0; i < CONSTANT_COUNT; i++)
        fprintf(stderr, " %u", variant->constants[i]);
    fputc('\n', stderr);
    return VK_SUCCESS;
}

gander_status list_record(GpuDevice *device, const GpuLaunch *launches, size_t n_launches,
                          bool reused, GpuList **out, size_t *n_dispatches, gander_error *err)
{
    static GpuList any;
    (void)reused;
    *out = &any;
    *n_dispatches = 0;
    for (const GpuLaunch *launch = launches; launch < launches + n_launches; launch++) {
        Dispatch d;
        for (uint32_t i = 0; launch_dispatch(device, launch, i, &d); i++, ++*n_dispatches) {
            VkResult result = compile(device, &d.variant);
            if (result != VK_SUCCESS)
                return vulkan_fail(err, result, "compile a shader");
        }
    }
    return GANDER_OK;
}

gander_status list_run(GpuDevice *device, GpuList *list, gander_error *err)
{
    (void)device, (void)list, (void)err;
    return GANDER_OK;
}

void list_forget(GpuDevice *device, GpuList *list)
{
    (void)device, (void)list;
}
