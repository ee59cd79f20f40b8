/* What the driver and its shaders share, beyond gpu/kernels.h. The build turns both into GLSL. */
#ifndef BACKEND_VULKAN_INTERFACE_H
#define BACKEND_VULKAN_INTERFACE_H

#include "backend/gpu/kernels.h"

enum {
    WORKGROUP = 128, /* Threads. Every device allows so many. */
    GROUP = 32,      /* Weights that are unpacked together, and activations under one scale. */

    GEMV_TEAM_ROWS = 4, /* Matrix rows that a team multiplies at once. */
    GEMV_STAGED = 4096, /* Activations in shared memory, over all tokens. */
    PACKED_BYTES = 48,  /* A group of activations in 8 bits, with its scale and sums. */
    PACKED_HALVES = 64, /* The same in 16 bits. */

    LANE_KEYS = 8, /* A thread holds so many rows of four columns of a recurrent state. */
    CHUNK = 16,    /* Tokens. */
};

/* Specialisation constants. A shader's own meaning of CONSTANT_A to CONSTANT_D is at its top. */
typedef enum Constant {
    CONSTANT_THREADS,
    CONSTANT_SUBGROUP_SIZE,
    CONSTANT_RAGGED, /* Some row of floats is not whole, aligned quads. */
    CONSTANT_TYPES_LOW,
    CONSTANT_TYPES_HIGH,
    CONSTANT_A,
    CONSTANT_B,
    CONSTANT_C,
    CONSTANT_D,
    CONSTANT_COUNT,
} Constant;

/* A dispatch's push constants. */
typedef struct GpuPush {
    GpuAddress block, scratch; /* The launch's parameters, and its scratch memory. */
    uint32_t n_groups;         /* The grid may have more. */
    uint32_t first, count;     /* Scans: which of each span's tokens. */
    uint32_t unused;
    uint32_t ends[GPU_MAX_PRODUCTS];  /* GEMV: where each product's workgroups end, */
    uint32_t lanes[GPU_MAX_PRODUCTS]; /* and how many threads share a row. */
} GpuPush;

#endif
