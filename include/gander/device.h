/* What this machine can run a model on. */
#ifndef GANDER_DEVICE_H
#define GANDER_DEVICE_H

#include "gander/base.h"

/* These list the devices that every build has. Each list ends where its function returns NULL. */
GANDER_API const char *gander_device_name(size_t index);
GANDER_API const char *gander_device_description(size_t index);
GANDER_API const char *gander_cpu_isa(size_t index); /* This CPU's ISAs, the default first. */

/* Calls `row` for each GPU, such as "vulkan:0". If a GPU cannot be used, or a kind such as "cuda"
 * has none, `text` says why. This loads the GPU drivers, which otherwise happens only when a
 * model's options name a GPU. */
typedef void (*gander_gpu_row)(void *user, const char *name, const char *text, bool usable);
GANDER_API void gander_list_gpus(gander_gpu_row row, void *user);

/* What a model has asked of its GPUs since it was loaded; see gander_model_counts(). */
typedef struct gander_counts {
    size_t size;
    uint64_t dispatches;  /* Kernels run. */
    uint64_t submits;     /* Command buffers, graphs or batches of copies, each with one wait. */
    uint64_t recordings;  /* How many times such a list was built. */
    uint64_t allocations; /* Requests to the driver for memory. */
    uint64_t bytes_to_device, bytes_from_device;
    uint64_t memory;           /* The bytes of device memory that it holds now. */
    uint64_t largest_dispatch; /* The most multiply-adds that one kernel was sized for. */
    uint64_t refusals;         /* Requests for device memory that failed. */
} gander_counts;

/* The default number of threads: one for each core that the process's affinity and cgroup allow. */
GANDER_API size_t gander_default_threads(void);

/* The bytes that the system can still give this process without swapping, within its cgroup. */
GANDER_API size_t gander_usable_memory(void);

#endif
