/* The loader, the instance, and which cards there are. */
#include "backend/vulkan/vulkan.h"

#include <pthread.h>

enum { MAX_CARDS = 32 };

/* volk's instance functions are global, so a process has one instance. It is made once, and nothing
 * here changes afterwards. */
static struct {
    pthread_once_t once;
    gander_error failure;
    Card cards[MAX_CARDS];
    size_t n_cards;
} found = {PTHREAD_ONCE_INIT};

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

static int merit(const Card *card)
{
    VkPhysicalDeviceType type = card->properties.deviceType;
    if (card->lacks)
        return 0;
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 3
           : type == VK_PHYSICAL_DEVICE_TYPE_CPU        ? 1
                                                        : 2;
}

/* One card can appear under two drivers. Some drivers give all their cards one UUID, so those of
 * one driver count as different. */
static bool is_listed(const Card *card)
{
    for (const Card *other = found.cards; other < found.cards + found.n_cards; other++)
        if (!other->lacks && other->properties_1_2.driverID != card->properties_1_2.driverID &&
            !memcmp(other->properties_1_1.deviceUUID, card->properties_1_1.deviceUUID,
                    VK_UUID_SIZE))
            return true;
    return false;
}

static VkResult list_cards(void)
{
    VkInstance instance;
    VK_TRY(create_instance(&instance));
    volkLoadInstanceOnly(instance);
    VkPhysicalDevice handles[MAX_CARDS];
    uint32_t count = MAX_CARDS;
    VK_TRY(vkEnumeratePhysicalDevices(instance, &count, handles));
    for (uint32_t i = 0; i < count; i++) {
        Card card = {handles[i]};
        VK_TRY(card_examine(instance, &card));
        if (is_listed(&card))
            continue;
        size_t at = found.n_cards++;
        for (; at > 0 && merit(&found.cards[at - 1]) < merit(&card); at--)
            found.cards[at] = found.cards[at - 1];
        found.cards[at] = card;
    }
    return VK_SUCCESS;
}

static void find_cards(void)
{
    if (volkInitialize() != VK_SUCCESS || volkGetInstanceVersion() < VK_API_VERSION_1_2) {
        gpu_fail(&found.failure, GANDER_ERROR_DEVICE,
                 "no Vulkan loader of version 1.2 or later (libvulkan.so.1): install one, such as "
                 "Debian's libvulkan1");
        return;
    }
    /* A loader with no driver, or whose drivers find no card, may give either error. */
    VkResult result = list_cards();
    if (result != VK_SUCCESS && result != VK_ERROR_INCOMPATIBLE_DRIVER &&
        result != VK_ERROR_INITIALIZATION_FAILED)
        vulkan_fail(&found.failure, result, "list its devices");
    else if (!found.n_cards)
        gpu_fail(&found.failure, GANDER_ERROR_DEVICE,
                 "Vulkan finds no device: install the GPU's Vulkan driver, such as Debian's "
                 "mesa-vulkan-drivers");
}

gander_status cards_count(size_t *n_cards, gander_error *err)
{
    pthread_once(&found.once, find_cards);
    *n_cards = found.failure.status ? 0 : found.n_cards;
    if (found.failure.status)
        *err = found.failure;
    return found.failure.status;
}

gander_status cards_get(size_t index, Card *card, gander_error *err)
{
    size_t n_cards;
    TRY(cards_count(&n_cards, err));
    if (index >= n_cards)
        return gpu_fail(err, GANDER_ERROR_DEVICE,
                        "no device vulkan:%zu: `gander devices` lists the %zu that Vulkan has",
                        index, n_cards);
    *card = found.cards[index];
    if (card->lacks)
        return gpu_fail(err, GANDER_ERROR_DEVICE, "%s lacks %s: a newer driver may have it",
                        card->properties.deviceName, card->lacks);
    return GANDER_OK;
}
