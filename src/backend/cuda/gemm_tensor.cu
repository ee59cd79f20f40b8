/* Many rows times a matrix, on tensor cores: F16 operands and F32 sums.
 *
 * Each input row is first scaled to fit F16, which squared ReLUs would overflow. Weights of any
 * format are unpacked tile by tile into shared memory, or handed to cuBLASLt. */
#include "backend/cuda/cublas.cuh"
#include "backend/cuda/product.cuh"

namespace
{

constexpr uint32_t THREADS = 256, TILE_ROWS = 128, DEPTH = 64, VECTORS = DEPTH / 8;
constexpr uint32_t EXPANDING_MULTIPLE = 4; /* Of cublas_from: the rows that repay an F16 copy. */
constexpr uint64_t MOST_EXPANDED_BYTES = 256 << 20;

struct Gemm {
    GpuGemm gemm;
    GpuAddress halves, scales; /* Of each input: F16 [stride], and what undoes its scaling. */
    GpuAddress expanded;       /* F16 [rows, stride] */
    GpuAddress partials;       /* F32 [splits, pairs, partial_stride], if a kernel is to finish. */
    uint32_t stride, partial_stride;
    uint32_t splits, steps_per_split;
};

/* Parts that share an input share its F16 copy. */
DEVICE uint32_t input_index(const GpuProduct &p, uint32_t pair)
{
    return p.in_step ? pair : pair / p.parts;
}

__global__ void __launch_bounds__(THREADS) narrow_inputs(const Gemm __grid_constant__ g)
{
    wait_for_inputs();
    const GpuProduct &p = g.gemm.product;
    uint32_t row = blockIdx.x, part = peel(row, p.in_step ? p.parts : 1), n = p.matrix.columns;
    const float *x = input_of(p, row, part);
    uint32_t largest = 0;
    for (uint32_t i = 4 * threadIdx.x; i < n; i += 4 * blockDim.x)
        largest = greater(largest, magnitude_bits(load_quad(x, i, n)));
    /* A power of two brings the largest to about 2^14. */
    uint32_t exponent = greater(over_block<Greatest>(largest, shared<Exchange>()) >> 23, 15u) - 14;
    float factor = __uint_as_float((254 - exponent) << 23);
    uint2 *halves = global<uint2>(g.halves) + size_t(blockIdx.x) * (g.stride / 4);
    for (uint32_t i = 4 * threadIdx.x; i < g.stride; i += 4 * blockDim.x) {
        float4 v = load_quad(x, i, n);
        halves[i / 4] = {to_halves(v.x * factor, v.y * factor),
                         to_halves(v.z * factor, v.w * factor)};
    }
    if (threadIdx.x == 0)
        global<float>(g.scales)[blockIdx.x] = __uint_as_float(exponent << 23);
}

__global__ void __launch_bounds__(THREADS) expand_weights(const Gemm __grid_constant__ g)
{
    wait_for_inputs();
    const GpuMatrix &m = g.gemm.product.matrix;
    uint32_t index = blockIdx.x * THREADS + threadIdx.x, row = index;
    uint32_t group = peel(row, g.stride / GROUP);
    if (row >= m.rows)
        return;
    float4 quads[8];
    decode(quads, m, matrix_row(m, 0, row), group);
    UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
        global<uint4>(g.expanded)[4 * index + i] = to_halves(quads[2 * i], quads[2 * i + 1]);
}

constexpr uint32_t FINISHED_PER_BLOCK = 4 * THREADS;

__global__ void __launch_bounds__(THREADS) finish(const Gemm __grid_constant__ g)
{
    wait_for_inputs();
    const GpuProduct &p = g.gemm.product;
    uint32_t pair = blockIdx.x;
    uint32_t first = peel(pair, parts_of(p.matrix.rows, FINISHED_PER_BLOCK)) * FINISHED_PER_BLOCK;
    const float *partials = global<const float>(g.partials) + size_t(pair) * g.partial_stride;
    size_t split_stride = size_t(g.gemm.n_rows) * p.parts * g.partial_stride;
    float scale = global<const float>(g.scales)[input_index(p, pair)];
    uint32_t end = lesser(first + FINISHED_PER_BLOCK, p.matrix.rows);
    for (uint32_t i = first + threadIdx.x; i < end; i += THREADS) {
        float sum = 0;
        for (uint32_t split = 0; split < g.splits; split++)
            sum += partials[split * split_stride + i];
        store_result(p, output_of(p, pair / p.parts, pair % p.parts), i, sum * scale);
    }
}

/* Rows of F16, whose vectors are permuted so that eight rows' reads meet eight different banks. */
template <uint32_t ROWS> struct Panel {
    uint4 vectors[ROWS][VECTORS];

    __device__ uint4 *at(uint32_t row, uint32_t vector)
    {
        return &vectors[row][vector ^ row % VECTORS];
    }
};

template <uint32_t PAIRS> struct Stage {
    Panel<PAIRS> inputs;
    Panel<TILE_ROWS> weights;
};

DEVICE void stage_weights(Panel<TILE_ROWS> &panel, const GpuMatrix &m, uint32_t entry,
                          uint32_t first_row, uint32_t step)
{
    if (m.type == TYPE_F16) {
        UNROLLED_FOR (uint32_t at = 0; at < TILE_ROWS * VECTORS; at += THREADS) {
            uint32_t row = (at + threadIdx.x) / VECTORS, vector = threadIdx.x % VECTORS;
            uint32_t byte = 16 * (step * VECTORS + vector);
            const uint8_t *from = matrix_row(m, entry, lesser(first_row + row, m.rows - 1));
            copy_async(panel.at(row, vector), from + (byte < m.row_bytes ? byte : 0),
                       byte < m.row_bytes);
        }
        return;
    }
    uint32_t row = threadIdx.x / 2, half = threadIdx.x % 2;
    float4 quads[8];
    decode(quads, m, matrix_row(m, entry, lesser(first_row + row, m.rows - 1)), 2 * step + half);
    UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
        *panel.at(row, 4 * half + i) = to_halves(quads[2 * i], quads[2 * i + 1]);
}

/* A warp takes 32 rows of the matrix, and every other run of 16 pairs. */
template <uint32_t PAIRS>
DEVICE void multiply(float (&sums)[PAIRS / 32][4][4], Stage<PAIRS> &stage, uint32_t count)
{
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    ROLLED_FOR (uint32_t vector = 0; vector < VECTORS && warp / 4 * 16 < count; vector += 2) {
        uint32_t b[2][4];
        UNROLLED_FOR (uint32_t j = 0; j < 2; j++)
            load_matrices(b[j], stage.weights.at(warp % 4 * 32 + 16 * j + lane / 16 * 8 + lane % 8,
                                                 vector + lane / 8 % 2));
        UNROLLED_FOR (uint32_t i = 0; i < PAIRS / 32; i++) {
            uint32_t first = 32 * i + warp / 4 * 16, a[4];
            if (first >= count)
                break;
            load_matrices(a, stage.inputs.at(first + lane % 16, vector + lane / 16));
            UNROLLED_FOR (uint32_t j = 0; j < 4; j++)
                mma_f16(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
    }
}

/* Sums leave by way of shared memory, so that stores are whole lines and their code is a loop. */
template <uint32_t PAIRS> union Shared {
    Stage<PAIRS> stages[2];
    float sums[PAIRS][TILE_ROWS];
};

DEVICE uint32_t skewed(uint32_t pair, uint32_t row)
{
    return row ^ pair % 4 * 8;
}

template <uint32_t PAIRS>
DEVICE void store_tile(const float (&sums)[PAIRS / 32][4][4], const Gemm &g, const GpuTile &tile,
                       uint32_t first_row, uint32_t split)
{
    auto &s = shared<Shared<PAIRS>>();
    const GpuProduct &p = g.gemm.product;
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    UNROLLED_FOR (uint32_t at = 0; at < PAIRS / 32 * 16; at++) {
        uint32_t i = at / 16, j = at / 4 % 4, k = at % 4;
        uint32_t pair = 32 * i + warp / 4 * 16 + k / 2 * 8 + lane / 4;
        s.sums[pair][skewed(pair, warp % 4 * 32 + 8 * j + lane % 4 * 2 + k % 2)] = sums[i][j][k];
    }
    __syncthreads();
    ROLLED_FOR (uint32_t i = warp; i < tile.count; i += THREADS / WARP) {
        uint32_t pair = pair_at(g.gemm, tile, i);
        float scale = global<const float>(g.scales)[input_index(p, pair)];
        size_t output = output_of(p, pair / p.parts, pair % p.parts);
        size_t partial = (size_t(split) * g.gemm.n_rows * p.parts + pair) * g.partial_stride;
        for (uint32_t row = lane; row < lesser(TILE_ROWS, p.matrix.rows - first_row); row += WARP) {
            if (g.splits > 1)
                global<float>(g.partials)[partial + first_row + row] = s.sums[i][skewed(i, row)];
            else
                store_result(p, output, first_row + row, s.sums[i][skewed(i, row)] * scale);
        }
    }
}

template <uint32_t PAIRS>
__global__ void __launch_bounds__(THREADS, 2) tensor_gemm(const Gemm __grid_constant__ g)
{
    constexpr uint32_t APART = THREADS / VECTORS; /* The pairs that one thread copies. */
    wait_for_inputs();
    auto &s = shared<Shared<PAIRS>>();
    const GpuProduct &p = g.gemm.product;
    uint32_t block = blockIdx.x;
    GpuTile tile = tile_at(g.gemm, peel(block, count_tiles(g.gemm, PAIRS)), PAIRS);
    uint32_t split = peel(block, g.splits), first_row = block * TILE_ROWS;
    if (!tile.count)
        return;
    uint32_t inputs[PAIRS / APART], own = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
    UNROLLED_FOR (uint32_t i = 0; i < PAIRS / APART; i++)
        inputs[i] = input_index(p, pair_at(g.gemm, tile, lesser(own + APART * i, tile.count - 1)));

    float sums[PAIRS / 32][4][4] = {};
    uint32_t first = split * g.steps_per_split;
    uint32_t end = lesser(first + g.steps_per_split, g.stride / DEPTH);
    /* Each turn fills one stage and multiplies the other. */
    ROLLED_FOR (uint32_t step = first; step <= end; step++) {
        if (step < end) {
            Stage<PAIRS> &next = s.stages[step % 2];
            const uint4 *halves = global<const uint4>(g.halves) + step * VECTORS + vector;
            UNROLLED_FOR (uint32_t i = 0; i < PAIRS / APART; i++)
                copy_async(next.inputs.at(own + APART * i, vector),
                           halves + size_t(inputs[i]) * (g.stride / 8),
                           own + APART * i < tile.count);
            stage_weights(next.weights, p.matrix, tile.entry, first_row, step);
        }
        if (step > first)
            multiply(sums, s.stages[(step - 1) % 2], tile.count);
        finish_copies();
        __syncthreads();
    }
    store_tile<PAIRS>(sums, g, tile, first_row, split);
}

void start_finish(Queue &q, const Gemm &g)
{
    const GpuProduct &p = g.gemm.product;
    uint64_t pairs = uint64_t(g.gemm.n_rows) * p.parts;
    start(q, finish, {pairs * parts_of(p.matrix.rows, FINISHED_PER_BLOCK), THREADS, 0}, g);
}

/* Where there are too few tiles to fill the card, the columns are split as well. */
template <uint32_t PAIRS> void start_tiles(Queue &q, Gemm g, bool may_split)
{
    constexpr uint32_t FEWEST_STEPS = 4;
    const GpuProduct &p = g.gemm.product;
    uint64_t tiles = uint64_t(count_tiles(g.gemm, PAIRS)) * parts_of(p.matrix.rows, TILE_ROWS);
    uint32_t steps = g.stride / DEPTH, room = uint32_t(2 * q.device->processors / tiles);
    g.steps_per_split = may_split && room ? greater(parts_of(steps, room), FEWEST_STEPS) : steps;
    g.splits = parts_of(steps, g.steps_per_split);
    g.partial_stride = p.matrix.rows;
    if (g.splits > 1)
        g.partials =
            take_scratch(q, sizeof(float) * g.splits * g.gemm.n_rows * p.parts * p.matrix.rows);
    start(q, tensor_gemm<PAIRS>, {tiles * g.splits, THREADS, sizeof(Shared<PAIRS>)}, g);
    if (g.splits > 1)
        start_finish(q, g);
}

uint64_t expanded_bytes(const GpuMatrix &m)
{
    return m.type == TYPE_F16 ? 0 : uint64_t(m.rows) * parts_of(m.columns, DEPTH) * DEPTH * 2;
}

bool suits_cublas(const GpuDevice &device, const GpuGemm &g)
{
    const GpuProduct &p = g.product;
    uint64_t bytes = expanded_bytes(p.matrix);
    return device.paths.cublas && !p.chosen && p.parts == 1 && p.out_width % 4 == 0 &&
           g.n_rows / (bytes ? EXPANDING_MULTIPLE : 1) >= device.cublas_from &&
           bytes <= MOST_EXPANDED_BYTES;
}

} // namespace

void start_tensor_gemm(Queue &q, const GpuGemm &gemm)
{
    const GpuProduct &p = gemm.product;
    const GpuMatrix &m = p.matrix;
    Gemm g = {gemm};
    uint64_t inputs = uint64_t(gemm.n_rows) * (p.in_step ? p.parts : 1);
    g.stride = parts_of(m.columns, DEPTH) * DEPTH;
    g.halves = take_scratch(q, inputs * g.stride * 2);
    g.scales = take_scratch(q, inputs * sizeof(float));
    uint32_t threads = lesser(parts_of(m.columns, 16 * WARP) * WARP, THREADS);
    start(q, narrow_inputs, {inputs, threads, sizeof(Exchange)}, g);

    uint32_t weight_stride = m.type == TYPE_F16 ? m.row_bytes / 2 : g.stride;
    CublasShape shape = {m.rows, m.columns, gemm.n_rows, weight_stride, g.stride, p.out_width};
    bool by_cublas = suits_cublas(*q.device, gemm) && cublas_serves(q.device->cublas, shape);
    if (by_cublas && m.type != TYPE_F16)
        g.expanded = take_scratch(q, expanded_bytes(m));
    /* Scratch memory was sized before addresses were known, so no earlier choice may use one. */
    if (by_cublas && p.out % CUBLAS_ALIGNMENT == 0) {
        uint64_t groups = expanded_bytes(m) / 2 / GROUP;
        if (groups)
            start(q, expand_weights, {parts_of(groups, THREADS), THREADS, 0}, g);
        start_cublas(q, shape, groups ? g.expanded : m.data, g.halves, p.out);
        g.partials = p.out, g.partial_stride = p.out_width, g.splits = 1;
        start_finish(q, g);
    } else if (p.chosen || gemm.n_rows <= TILE_PAIRS) {
        start_tiles<TILE_PAIRS>(q, g, !by_cublas);
    } else {
        start_tiles<2 * TILE_PAIRS>(q, g, !by_cublas);
    }
}
