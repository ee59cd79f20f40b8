/* What a GPU's module gives the engine: devices, memory, and lists of launches.
 *
 * A module is a shared object, gander-NAME.so, that exports gander_gpu_driver() and uses nothing
 * of the library's. Calls on one device never overlap, but may come from any thread. One card may
 * be opened more than once. `err` is never NULL. */
#ifndef BACKEND_GPU_DRIVER_H
#define BACKEND_GPU_DRIVER_H

#include "backend/gpu/kernels.h"
#include "gander/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { GPU_DRIVER_VERSION = 7 };

typedef struct GpuDevice GpuDevice; /* Each module defines these two. */
typedef struct GpuList GpuList;

typedef struct GpuOptions {
    size_t index;
    bool exact;
    const char *switches; /* The text of GANDER_GPU, or "". See gpu_switch(). */
} GpuOptions;

/* What an open device is like, and where it wants the lowering to change kernels. */
typedef struct GpuInfo {
    char features[256]; /* The fast paths in use, for reports: "subgroups of 32, int8 dot". */
    char notice[256];   /* What the user should be told, such as a failed self-check; or "". */
    uint64_t largest_allocation;
    uint32_t tile_pairs;   /* The most pairs in a GpuTile. */
    uint32_t tiled_from;   /* The longest span from which GPU_ATTEND_TILED is used. */
    uint32_t chunked_from; /* The same for GPU_SCAN_CHUNKED. */
    uint32_t split_keys;   /* The most that GpuAttend.split_keys may be. */
    uint64_t submit_work;  /* Multiply-adds past which a watchdog might end a submit, or 0. */
} GpuInfo;

typedef enum GpuMemoryKind {
    GPU_MEMORY_DEVICE,
    GPU_MEMORY_HOST, /* Mapped, coherent and quick for the host to read. Only copies touch it. */
} GpuMemoryKind;

/* An allocation is aligned to 256 bytes, and is not zeroed. The engine asks for few, and divides
 * them itself. It leaves 16 spare bytes after a matrix, which a wide load may read. */
typedef struct GpuMemory {
    GpuAddress address; /* No two allocations of a device overlap, whatever their kinds. */
    void *host;         /* For GPU_MEMORY_HOST. */
    void *own;          /* The driver's. */
} GpuMemory;

/* Too little memory, of either kind, is GANDER_ERROR_MEMORY: the engine adds the bytes and the
 * advice. All else is GANDER_ERROR_DEVICE, with a message that names the cause. After that status
 * from run(), the device counts as lost, and is only asked to release things. */
typedef struct GpuDriver {
    uint32_t version, launch_bytes; /* GPU_DRIVER_VERSION, sizeof(GpuLaunch) */
    const char *switches;           /* The names of those that it knows, with commas between. */

    /* Fails, saying why, if there is no device: the loader or driver may be missing, or too old. */
    gander_status (*count)(size_t *n_devices, gander_error *err);
    /* One line for `gander devices`: the card, its memory and its driver. */
    gander_status (*describe)(size_t index, char *text, size_t size, gander_error *err);

    gander_status (*open)(const GpuOptions *options, GpuDevice **out, GpuInfo *info,
                          gander_error *err);
    void (*close)(GpuDevice *device); /* Its memory and lists have been released. */

    uint64_t (*free_bytes)(GpuDevice *device); /* Of device memory, as well as it can tell. */
    gander_status (*allocate)(GpuDevice *device, GpuMemoryKind kind, uint64_t bytes, GpuMemory *out,
                              gander_error *err);
    void (*release)(GpuDevice *device, GpuMemory *memory);

    /* The launch's sizes are final, but its addresses are not: they only show which are 0. */
    uint64_t (*scratch_bytes)(GpuDevice *device, const GpuLaunch *launch);

    /* Makes a list, keeping no pointer to `launches`. Any list may run many times, but only one
     * that is `reused` is worth a graph. *n_dispatches gets the kernels in a run, copies aside. */
    gander_status (*record)(GpuDevice *device, const GpuLaunch *launches, size_t n_launches,
                            bool reused, GpuList **out, size_t *n_dispatches, gander_error *err);
    /* Submits it once, and waits. It sees all that the host and earlier lists wrote, and they see
     * all that it writes. It allocates and records nothing. */
    gander_status (*run)(GpuDevice *device, GpuList *list, gander_error *err);
    void (*forget)(GpuDevice *device, GpuList *list);
} GpuDriver;

GANDER_API const GpuDriver *gander_gpu_driver(void);

/* GANDER_GPU holds switches, such as "no-graphs,block=65536". Returns NULL if `name` is not among
 * them, and otherwise what follows it and any "=". */
static inline const char *gpu_switch(const char *switches, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = switches; *at; at += strcspn(at, ","), at += *at == ',')
        if (strcspn(at, ",=") == length && strncmp(at, name, length) == 0)
            return at + length + (at[length] == '=');
    return NULL;
}

/* The least power of two that is not below `n`. */
static inline uint32_t power_of_two_from(size_t n)
{
    uint32_t power = 1;
    while (power < n)
        power *= 2;
    return power;
}

/* This is FAIL() for modules, which cannot call the library. */
__attribute__((format(printf, 3, 4))) static inline gander_status
gpu_fail(gander_error *err, gander_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    return err->status = status;
}

#endif
