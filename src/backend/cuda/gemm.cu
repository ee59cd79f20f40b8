/* Many rows times a matrix, in F32: for `exact`, and beside the tensor-core kernel. */
#include "backend/cuda/product.cuh"

namespace
{

/* Each of SIDE x SIDE threads sums EACH x EACH outputs, SIDE apart. */
constexpr uint32_t SIDE = 16, EACH = TILE_PAIRS / SIDE, THREADS = SIDE * SIDE;
constexpr uint32_t TILE_ROWS = TILE_PAIRS, DEPTH = 2 * GROUP;

struct Shared { /* The odd stride spreads a column over the banks. */
    float4 weights[TILE_ROWS][DEPTH / 4 + 1], inputs[TILE_PAIRS][DEPTH / 4 + 1];
    uint32_t pairs[TILE_PAIRS];
};

DEVICE void stage(Shared &s, const GpuProduct &p, const GpuTile &tile, uint32_t first_row,
                  uint32_t column)
{
    const GpuMatrix &m = p.matrix;
    if (threadIdx.x < 2 * TILE_ROWS) {
        uint32_t row = threadIdx.x / 2, half = threadIdx.x % 2;
        float4 quads[8];
        decode(quads, m, matrix_row(m, tile.entry, lesser(first_row + row, m.rows - 1)),
               column / GROUP + half);
        UNROLLED_FOR (uint32_t q = 0; q < 8; q++)
            s.weights[row][8 * half + q] = quads[q];
    }
    for (uint32_t at = threadIdx.x; at < tile.count * (DEPTH / 4); at += THREADS) {
        uint32_t i = at / (DEPTH / 4), q = at % (DEPTH / 4), pair = s.pairs[i];
        s.inputs[i][q] =
            load_quad(input_of(p, pair / p.parts, pair % p.parts), column + 4 * q, m.columns);
    }
}

__global__ void __launch_bounds__(THREADS) plain_gemm(const GpuGemm __grid_constant__ g)
{
    wait_for_inputs();
    Shared &s = shared<Shared>();
    const GpuProduct &p = g.product;
    uint32_t block = blockIdx.x, x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    GpuTile tile = tile_at(g, peel(block, count_tiles(g, TILE_PAIRS)), TILE_PAIRS);
    uint32_t first_row = block * TILE_ROWS;
    if (!tile.count)
        return;
    if (threadIdx.x < tile.count)
        s.pairs[threadIdx.x] = pair_at(g, tile, threadIdx.x);

    float sums[EACH][EACH] = {};
    for (uint32_t column = 0; column < p.matrix.columns; column += DEPTH) {
        __syncthreads();
        stage(s, p, tile, first_row, column);
        __syncthreads();
        ROLLED_FOR (uint32_t q = 0; q < DEPTH / 4 && y < tile.count; q++) {
            float4 weights[EACH];
            UNROLLED_FOR (uint32_t j = 0; j < EACH; j++)
                weights[j] = s.weights[x + SIDE * j][q];
            UNROLLED_FOR (uint32_t i = 0; i < EACH; i++)
                if (y + SIDE * i < tile.count)
                    UNROLLED_FOR (uint32_t j = 0; j < EACH; j++)
                        sums[i][j] = add_dot(sums[i][j], weights[j], s.inputs[y + SIDE * i][q]);
        }
    }
    UNROLLED_FOR (uint32_t i = 0; i < EACH; i++) {
        if (y + SIDE * i >= tile.count)
            break;
        uint32_t pair = s.pairs[y + SIDE * i];
        size_t output = output_of(p, pair / p.parts, pair % p.parts);
        UNROLLED_FOR (uint32_t j = 0; j < EACH; j++)
            if (first_row + x + SIDE * j < p.matrix.rows)
                store_result(p, output, first_row + x + SIDE * j, sums[i][j]);
    }
}

} // namespace

void start_gemm(Queue &q, const GpuGemm &g)
{
    uint64_t row_tiles = parts_of(g.product.matrix.rows, TILE_ROWS);
    if (q.device->paths.tensor_gemm)
        start_tensor_gemm(q, g);
    else
        start(q, plain_gemm, {row_tiles * count_tiles(g, TILE_PAIRS), THREADS, sizeof(Shared)}, g);
}
