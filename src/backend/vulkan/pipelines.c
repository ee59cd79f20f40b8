/* The embedded shaders, and the pipelines that are made from them as launches need them. */
#include "backend/vulkan/vulkan.h"

typedef struct Shader {
    const char *name;
    uint32_t features;
    const uint32_t *code;
    size_t bytes;
} Shader;

#include "shaders.inc" /* static const Shader shaders[] */

bool shaders_have(uint32_t feature)
{
    for (size_t i = 0; i < COUNT_OF(shaders); i++)
        if (shaders[i].features & feature)
            return true;
    return false;
}

static VkResult create_module(GpuDevice *device, const Variant *variant, VkShaderModule *out)
{
    for (const Shader *shader = shaders; shader < shaders + COUNT_OF(shaders); shader++) {
        VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                         .codeSize = shader->bytes, .pCode = shader->code};
        if (shader->features == variant->features && strcmp(shader->name, variant->shader) == 0)
            return device->vk.vkCreateShaderModule(device->handle, &info, NULL, out);
    }
    return VK_ERROR_FEATURE_NOT_PRESENT;
}

static VkResult create_pipeline(GpuDevice *device, const Variant *variant, VkPipeline *out)
{
    VkSpecializationMapEntry entries[CONSTANT_COUNT];
    for (uint32_t i = 0; i < CONSTANT_COUNT; i++)
        entries[i] = (VkSpecializationMapEntry){i, i * (uint32_t)sizeof i, sizeof i};
    VkSpecializationInfo constants = {CONSTANT_COUNT, entries, sizeof variant->constants,
                                      variant->constants};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = device->gpu.fast.subgroup_size};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = device->layout,
    };
    if (variant->features & WITH_SUBGROUPS) {
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        info.stage.pNext = device->gpu.pins_subgroups ? &size : NULL;
    }
    VK_TRY(create_module(device, variant, &info.stage.module));
    VkResult result =
        device->vk.vkCreateComputePipelines(device->handle, VK_NULL_HANDLE, 1, &info, NULL, out);
    device->vk.vkDestroyShaderModule(device->handle, info.stage.module, NULL);
    return result;
}

static bool same_variant(const Variant *a, const Variant *b)
{
    return a->features == b->features &&
           memcmp(a->constants, b->constants, sizeof a->constants) == 0 &&
           strcmp(a->shader, b->shader) == 0;
}

VkResult pipeline_get(GpuDevice *device, const Variant *variant, VkPipeline *out)
{
    for (const Pipeline *known = device->pipelines; known; known = known->next) {
        if (same_variant(&known->variant, variant)) {
            *out = known->handle;
            return VK_SUCCESS;
        }
    }
    Pipeline *pipeline = malloc(sizeof *pipeline);
    VkResult result =
        pipeline ? create_pipeline(device, variant, out) : VK_ERROR_OUT_OF_HOST_MEMORY;
    if (result != VK_SUCCESS) {
        free(pipeline);
        return result;
    }
    *pipeline = (Pipeline){device->pipelines, *variant, *out};
    device->pipelines = pipeline;
    return VK_SUCCESS;
}

void pipelines_destroy(GpuDevice *device)
{
    while (device->pipelines) {
        Pipeline *pipeline = device->pipelines;
        device->pipelines = pipeline->next;
        device->vk.vkDestroyPipeline(device->handle, pipeline->handle, NULL);
        free(pipeline);
    }
}
