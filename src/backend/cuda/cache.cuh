/* Reading and writing the entries of a GpuCache. */
#ifndef BACKEND_CUDA_CACHE_CUH
#define BACKEND_CUDA_CACHE_CUH

#include "backend/cuda/formats.cuh"

DEVICE uint8_t *cache_entry(const GpuCache &cache, const GpuSpan &span, uint32_t position)
{
    uint32_t index = position / GPU_PAGE_TOKENS * cache.n_groups + cache.group;
    index += cache.of_source ? span.first_source_page : 0;
    GpuAddress page = global<const GpuAddress>(span.pages)[index];
    return global<uint8_t>(page) + cache.offset + position % GPU_PAGE_TOKENS * cache.entry_bytes;
}

/* Of the block that ends at `last`. */
DEVICE uint8_t *block_entry(const GpuCache &cache, const GpuSpan &span, uint32_t last)
{
    uint32_t within = last % GPU_PAGE_TOKENS;
    return cache_entry(cache, span, last - within + within / cache.block_size);
}

/* Where a head's key, or its value, lies in an entry. */
struct Run {
    uint32_t offset, size;
};

DEVICE Run key_run(const GpuCache &cache, uint32_t head)
{
    return {head * cache.key_bytes, cache.key_size};
}

DEVICE Run value_run(const GpuCache &cache, uint32_t head)
{
    return {cache.heads * cache.key_bytes + head * cache.value_bytes, cache.value_size};
}

/* What attention sums. */
__host__ __device__ inline uint32_t summed_size(const GpuCache &cache)
{
    return cache.latent ? cache.key_size : cache.value_size;
}

/* Numbers i to i + 3, with zeros past the run's end. `i` is a multiple of 4, within the run. */
DEVICE float4 cached_quad(uint32_t type, const uint8_t *entry, Run run, uint32_t i)
{
    const uint8_t *bytes = entry + run.offset;
    float4 x;
    if (type == TYPE_F32) {
        x = reinterpret_cast<const float4 *>(bytes)[i / 4];
    } else if (type == TYPE_F16) {
        uint2 bits = reinterpret_cast<const uint2 *>(bytes)[i / 4];
        x = {from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y),
             from_half(bits.y >> 16)};
    } else {
        auto *block = reinterpret_cast<const uint32_t *>(bytes + i / GPU_Q8_NUMBERS * GPU_Q8_BYTES);
        x = scale_bytes(block[1 + i % GPU_Q8_NUMBERS / 4], __uint_as_float(block[0]), 0);
    }
    return {x.x, i + 1 < run.size ? x.y : 0, i + 2 < run.size ? x.z : 0,
            i + 3 < run.size ? x.w : 0};
}

DEVICE float dot_cached(const float *query, uint32_t type, const uint8_t *entry, Run run)
{
    float sum = 0;
    for (uint32_t i = 0; i < run.size; i += 4)
        sum = add_dot(sum, load_quad(query, i, run.size), cached_quad(type, entry, run, i));
    return sum;
}

/* Numbers that one thread stores. */
DEVICE uint32_t cache_unit(uint32_t type)
{
    return type == TYPE_Q8_0 ? GPU_Q8_NUMBERS : 1;
}

DEVICE void store_cache_unit(uint32_t type, uint8_t *entry, Run run, uint32_t unit, const float *x)
{
    uint8_t *bytes = entry + run.offset;
    if (type == TYPE_F32) {
        reinterpret_cast<float *>(bytes)[unit] = x[unit];
    } else if (type == TYPE_F16) {
        reinterpret_cast<uint16_t *>(bytes)[unit] = uint16_t(to_halves(x[unit], 0));
    } else {
        uint32_t n = lesser<uint32_t>(GPU_Q8_NUMBERS, run.size - unit * GPU_Q8_NUMBERS),
                 largest = 0;
        x += unit * GPU_Q8_NUMBERS;
        bytes += unit * GPU_Q8_BYTES;
        ROLLED_FOR (uint32_t i = 0; i < n; i += 4)
            largest = greater(largest, magnitude_bits(load_quad(x, i, n)));
        float scale = *reinterpret_cast<float *>(bytes) = __uint_as_float(largest) / 127;
        ROLLED_FOR (uint32_t i = 0; i < n; i++)
            bytes[sizeof scale + i] = uint8_t(scale > 0 ? __float2int_rn(x[i] / scale) : 0);
    }
}

/* A split's softmax so far. See GpuAttend. */
struct Softmax {
    float highest, total;
};

DEVICE Softmax load_softmax(const GpuAttend &a, size_t split, bool resumes)
{
    Softmax kept = resumes ? global<const Softmax>(a.weights)[split] : Softmax{};
    return {kept.total == 0 ? -INFINITY : kept.highest, kept.total};
}

DEVICE void store_softmax(const GpuAttend &a, size_t split, Softmax s)
{
    global<Softmax>(a.weights)[split] = {s.total == 0 ? 0 : s.highest, s.total};
}

#endif
