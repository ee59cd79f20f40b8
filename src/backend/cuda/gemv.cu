/* A few rows times several matrices, in one kernel.
 *
 * There is one block to a multiprocessor, shared among the matrices by their bytes, since
 * each block repeats the norm and the token shift. It keeps the result in shared memory, a stretch
 * of columns at a time, and streams its rows of the matrix past that. */
#include "backend/cuda/norm.cuh"
#include "backend/cuda/product.cuh"

namespace
{

constexpr uint32_t MOST_THREADS = 768, MOST_ROWS = 256;
constexpr uint32_t FLOAT_COLUMNS = 8192, INT8_COLUMNS = 24576; /* In a stretch, over all tokens. */
constexpr uint32_t LINE = 64;

/* A task is a part of a product for all tokens, or an expert for one. */
struct Share {
    uint32_t first_block, blocks_per_task, rows_per_block;
    uint32_t lanes; /* That share a row. */
};

struct Gemv {
    GpuGemv gemv;
    Share shares[GPU_MAX_PRODUCTS];
    uint32_t first_keeper;
    bool int8;
};

/* A lane multiplies a piece of a row at a time. Inputs are stored by their place in the piece, and
 * then by piece, so that neighbouring lanes read neighbouring vectors. */
struct Shared {
    union {
        float4 quads[FLOAT_COLUMNS / 4];
        struct {
            uint4 codes[2][INT8_COLUMNS / GROUP];
            /* The scale, and the scale times each half's sum. */
            float4 scales[INT8_COLUMNS / GROUP];
        } int8;
    };
    float sums[GPU_GEMV_ROWS][MOST_ROWS];
    Moments moments[GPU_GEMV_ROWS];
    Exchange exchange;
};

__host__ __device__ uint32_t piece_size(uint32_t type)
{
    return float_bytes(type) ? 16 / float_bytes(type) : GROUP;
}

struct Stretch {
    uint32_t first_piece, n_pieces, n_tokens;
};

DEVICE Moments row_moments(const GpuInput &in, uint32_t row, Exchange &exchange)
{
    const float *x = global<const float>(in.x) + size_t(row) * in.width;
    return find_moments(x, in.width, in.norm == GPU_NORM_LAYER, in.epsilon,
                        [&](auto term) { return sum_over_row(in.width, exchange, term); });
}

/* Past the row's end the gain is 0, and so is the result. */
DEVICE float4 normalize(const GpuInput &in, float4 x, uint32_t i, Moments m)
{
    float4 gain = load_quad(global<const float>(in.gain), i, in.width);
    float4 bias = in.bias ? load_quad(global<const float>(in.bias), i, in.width) : float4{};
    return {normalized(x.x, m, gain.x, bias.x), normalized(x.y, m, gain.y, bias.y),
            normalized(x.z, m, gain.z, bias.z), normalized(x.w, m, gain.w, bias.w)};
}

DEVICE float4 input_quad(const GpuRows &rows, const GpuProduct &p, uint32_t row, uint32_t part,
                         uint32_t i, const Moments &moments)
{
    const GpuInput &in = p.input;
    float4 x = load_quad(input_of(p, row, part), i, p.matrix.columns);
    if (in.norm)
        x = normalize(in, x, i, moments);
    if (!in.mix)
        return x;
    float4 mix = load_quad(global<const float>(in.mix), i, in.width);
    float4 last = load_quad(slot_floats(span_at(rows, row), in.slot), i, in.width);
    return {blend(x.x, last.x, mix.x), blend(x.y, last.y, mix.y), blend(x.z, last.z, mix.z),
            blend(x.w, last.w, mix.w)};
}

DEVICE void keep_row(const GpuGemv &g, uint32_t row, Shared &s)
{
    const GpuInput &in = g.keep;
    Moments m = in.norm ? row_moments(in, row, s.exchange) : Moments{};
    const float *x = global<const float>(in.x) + size_t(row) * in.width;
    float *kept = slot_floats(span_at(g.rows, row), in.slot);
    for (uint32_t i = threadIdx.x; i < in.width; i += blockDim.x)
        kept[i] = in.norm ? normalized(x[i], m, global<const float>(in.gain)[i],
                                       in.bias ? global<const float>(in.bias)[i] : 0)
                          : x[i];
}

/* Eight lanes hold a group. The whole warp calls this, whether or not a lane's quad is `real`. */
DEVICE void store_int8(Shared &s, uint32_t group, float4 x, bool real)
{
    float scale = __uint_as_float(over_lanes<Greatest>(magnitude_bits(x), 8)) / 127;
    float inverse = scale > 1e-37f ? 1 / scale : 0;
    auto code = [=](float value) { return uint32_t(__float2int_rn(value * inverse)) & 255; };
    uint32_t word = code(x.x) | code(x.y) << 8 | code(x.z) << 16 | code(x.w) << 24;
    float sum = scale * float(over_lanes<Sum>(__dp4a(int(word), int(EACH_BYTE), 0), 4));
    uint32_t quad = threadIdx.x % 8;
    if (!real)
        return;
    reinterpret_cast<uint32_t *>(&s.int8.codes[quad / 4][group])[quad % 4] = word;
    if (quad == 0)
        s.int8.scales[group].x = scale, s.int8.scales[group].y = sum;
    if (quad == 4)
        s.int8.scales[group].z = sum;
}

using Sums = float[GPU_GEMV_ROWS];

template <uint32_t QUADS>
DEVICE void add_piece(Sums &sums, const float4 (&weights)[QUADS], uint32_t piece, Stretch stretch)
{
    const float4 *x = shared<Shared>().quads + piece;
    UNROLLED_FOR (uint32_t t = 0; t < GPU_GEMV_ROWS; t++) {
        if (t == stretch.n_tokens)
            break;
        UNROLLED_FOR (uint32_t q = 0; q < QUADS; q++)
            sums[t] = add_dot(sums[t], weights[q], x[(t * QUADS + q) * stretch.n_pieces]);
    }
}

template <uint32_t TYPE>
DEVICE void add_floats(Sums &sums, const GpuMatrix &m, const uint8_t *row, uint32_t lanes,
                       Stretch stretch)
{
    constexpr uint32_t QUADS = 4 / float_bytes(TYPE), IN_FLIGHT = TYPE == TYPE_F8_E4M3 ? 1 : 4;
    const uint8_t *first = row + 16 * size_t(stretch.first_piece);
    ROLLED_FOR (uint32_t at = threadIdx.x & (lanes - 1); at < stretch.n_pieces;
                at += IN_FLIGHT * lanes) {
        Quad vectors[IN_FLIGHT] = {};
        UNROLLED_FOR (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (at + i * lanes < stretch.n_pieces)
                vectors[i] = load_vector(first + 16 * (at + i * lanes));
        UNROLLED_FOR (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (at + i * lanes >= stretch.n_pieces)
                break;
            float scale = scale_at<TYPE>(m, row, 16 * (stretch.first_piece + at + i * lanes));
            float4 weights[QUADS];
            UNROLLED_FOR (uint32_t q = 0; q < QUADS; q++)
                weights[q] = quad_of<TYPE>(vectors[i], q, scale);
            add_piece(sums, weights, at + i * lanes, stretch);
        }
    }
}

DEVICE float dot_int8(const uint32_t *words, uint4 x)
{
    int sum = __dp4a(int(words[1]), int(x.y), __dp4a(int(words[0]), int(x.x), 0));
    return float(__dp4a(int(words[3]), int(x.w), __dp4a(int(words[2]), int(x.z), sum)));
}

DEVICE float dot_group(const Codes &c, uint32_t token, uint32_t piece, uint32_t n_pieces, bool int8)
{
    const Shared &s = shared<Shared>();
    if (int8) {
        uint32_t at = token * n_pieces + piece;
        float4 x = s.int8.scales[at];
        float dot = fmaf(c.scale[0], dot_int8(c.codes, s.int8.codes[0][at]),
                         c.scale[1] * dot_int8(c.codes + 4, s.int8.codes[1][at]));
        return fmaf(x.x, dot, fmaf(c.min[0], x.y, c.min[1] * x.z));
    }
    float sum = 0;
    UNROLLED_FOR (uint32_t q = 0; q < 8; q++)
        sum = add_dot(sum, quad_of(c, q), s.quads[(token * 8 + q) * n_pieces + piece]);
    return sum;
}

DEVICE void add_blocks(Sums &sums, const GpuMatrix &m, const uint8_t *row, uint32_t lanes,
                       Stretch stretch, bool int8)
{
    ROLLED_FOR (uint32_t at = threadIdx.x & (lanes - 1); at < stretch.n_pieces; at += lanes) {
        Codes c = unpack(m, row, stretch.first_piece + at);
        UNROLLED_FOR (uint32_t t = 0; t < GPU_GEMV_ROWS; t++) {
            if (t == stretch.n_tokens)
                break;
            sums[t] += dot_group(c, t, at, stretch.n_pieces, int8);
        }
    }
}

DEVICE void multiply(const GpuMatrix &m, const uint8_t *first, uint32_t n_rows, uint32_t lanes,
                     Stretch stretch, bool int8)
{
    uint32_t at_once = blockDim.x / lanes, lane = threadIdx.x & (lanes - 1);
    ROLLED_FOR (uint32_t base = threadIdx.x / WARP * WARP / lanes; base < n_rows; base += at_once) {
        uint32_t i = base + threadIdx.x % WARP / lanes;
        const uint8_t *row = first + size_t(i) * m.row_bytes;
        Sums sums = {};
        if (i >= n_rows) {
        } else if (m.type == TYPE_F16) {
            add_floats<TYPE_F16>(sums, m, row, lanes, stretch);
        } else if (m.type == TYPE_BF16) {
            add_floats<TYPE_BF16>(sums, m, row, lanes, stretch);
        } else if (m.type == TYPE_F32) {
            add_floats<TYPE_F32>(sums, m, row, lanes, stretch);
        } else if (m.type == TYPE_F8_E4M3) {
            add_floats<TYPE_F8_E4M3>(sums, m, row, lanes, stretch);
        } else {
            /* A group is too few bytes in flight, so the next row is asked for early. */
            if (i + at_once < n_rows && !stretch.first_piece)
                ROLLED_FOR (uint32_t at = lane * LINE; at < m.row_bytes; at += lanes * LINE)
                    prefetch(row + size_t(at_once) * m.row_bytes + at);
            add_blocks(sums, m, row, lanes, stretch, int8);
        }
        UNROLLED_FOR (uint32_t t = 0; t < GPU_GEMV_ROWS; t++) {
            if (t == stretch.n_tokens)
                break;
            float sum = over_lanes<Sum>(sums[t], lanes);
            float *totals = shared<Shared>().sums[t];
            if (i < n_rows && lane == 0)
                totals[i] = stretch.first_piece ? totals[i] + sum : sum;
        }
    }
}

DEVICE void stage(const GpuRows &rows, const GpuProduct &p, uint32_t first_token, uint32_t part,
                  Stretch stretch, bool int8)
{
    Shared &s = shared<Shared>();
    uint32_t quads = piece_size(p.matrix.type) / 4, n_quads = stretch.n_pieces * quads;
    ROLLED_FOR (uint32_t t = 0; t < stretch.n_tokens; t++) {
        ROLLED_FOR (uint32_t q = threadIdx.x; q < parts_of(n_quads, WARP) * WARP; q += blockDim.x) {
            uint32_t i = 4 * (stretch.first_piece * quads + q);
            bool real = q < n_quads;
            float4 x =
                real ? input_quad(rows, p, first_token + t, part, i, s.moments[t]) : float4{};
            if (int8)
                store_int8(s, t * stretch.n_pieces + q / 8, x, real);
            else if (real)
                s.quads[(t * quads + q % quads) * stretch.n_pieces + q / quads] = x;
        }
    }
}

__global__ void __launch_bounds__(MOST_THREADS, 1) gemv(const Gemv __grid_constant__ launch)
{
    Shared &s = shared<Shared>();
    const GpuGemv &g = launch.gemv;
    if (blockIdx.x >= launch.first_keeper) {
        wait_for_inputs();
        keep_row(g, blockIdx.x - launch.first_keeper, s);
        return;
    }
    uint32_t index = g.n_products - 1;
    while (blockIdx.x < launch.shares[index].first_block)
        index--;
    const GpuProduct &p = g.products[index];
    const GpuMatrix &m = p.matrix;
    const Share &share = launch.shares[index];
    uint32_t task = blockIdx.x - share.first_block;
    uint32_t first_row = peel(task, share.blocks_per_task) * share.rows_per_block;
    uint32_t n_rows = lesser(share.rows_per_block, m.rows - first_row);
    uint32_t part = task % p.parts, first_token = task / p.parts;
    uint32_t n_tokens = p.chosen ? 1 : g.rows.n_rows;

    if (p.chosen)
        wait_for_inputs();
    const uint8_t *rows =
        matrix_row(m, p.chosen ? chosen_entry(p.chosen, task, p.entries) : part, first_row);
    if (threadIdx.x * LINE < n_rows * m.row_bytes)
        prefetch(rows + threadIdx.x * LINE);
    if (!p.chosen)
        wait_for_inputs();

    ROLLED_FOR (uint32_t t = 0; t < n_tokens && p.input.norm; t++) {
        Moments moments = row_moments(p.input, first_token + t, s.exchange);
        if (threadIdx.x == 0)
            s.moments[t] = moments;
    }
    bool int8 = launch.int8 && !float_bytes(m.type);
    uint32_t size = piece_size(m.type), n_pieces = parts_of(m.columns, size);
    uint32_t room = (int8 ? INT8_COLUMNS : FLOAT_COLUMNS) / n_tokens / size / WARP * WARP;
    ROLLED_FOR (uint32_t at = 0; at < n_pieces; at += room) {
        Stretch stretch = {at, lesser(room, n_pieces - at), n_tokens};
        __syncthreads();
        stage(g.rows, p, first_token, part, stretch, int8);
        __syncthreads();
        multiply(m, rows, n_rows, share.lanes, stretch, int8);
    }
    __syncthreads();
    ROLLED_FOR (uint32_t at = threadIdx.x; at < n_tokens * n_rows; at += blockDim.x) {
        uint32_t t = at / n_rows, i = at % n_rows;
        store_result(p, output_of(p, first_token + t, part), first_row + i, s.sums[t][i]);
    }
}

uint32_t count_tasks(const GpuGemv &g, const GpuProduct &p)
{
    return p.parts * (p.chosen ? g.rows.n_rows : 1);
}

/* Four pieces to a lane pay for its shuffles, unless that leaves most of the card's `threads` idle.
 * This sets the order of the sums, so it must not depend on the other products. */
uint32_t count_lanes(const GpuMatrix &m, uint32_t threads)
{
    uint32_t pieces = parts_of(m.columns, piece_size(m.type));
    return lesser(power_of_two(greater(pieces / 4, lesser(pieces, threads / 4 / m.rows))), WARP);
}

/* Gives each block about `bytes` of weights. Returns the number of blocks. */
uint32_t share_out(Gemv &launch, uint64_t bytes, uint32_t threads)
{
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < launch.gemv.n_products; i++) {
        const GpuProduct &p = launch.gemv.products[i];
        uint32_t rows = uint32_t(lesser<uint64_t>(parts_of(bytes, p.matrix.row_bytes), MOST_ROWS));
        rows = lesser(rows, p.matrix.rows);
        launch.shares[i] = {blocks, parts_of(p.matrix.rows, rows), rows,
                            count_lanes(p.matrix, threads)};
        blocks += launch.shares[i].blocks_per_task * count_tasks(launch.gemv, p);
    }
    return blocks;
}

/* A thread for each line of a block's weights, and for each four of its inputs. */
uint32_t count_threads(const Gemv &launch)
{
    uint32_t threads = greater(WARP, launch.gemv.keep.x ? launch.gemv.keep.width / 4 : 0);
    for (uint32_t i = 0; i < launch.gemv.n_products; i++) {
        const GpuMatrix &m = launch.gemv.products[i].matrix;
        threads = greater(
            threads, greater(launch.shares[i].rows_per_block * m.row_bytes / LINE, m.columns / 4));
    }
    return lesser(parts_of(threads, WARP) * WARP, MOST_THREADS);
}

} // namespace

void start_gemv(Queue &q, const GpuGemv &g)
{
    Gemv launch = {g, {}, 0, q.device->paths.int8};
    uint32_t room = q.device->processors;
    uint32_t keepers = g.keep.x ? g.rows.n_rows : 0;
    uint64_t bytes = 1;
    for (const GpuProduct *p = g.products; p < g.products + g.n_products; p++)
        bytes += uint64_t(p->matrix.row_bytes) * p->matrix.rows * count_tasks(g, *p);
    /* Rounding can leave a few blocks over, and a second wave for those would double the time. */
    uint64_t each = parts_of(bytes, room);
    launch.first_keeper = share_out(launch, each, room * MOST_THREADS);
    for (uint32_t tries = 0; tries < 8 && launch.first_keeper + keepers > room; tries++)
        launch.first_keeper = share_out(launch, each += each / 32, room * MOST_THREADS);
    start(q, gemv, {launch.first_keeper + keepers, count_threads(launch), sizeof(Shared)}, launch);
}

cudaError_t compiled_capability(int *capability)
{
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(gemv));
    *capability = attributes.ptxVersion;
    return error;
}
