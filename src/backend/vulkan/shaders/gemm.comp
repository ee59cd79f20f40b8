/* GPU_GEMM. A workgroup takes WORKGROUP matrix rows by PAIRS inputs, a group of columns at a time.
 * Each thread unpacks one row's group into shared memory, and all then multiply from there: in F32,
 * in bytes, or in halves on cooperative matrices. */
#version 450
#include "base.glsl"
#include "product.glsl"
#include "packed.glsl"

PARAMETERS(GpuGemm)
layout(constant_id = CONSTANT_A) const uint PAIRS = 64; /* A multiple of 16. */

/* The token and the part of each input. Those past the tile's count repeat its last. */
shared uvec2 pairs[PAIRS];

struct Task {
    GpuProduct product;
    uint first_row, n_pairs;
    uint64_t own_row; /* The one that this thread unpacks. */
};

void finish_pair(Task task, uint pair, uint row, float sum)
{
    if (pair < task.n_pairs && task.first_row + row < task.product.matrix.rows)
        finish(task.product, pairs[pair].x, pairs[pair].y, task.first_row + row, sum);
}

#if MATRICES
#include "gemm_matrices.glsl"
#else
#include "gemm_registers.glsl"
#endif

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    Task task;
    GpuProduct p = task.product = PARAMS.product;

    /* Neighbouring workgroups share weights, which are then read from memory once. */
    GpuTile tile;
    if (p.chosen != 0) {
        tile = Tiles(PARAMS.tiles).at[take(index, PARAMS.n_tiles)];
    } else {
        tile.first = take(index, divide_up(PARAMS.n_rows, PAIRS)) * PAIRS;
        tile.count = min(PAIRS, PARAMS.n_rows - tile.first);
        tile.entry = take(index, p.parts);
    }
    if (tile.count == 0)
        return;
    if (THREAD < PAIRS) {
        uvec2 pair = uvec2(tile.first + min(THREAD, tile.count - 1), tile.entry);
        if (p.chosen != 0) {
            uint number = Words(PARAMS.order).at[pair.x];
            pair = uvec2(number / p.parts, number % p.parts);
        }
        pairs[THREAD] = pair;
    }
    task.first_row = index * WORKGROUP;
    task.n_pairs = tile.count;
    task.own_row =
        matrix_row(p.matrix, tile.entry, min(task.first_row + THREAD, p.matrix.rows - 1));
    multiply(task);
}
