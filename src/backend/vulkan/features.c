/* What a card can do, which of that to trust, and turning it on. */
#include "backend/vulkan/matrices.h"
#include "backend/vulkan/vulkan.h"

enum { SHARED_BYTES = 32768, VENDOR_APPLE = 0x106b, VENDOR_INTEL = 0x8086 };

static const char SIZE_CONTROL[] = "VK_EXT_subgroup_size_control";
static const char DOT_PRODUCT[] = "VK_KHR_shader_integer_dot_product";
static const char MATRICES[] = "VK_KHR_cooperative_matrix";
static const char BUDGET[] = "VK_EXT_memory_budget";
static const char PORTABILITY[] = "VK_KHR_portability_subset"; /* Must be enabled if present. */

static VkResult find_extensions(Card *card)
{
    static const char *const known[MAX_CARD_EXTENSIONS] = {SIZE_CONTROL, DOT_PRODUCT, MATRICES,
                                                           BUDGET, PORTABILITY};
    uint32_t count;
    VK_TRY(vkEnumerateDeviceExtensionProperties(card->handle, NULL, &count, NULL));
    VkExtensionProperties *all = calloc(count + 1, sizeof *all);
    if (!all)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    VkResult result = vkEnumerateDeviceExtensionProperties(card->handle, NULL, &count, all);
    for (size_t k = 0; k < COUNT_OF(known); k++) {
        size_t i = 0;
        while (i < count && strcmp(all[i].extensionName, known[k]) != 0)
            i++;
        if (i < count)
            card->extensions[card->n_extensions++] = known[k];
    }
    free(all);
    return result;
}

static bool has_extension(const Card *card, const char *name)
{
    for (size_t i = 0; i < card->n_extensions; i++)
        if (card->extensions[i] == name)
            return true;
    return false;
}

static bool has_in_1_3(const Card *card, const char *extension)
{
    return card->properties.apiVersion >= VK_API_VERSION_1_3 || has_extension(card, extension);
}

static void link_if(bool wanted, void **chain, void *link)
{
    if (!wanted)
        return;
    ((VkBaseOutStructure *)link)->pNext = *chain;
    *chain = link;
}

typedef struct Features {
    VkPhysicalDeviceFeatures2 core;
    VkPhysicalDeviceVulkan12Features v1_2;
    VkPhysicalDeviceSubgroupSizeControlFeatures sizes;
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
} Features;

/* All off, in a chain that has only the structs which the card knows. */
static void features_begin(Features *f, const Card *card)
{
    *f = (Features){{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &f->v1_2},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR}};
    link_if(has_in_1_3(card, SIZE_CONTROL), &f->core.pNext, &f->sizes);
    link_if(has_in_1_3(card, DOT_PRODUCT), &f->core.pNext, &f->dot);
    link_if(has_extension(card, MATRICES), &f->core.pNext, &f->matrices);
}

/* A family without graphics leaves the desktop responsive. */
static bool find_queue(Card *card)
{
    VkQueueFamilyProperties families[16];
    uint32_t count = COUNT_OF(families);
    vkGetPhysicalDeviceQueueFamilyProperties(card->handle, &count, families);
    bool any = false;
    for (uint32_t i = 0; i < count; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        if (!(flags & VK_QUEUE_COMPUTE_BIT))
            continue;
        any = true;
        card->queue_family = i;
        if (!(flags & VK_QUEUE_GRAPHICS_BIT))
            break;
    }
    return any;
}

static void find_heap(Card *card)
{
    vkGetPhysicalDeviceMemoryProperties(card->handle, &card->memory);
    uint64_t largest = 0;
    for (uint32_t i = 0; i < card->memory.memoryHeapCount; i++) {
        VkMemoryHeap heap = card->memory.memoryHeaps[i];
        if (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && heap.size > largest) {
            largest = heap.size;
            card->heap = i;
        }
    }
}

static bool is_software(const Card *card)
{
    return card->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

/* Shaders need full subgroups of a size that they know. Qualcomm's sums are not to be trusted, nor
 * MoltenVK's on other cards than Apple's, nor lavapipe's beyond 16 lanes. Apple's are always 32
 * wide, though it cannot pin them. Intel's lanes share registers, and 32 get too few each. */
static void choose_subgroups(Card *card, const Features *has,
                             const VkPhysicalDeviceSubgroupSizeControlProperties *sizes)
{
    const VkPhysicalDeviceVulkan11Properties *p = &card->properties_1_1;
    VkSubgroupFeatureFlags needed =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    VkDriverId driver = card->properties_1_2.driverID;
    uint32_t vendor = card->properties.vendorID;
    if ((p->subgroupSupportedOperations & needed) != needed || !has->sizes.computeFullSubgroups ||
        driver == VK_DRIVER_ID_QUALCOMM_PROPRIETARY ||
        (driver == VK_DRIVER_ID_MOLTENVK && vendor != VENDOR_APPLE) ||
        (is_software(card) && p->subgroupSize > 16))
        return;
    uint32_t size = p->subgroupSize;
    if (has->sizes.subgroupSizeControl &&
        sizes->requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) {
        size_t wanted = min_size(vendor == VENDOR_INTEL ? 16 : 32, sizes->maxSubgroupSize);
        size = (uint32_t)max_size(sizes->minSubgroupSize, wanted);
        card->pins_subgroups = size * sizes->maxComputeWorkgroupSubgroups >= WORKGROUP;
    }
    if (size <= WORKGROUP &&
        (card->pins_subgroups || sizes->minSubgroupSize == sizes->maxSubgroupSize ||
         vendor == VENDOR_APPLE))
        card->fast.subgroup_size = size;
}

/* AMD's own drivers claim matrices on cards without the hardware, which came with mixed-sign dot
 * products. Intel's are slow on cards that still have subgroups of 8. lavapipe's work only at 8. */
static bool trusts_matrices(const Card *card, bool has_mixed_dot, uint32_t smallest_subgroup)
{
    VkDriverId driver = card->properties_1_2.driverID;
    if (driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE)
        return has_mixed_dot;
    if (card->properties.vendorID == VENDOR_INTEL)
        return smallest_subgroup > 8;
    return !is_software(card) || card->fast.subgroup_size == 8;
}

/* The largest shape that divides a GEMM's tiles. */
static VkResult choose_matrices(VkInstance instance, Card *card)
{
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vkGetInstanceProcAddr(
            instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[128];
    uint32_t count = list ? COUNT_OF(shapes) : 0;
    for (size_t i = 0; i < count; i++)
        shapes[i] =
            (VkCooperativeMatrixPropertiesKHR){VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    VK_TRY(list ? list(card->handle, &count, shapes) : VK_SUCCESS);
    MatrixShape *best = &card->fast.matrices;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++)
        if (s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
            s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
            s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation && 16 % s->MSize == 0 &&
            card->fast.subgroup_size % s->NSize == 0 && GROUP % s->KSize == 0 &&
            s->KSize % 8 == 0 && s->MSize * s->NSize * s->KSize > best->m * best->n * best->k)
            *best = (MatrixShape){s->MSize, s->NSize, s->KSize};
    return VK_SUCCESS;
}

static const char *first_lack(Card *card, const Features *has)
{
    if (!has->v1_2.bufferDeviceAddress)
        return "buffer device addresses (bufferDeviceAddress)";
    if (!has->core.features.shaderInt64)
        return "64-bit integers in shaders (shaderInt64)";
    if (card->properties.limits.maxComputeSharedMemorySize < SHARED_BYTES)
        return "32 KiB of shared memory (maxComputeSharedMemorySize)";
    return find_queue(card) ? NULL : "a compute queue";
}

VkResult card_examine(VkInstance instance, Card *card)
{
    vkGetPhysicalDeviceProperties(card->handle, &card->properties);
    find_heap(card);
    if (card->properties.apiVersion < VK_API_VERSION_1_2) {
        card->lacks = "Vulkan 1.2";
        return VK_SUCCESS;
    }
    VK_TRY(find_extensions(card));
    card->has_budget = has_extension(card, BUDGET);

    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
    VkPhysicalDeviceShaderIntegerDotProductProperties dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
    card->properties_1_1.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES;
    card->properties_1_2.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES;
    link_if(true, &all.pNext, &card->properties_1_1);
    link_if(true, &all.pNext, &card->properties_1_2);
    link_if(has_in_1_3(card, SIZE_CONTROL), &all.pNext, &sizes);
    link_if(has_in_1_3(card, DOT_PRODUCT), &all.pNext, &dot);
    vkGetPhysicalDeviceProperties2(card->handle, &all);

    Features has;
    features_begin(&has, card);
    vkGetPhysicalDeviceFeatures2(card->handle, &has.core);
    card->lacks = first_lack(card, &has);
    choose_subgroups(card, &has, &sizes);
    /* Software is there for testing, so it takes the path without gaining from it. */
    card->fast.int8_dot = has.dot.shaderIntegerDotProduct &&
                          (dot.integerDotProduct4x8BitPackedSignedAccelerated || is_software(card));
    if (shaders_have(WITH_MATRICES) && card->fast.subgroup_size && has.matrices.cooperativeMatrix &&
        has.v1_2.shaderFloat16 && has.v1_2.vulkanMemoryModelDeviceScope &&
        trusts_matrices(card, dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated,
                        sizes.minSubgroupSize))
        return choose_matrices(instance, card);
    return VK_SUCCESS;
}

VkResult card_create_device(const Card *card, VkDevice *out)
{
    Features f;
    features_begin(&f, card);
    f.core.features.shaderInt64 = f.v1_2.bufferDeviceAddress = VK_TRUE;
    f.sizes.computeFullSubgroups = card->fast.subgroup_size != 0;
    f.sizes.subgroupSizeControl = card->pins_subgroups;
    f.dot.shaderIntegerDotProduct = card->fast.int8_dot;
    f.matrices.cooperativeMatrix = f.v1_2.shaderFloat16 = f.v1_2.vulkanMemoryModel =
        f.v1_2.vulkanMemoryModelDeviceScope = card->fast.matrices.m != 0;

    float priority = 1;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = card->queue_family, .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &f.core,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = card->n_extensions,
                               .ppEnabledExtensionNames = card->extensions};
    return vkCreateDevice(card->handle, &info, NULL, out);
}
