/* A GPU module in plain C, for testing all that lies above the drivers. It is as hostile as the
 * contract allows: new memory holds NaN, every access is checked against its allocation, and
 * launches between barriers run backwards, as do a chain's workgroups. */
#ifndef TESTS_GPU_MOCK_MOCK_H
#define TESTS_GPU_MOCK_MOCK_H

#include "backend/gpu/driver.h"
#include "backend/ref/ref.h"

/* Ends the program unless the bytes lie in one allocation of the running device's own memory. */
void *device_bytes(GpuAddress address, size_t bytes);

static inline void *item_at(GpuAddress address, size_t index, size_t size)
{
    return device_bytes(address + index * size, size);
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a type takes none. */
#define ITEM(type, address, index) ((type *)item_at(address, index, sizeof(type)))

static inline float *floats_at(GpuAddress address, size_t first, size_t count)
{
    return address ? device_bytes(address + first * sizeof(float), count * sizeof(float)) : NULL;
}

float *spare_floats(size_t count); /* They last until the next call. */

/* The values that ref_recur() reads and writes for one row. */
typedef struct Scanned {
    const GpuAddress *in;
    GpuAddress out;
    uint32_t kind, heads, key_heads, key_size, value_size;
    float *state;
} Scanned;

void recur(const Scanned *s, size_t row, size_t head);
void decode_row(const GpuMatrix *matrix, size_t entry, size_t row, float *out);
void normalize(const float *x, size_t n, bool centres, float epsilon, float *out);
GpuAddress cached_run(const GpuCache *cache, const GpuSpan *span, size_t position, size_t head,
                      bool is_value);

void run_chain(const GpuChain *chain);
void run_kernel(const GpuLaunch *launch); /* Any other, but a copy. */

#endif
