/* Ordering launches by what they read and write. No tool checks this on a real device, as hazards
 * through device addresses are invisible to validation layers. */
#ifndef BACKEND_GPU_BARRIERS_H
#define BACKEND_GPU_BARRIERS_H

#include "backend/gpu/kernels.h"

#include <stdbool.h>
#include <stddef.h>

/* Slots and pages are found through the step's tables, so their ranges stand for every sequence. */
typedef enum Space { SPACE_MEMORY, SPACE_SLOT, SPACE_CACHE } Space;

typedef struct Access {
    size_t launch;
    Space space;
    uint64_t start, end; /* In addresses, floats of a slot, or caches. */
    bool writes;
} Access;

/* Puts a barrier before each launch that touches what another has since the last barrier, unless
 * both only read it. The accesses are in the order of their launches. */
void place_barriers(GpuLaunch *launches, const Access *accesses, size_t n_accesses);

#endif
