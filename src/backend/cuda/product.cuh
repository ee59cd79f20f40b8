/* Where a GpuProduct's operands lie. A pair is a row and a part, numbered row * parts + part. */
#ifndef BACKEND_CUDA_PRODUCT_CUH
#define BACKEND_CUDA_PRODUCT_CUH

#include "backend/cuda/formats.cuh"
#include "backend/cuda/queue.cuh"

DEVICE const float *input_of(const GpuProduct &p, uint32_t row, uint32_t part)
{
    return global<const float>(p.input.x) + size_t(row) * p.input.width + size_t(part) * p.in_step;
}

DEVICE size_t output_of(const GpuProduct &p, uint32_t row, uint32_t part)
{
    return size_t(row) * p.out_width + size_t(part) * p.out_step;
}

/* Ends row `i` of the matrix, for the pair whose outputs begin at `output`. */
DEVICE void store_result(const GpuProduct &p, size_t output, uint32_t i, float sum)
{
    float y = activate(p.activation, p.bias ? sum + global<const float>(p.bias)[i] : sum);
    global<float>(p.out)[output + i] =
        p.residual ? y + global<const float>(p.residual)[output + i] : y;
}

/* Whatever a hook has made of a choice, it must not lead outside the stack. */
DEVICE uint32_t chosen_entry(GpuAddress chosen, size_t pair, uint32_t entries)
{
    return uint32_t(fminf(fmaxf(global<const float>(chosen)[pair], 0), float(entries - 1)));
}

/* The tiles of a GEMM: those that were grouped, or else runs of `size` rows for each part. */
__host__ __device__ inline uint32_t count_tiles(const GpuGemm &g, uint32_t size)
{
    return g.product.chosen ? g.n_tiles : parts_of(g.n_rows, size) * g.product.parts;
}

DEVICE GpuTile tile_at(const GpuGemm &g, uint32_t index, uint32_t size)
{
    if (g.product.chosen)
        return global<const GpuTile>(g.tiles)[index];
    uint32_t first = peel(index, parts_of(g.n_rows, size)) * size;
    return {index, first, lesser(size, g.n_rows - first), 0};
}

DEVICE uint32_t pair_at(const GpuGemm &g, const GpuTile &tile, uint32_t i)
{
    return g.product.chosen ? global<const uint32_t>(g.order)[tile.first + i]
                            : (tile.first + i) * g.product.parts + tile.entry;
}

#endif
