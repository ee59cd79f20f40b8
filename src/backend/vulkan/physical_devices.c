/* Physical devices: what each can do, which of that to trust, and listing them. */
#include "backend/vulkan/matrices.h"
#include "backend/vulkan/vulkan.h"

#include <threads.h>

enum { SHARED_BYTES = 32768, VENDOR_APPLE = 0x106b, VENDOR_INTEL = 0x8086 };

static const char SIZE_CONTROL[] = "VK_EXT_subgroup_size_control";
static const char DOT_PRODUCT[] = "VK_KHR_shader_integer_dot_product";
static const char MATRICES[] = "VK_KHR_cooperative_matrix";
static const char BUDGET[] = "VK_EXT_memory_budget";
static const char PORTABILITY[] = "VK_KHR_portability_subset"; /* Must be enabled if present. */

static VkResult find_extensions(PhysicalDevice *gpu)
{
    static const char *const known[MAX_KNOWN_EXTENSIONS] = {SIZE_CONTROL, DOT_PRODUCT, MATRICES,
                                                            BUDGET, PORTABILITY};
    uint32_t count;
    VK_TRY(vkEnumerateDeviceExtensionProperties(gpu->handle, NULL, &count, NULL));
    VkExtensionProperties *all = calloc(count + 1, sizeof *all);
    if (!all)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    VkResult result = vkEnumerateDeviceExtensionProperties(gpu->handle, NULL, &count, all);
    for (size_t k = 0; k < COUNT_OF(known); k++) {
        size_t i = 0;
        while (i < count && strcmp(all[i].extensionName, known[k]) != 0)
            i++;
        if (i < count)
            gpu->extensions[gpu->n_extensions++] = known[k];
    }
    free(all);
    return result;
}

static bool has_extension(const PhysicalDevice *gpu, const char *name)
{
    for (size_t i = 0; i < gpu->n_extensions; i++)
        if (gpu->extensions[i] == name)
            return true;
    return false;
}

static bool has_in_1_3(const PhysicalDevice *gpu, const char *extension)
{
    return gpu->properties.apiVersion >= VK_API_VERSION_1_3 || has_extension(gpu, extension);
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
static void features_begin(Features *f, const PhysicalDevice *gpu)
{
    *f = (Features){{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &f->v1_2},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES},
                    {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR}};
    link_if(has_in_1_3(gpu, SIZE_CONTROL), &f->core.pNext, &f->sizes);
    link_if(has_in_1_3(gpu, DOT_PRODUCT), &f->core.pNext, &f->dot);
    link_if(has_extension(gpu, MATRICES), &f->core.pNext, &f->matrices);
}

/* A family without graphics leaves the desktop responsive. */
static bool find_queue(PhysicalDevice *gpu)
{
    VkQueueFamilyProperties families[16];
    uint32_t count = COUNT_OF(families);
    vkGetPhysicalDeviceQueueFamilyProperties(gpu->handle, &count, families);
    bool any = false;
    for (uint32_t i = 0; i < count; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        if (!(flags & VK_QUEUE_COMPUTE_BIT))
            continue;
        any = true;
        gpu->queue_family = i;
        if (!(flags & VK_QUEUE_GRAPHICS_BIT))
            break;
    }
    return any;
}

static void find_heap(PhysicalDevice *gpu)
{
    vkGetPhysicalDeviceMemoryProperties(gpu->handle, &gpu->memory);
    uint64_t largest = 0;
    for (uint32_t i = 0; i < gpu->memory.memoryHeapCount; i++) {
        VkMemoryHeap heap = gpu->memory.memoryHeaps[i];
        if (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && heap.size > largest) {
            largest = heap.size;
            gpu->heap = i;
        }
    }
}

static bool is_software(const PhysicalDevice *gpu)
{
    return gpu->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

/* Shaders need full subgroups of a size that they know. Qualcomm's sums are not to be trusted, nor
 * MoltenVK's on other cards than Apple's, nor lavapipe's beyond 16 lanes. Apple's are always 32
 * wide, though it cannot pin them. Intel's lanes share registers, and 32 get too few each. */
static void choose_subgroups(PhysicalDevice *gpu, const Features *has,
                             const VkPhysicalDeviceSubgroupSizeControlProperties *sizes)
{
    const VkPhysicalDeviceVulkan11Properties *p = &gpu->properties_1_1;
    VkSubgroupFeatureFlags needed =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    VkDriverId driver = gpu->properties_1_2.driverID;
    uint32_t vendor = gpu->properties.vendorID;
    if ((p->subgroupSupportedOperations & needed) != needed || !has->sizes.computeFullSubgroups ||
        driver == VK_DRIVER_ID_QUALCOMM_PROPRIETARY ||
        (driver == VK_DRIVER_ID_MOLTENVK && vendor != VENDOR_APPLE) ||
        (is_software(gpu) && p->subgroupSize > 16))
        return;
    uint32_t size = p->subgroupSize;
    if (has->sizes.subgroupSizeControl &&
        sizes->requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) {
        size_t wanted = min_size(vendor == VENDOR_INTEL ? 16 : 32, sizes->maxSubgroupSize);
        size = (uint32_t)max_size(sizes->minSubgroupSize, wanted);
        gpu->pins_subgroups = size * sizes->maxComputeWorkgroupSubgroups >= WORKGROUP;
    }
    if (size <= WORKGROUP &&
        (gpu->pins_subgroups || sizes->minSubgroupSize == sizes->maxSubgroupSize ||
         vendor == VENDOR_APPLE))
        gpu->fast.subgroup_size = size;
}

/* AMD's own drivers claim matrices on cards without the hardware, which came with mixed-sign dot
 * products. Intel's are slow on cards that still have subgroups of 8. lavapipe's work only at 8. */
static bool trusts_matrices(const PhysicalDevice *gpu, bool has_mixed_dot,
                            uint32_t smallest_subgroup)
{
    VkDriverId driver = gpu->properties_1_2.driverID;
    if (driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE)
        return has_mixed_dot;
    if (gpu->properties.vendorID == VENDOR_INTEL)
        return smallest_subgroup > 8;
    return !is_software(gpu) || gpu->fast.subgroup_size == 8;
}

/* The largest shape that divides a GEMM's tiles. */
static VkResult choose_matrices(VkInstance instance, PhysicalDevice *gpu)
{
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vkGetInstanceProcAddr(
            instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[128];
    uint32_t count = list ? COUNT_OF(shapes) : 0;
    for (size_t i = 0; i < count; i++)
        shapes[i] =
            (VkCooperativeMatrixPropertiesKHR){VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    VK_TRY(list ? list(gpu->handle, &count, shapes) : VK_SUCCESS);
    MatrixShape *best = &gpu->fast.matrices;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++)
        if (s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
            s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
            s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation && 16 % s->MSize == 0 &&
            gpu->fast.subgroup_size % s->NSize == 0 && GROUP % s->KSize == 0 && s->KSize % 8 == 0 &&
            s->MSize * s->NSize * s->KSize > best->m * best->n * best->k)
            *best = (MatrixShape){s->MSize, s->NSize, s->KSize};
    return VK_SUCCESS;
}

static const char *first_lack(PhysicalDevice *gpu, const Features *has)
{
    if (!has->v1_2.bufferDeviceAddress)
        return "buffer device addresses (bufferDeviceAddress)";
    if (!has->core.features.shaderInt64)
        return "64-bit integers in shaders (shaderInt64)";
    if (gpu->properties.limits.maxComputeSharedMemorySize < SHARED_BYTES)
        return "32 KiB of shared memory (maxComputeSharedMemorySize)";
    return find_queue(gpu) ? NULL : "a compute queue";
}

/* Completes a description of which only the handle is set. */
static VkResult examine(VkInstance instance, PhysicalDevice *gpu)
{
    vkGetPhysicalDeviceProperties(gpu->handle, &gpu->properties);
    find_heap(gpu);
    if (gpu->properties.apiVersion < VK_API_VERSION_1_2) {
        gpu->lacks = "Vulkan 1.2";
        return VK_SUCCESS;
    }
    VK_TRY(find_extensions(gpu));
    gpu->has_budget = has_extension(gpu, BUDGET);

    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
    VkPhysicalDeviceShaderIntegerDotProductProperties dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
    gpu->properties_1_1.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES;
    gpu->properties_1_2.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES;
    link_if(true, &all.pNext, &gpu->properties_1_1);
    link_if(true, &all.pNext, &gpu->properties_1_2);
    link_if(has_in_1_3(gpu, SIZE_CONTROL), &all.pNext, &sizes);
    link_if(has_in_1_3(gpu, DOT_PRODUCT), &all.pNext, &dot);
    vkGetPhysicalDeviceProperties2(gpu->handle, &all);

    Features has;
    features_begin(&has, gpu);
    vkGetPhysicalDeviceFeatures2(gpu->handle, &has.core);
    gpu->lacks = first_lack(gpu, &has);
    choose_subgroups(gpu, &has, &sizes);
    /* Software devices are for testing, so they take this path although it is no faster there. */
    gpu->fast.int8_dot = has.dot.shaderIntegerDotProduct &&
                         (dot.integerDotProduct4x8BitPackedSignedAccelerated || is_software(gpu));
    if (shaders_have(WITH_MATRICES) && gpu->fast.subgroup_size && has.matrices.cooperativeMatrix &&
        has.v1_2.shaderFloat16 && has.v1_2.vulkanMemoryModelDeviceScope &&
        trusts_matrices(gpu, dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated,
                        sizes.minSubgroupSize))
        return choose_matrices(instance, gpu);
    return VK_SUCCESS;
}

VkResult create_logical_device(const PhysicalDevice *gpu, VkDevice *out)
{
    Features f;
    features_begin(&f, gpu);
    f.core.features.shaderInt64 = f.v1_2.bufferDeviceAddress = VK_TRUE;
    f.sizes.computeFullSubgroups = gpu->fast.subgroup_size != 0;
    f.sizes.subgroupSizeControl = gpu->pins_subgroups;
    f.dot.shaderIntegerDotProduct = gpu->fast.int8_dot;
    f.matrices.cooperativeMatrix = f.v1_2.shaderFloat16 = f.v1_2.vulkanMemoryModel =
        f.v1_2.vulkanMemoryModelDeviceScope = gpu->fast.matrices.m != 0;

    float priority = 1;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = gpu->queue_family, .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &f.core,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = gpu->n_extensions,
                               .ppEnabledExtensionNames = gpu->extensions};
    return vkCreateDevice(gpu->handle, &info, NULL, out);
}

/* ---- The loader, the instance, and the list of devices ---- */

enum { MAX_DEVICES = 32 };

/* volk's instance functions are global, so a process has one instance. It is made once, and nothing
 * here changes afterwards. */
static struct {
    once_flag once;
    gander_error failure;
    PhysicalDevice devices[MAX_DEVICES];
    size_t n_devices;
} found = {ONCE_FLAG_INIT};

static const char *reason(VkResult result)
{
    switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return "the device is out of memory";
    case VK_ERROR_TOO_MANY_OBJECTS:
        return "the driver allows no more allocations";
    case VK_ERROR_DEVICE_LOST:
        return "the device was lost; if the driver's watchdog did that, a smaller --chunk helps";
    case VK_ERROR_LAYER_NOT_PRESENT:
        return "a layer that VK_INSTANCE_LAYERS names is not installed";
    default:
        return "the driver refused, as a newer one may not";
    }
}

gander_status vulkan_fail(gander_error *err, VkResult result, const char *action)
{
    bool memory = result == VK_ERROR_OUT_OF_HOST_MEMORY ||
                  result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_TOO_MANY_OBJECTS;
    return gpu_fail(err, memory ? GANDER_ERROR_MEMORY : GANDER_ERROR_DEVICE,
                    "Vulkan could not %s (VkResult %d): %s", action, (int)result, reason(result));
}

/* MoltenVK's devices are listed only on request. */
static VkResult create_instance(VkInstance *out)
{
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "gander",
                                     .apiVersion = VK_API_VERSION_1_3};
    const char *portability = "VK_KHR_portability_enumeration";
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR,
                                 .pApplicationInfo = &application, .enabledExtensionCount = 1,
                                 .ppEnabledExtensionNames = &portability};
    VkResult result = vkCreateInstance(&info, NULL, out);
    if (result != VK_ERROR_EXTENSION_NOT_PRESENT)
        return result;
    info.flags = info.enabledExtensionCount = 0;
    return vkCreateInstance(&info, NULL, out);
}

static int merit(const PhysicalDevice *gpu)
{
    VkPhysicalDeviceType type = gpu->properties.deviceType;
    if (gpu->lacks)
        return 0;
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 3
           : type == VK_PHYSICAL_DEVICE_TYPE_CPU        ? 1
                                                        : 2;
}

/* One card can appear under two drivers. Some drivers give all their cards one UUID, so those of
 * one driver count as different. */
static bool is_listed(const PhysicalDevice *gpu)
{
    for (const PhysicalDevice *other = found.devices; other < found.devices + found.n_devices;
         other++)
        if (!other->lacks && other->properties_1_2.driverID != gpu->properties_1_2.driverID &&
            !memcmp(other->properties_1_1.deviceUUID, gpu->properties_1_1.deviceUUID, VK_UUID_SIZE))
            return true;
    return false;
}

static VkResult list_devices(void)
{
    VkInstance instance;
    VK_TRY(create_instance(&instance));
    volkLoadInstanceOnly(instance);
    VkPhysicalDevice handles[MAX_DEVICES];
    uint32_t count = MAX_DEVICES;
    VK_TRY(vkEnumeratePhysicalDevices(instance, &count, handles));
    for (uint32_t i = 0; i < count; i++) {
        PhysicalDevice gpu = {handles[i]};
        VK_TRY(examine(instance, &gpu));
        if (is_listed(&gpu))
            continue;
        size_t at = found.n_devices++;
        for (; at > 0 && merit(&found.devices[at - 1]) < merit(&gpu); at--)
            found.devices[at] = found.devices[at - 1];
        found.devices[at] = gpu;
    }
    return VK_SUCCESS;
}

static void find_devices(void)
{
    if (volkInitialize() != VK_SUCCESS || volkGetInstanceVersion() < VK_API_VERSION_1_2) {
        gpu_fail(&found.failure, GANDER_ERROR_DEVICE,
                 "no Vulkan loader of version 1.2 or later (libvulkan.so.1): install one, such as "
                 "Debian's libvulkan1");
        return;
    }
    /* A loader with no driver, or whose drivers find no card, may give either error. */
    VkResult result = list_devices();
    if (result != VK_SUCCESS && result != VK_ERROR_INCOMPATIBLE_DRIVER &&
        result != VK_ERROR_INITIALIZATION_FAILED)
        vulkan_fail(&found.failure, result, "list its devices");
    else if (!found.n_devices)
        gpu_fail(&found.failure, GANDER_ERROR_DEVICE,
                 "Vulkan finds no device: install the GPU's Vulkan driver, such as Debian's "
                 "mesa-vulkan-drivers");
}

gander_status physical_device_count(size_t *n_devices, gander_error *err)
{
    call_once(&found.once, find_devices);
    *n_devices = found.failure.status ? 0 : found.n_devices;
    if (found.failure.status)
        *err = found.failure;
    return found.failure.status;
}

gander_status physical_device_get(size_t index, PhysicalDevice *gpu, gander_error *err)
{
    size_t n_devices;
    TRY(physical_device_count(&n_devices, err));
    if (index >= n_devices)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "no device vulkan:%zu: `gander devices` lists the %zu that Vulkan has",
                        index, n_devices);
    *gpu = found.devices[index];
    if (gpu->lacks)
        return gpu_fail(err, GANDER_ERROR_DEVICE, "%s lacks %s: a newer driver may have it",
                        gpu->properties.deviceName, gpu->lacks);
    return GANDER_OK;
}
