/* The recurrence of recurrence.cuh, a chunk of 16 tokens at a time.
 *
 * Within a chunk, what the tokens recall (U) and their results (Y) are linear in the state before
 * it (S) and in their values (V), and the state after it is linear in S, U and V:
 *
 *     U = recalls [S; V]     Y = results [S; V]     S <- diag(decay) S + updates [U; V]
 *
 * The first kernel finds those matrices for all chunks at once, in F32. Decays only ever appear as
 * exp(later sum - earlier sum) of their logarithms, so none is too strong. The second carries S
 * through the chunks on tensor cores, whose TF32 has the range of F32. */
#include "backend/cuda/queue.cuh"
#include "backend/cuda/recurrence.cuh"

namespace
{

constexpr uint32_t C = CHUNK_TOKENS, PREPARE_THREADS = C * C, CARRY_WARPS = 4;
/* Stronger decays leave nothing either, and would swamp the digits of the others in a sum. */
constexpr float STRONGEST_LOG_DECAY = -30;

/* TF32 in tiles of 8x8, of which lane i takes numbers 2 i and 2 i + 1. */
template <uint32_t ROWS, uint32_t COLUMNS> struct Tiled {
    uint2 tiles[ROWS / 8][COLUMNS / 8][WARP];

    __device__ void set(uint32_t row, uint32_t column, float value)
    {
        reinterpret_cast<uint32_t *>(tiles[row / 8][column / 8])[row % 8 * 8 + column % 8] =
            to_tf32(value);
    }
};

template <uint32_t K> struct alignas(16) Chunk {
    Tiled<C, K + C> recalls, results;
    Tiled<K, 2 * C> updates;
    float decay[K];
};

/* Whole chunks do not overlap, so the one that starts at a row has place row / C to itself. */
struct Chunks {
    GpuScan scan;
    GpuAddress chunks; /* Chunk [n_rows / C, heads] */
};

template <uint32_t K> struct alignas(16) Preparation {
    using Rows = float[C][K + 4];
    Rows r, k, recall, write;
    float sums[C + 1][K + 4]; /* Of the log decays before each token. */
    /* [t][s]: how much of what token s adds, through `write` or k, token t recalls or reads. */
    float recall_write[C][C], recall_k[C][C], read_write[C][C], read_k[C][C];
};

DEVICE float4 times_decay(float4 x, float4 later, float4 earlier)
{
    return {x.x * __expf(later.x - earlier.x), x.y * __expf(later.y - earlier.y),
            x.z * __expf(later.z - earlier.z), x.w * __expf(later.w - earlier.w)};
}

/* Token t reads the state after `t + lead` tokens, and recalls from that after `t`. */
template <uint32_t K> DEVICE void relate_tokens(Preparation<K> &p, uint32_t lead)
{
    uint32_t t = threadIdx.x / C, s = threadIdx.x % C;
    float recall_write = 0, recall_k = 0, read_write = 0, read_k = 0;
    for (uint32_t j = 0; j < K && s < t + lead; j += 4) {
        auto quad = [=](const float *row) { return *reinterpret_cast<const float4 *>(row + j); };
        float4 k = quad(p.k[s]), write = quad(p.write[s]), since = quad(p.sums[s + 1]);
        float4 r = times_decay(quad(p.r[t]), quad(p.sums[t + lead]), since);
        read_write = add_dot(read_write, r, write);
        read_k = add_dot(read_k, r, k);
        if (s < t && lead) {
            float4 recall = times_decay(quad(p.recall[t]), quad(p.sums[t]), since);
            recall_write = add_dot(recall_write, recall, write);
            recall_k = add_dot(recall_k, recall, k);
        }
    }
    p.recall_write[t][s] = recall_write, p.recall_k[t][s] = recall_k;
    p.read_write[t][s] = read_write, p.read_k[t][s] = read_k;
}

/* Finds column j of `recalls` and `results` by forward substitution, which is stable even if keys
 * repeat. */
template <uint32_t K>
DEVICE void solve_column(Chunk<K> &chunk, const Preparation<K> &p, uint32_t j, uint32_t lead)
{
    float recalled[C];
    UNROLLED_FOR (uint32_t t = 0; t < C; t++) {
        float u = j < K ? p.recall[t][j] * __expf(p.sums[t][j]) : p.recall_k[t][j - K];
        float y = j < K ? p.r[t][j] * __expf(p.sums[t + lead][j]) : p.read_k[t][j - K];
        UNROLLED_FOR (uint32_t s = 0; s < t; s++) {
            u = fmaf(p.recall_write[t][s], recalled[s], u);
            y = fmaf(p.read_write[t][s], recalled[s], y);
        }
        recalled[t] = u;
        chunk.recalls.set(t, j, u);
        chunk.results.set(t, j, fmaf(p.read_write[t][t], u, y));
    }
}

template <uint32_t K>
__global__ void __launch_bounds__(PREPARE_THREADS) prepare_chunks(const Chunks __grid_constant__ c)
{
    wait_for_inputs();
    const GpuScan &s = c.scan;
    auto &p = shared<Preparation<K>>();
    uint32_t head = blockIdx.x % s.heads, covered = blockIdx.x / s.heads * C + C - 1;
    const GpuSpan &span = span_at(s.rows, row_at(s.rows, covered).span);
    uint32_t first_row = covered - (covered - span.first_row) % C, lead = s.kind != GPU_OP_WKV6;
    if (first_row + C > span.first_row + span.n_rows)
        return;
    for (uint32_t at = threadIdx.x; at < C * K; at += PREPARE_THREADS) {
        uint32_t t = at / K, j = at % K;
        Channel x = load_channel(s, first_row + t, head, j);
        p.r[t][j] = x.r, p.k[t][j] = x.k, p.recall[t][j] = x.recall, p.write[t][j] = x.write;
        p.sums[t + 1][j] = greater(STRONGEST_LOG_DECAY, x.log_decay);
    }
    __syncthreads();
    Chunk<K> &chunk = global<Chunk<K>>(c.chunks)[blockIdx.x];
    if (uint32_t j = threadIdx.x; j < K) {
        float sum = p.sums[0][j] = 0;
        for (uint32_t t = 1; t <= C; t++)
            p.sums[t][j] = sum += p.sums[t][j];
        chunk.decay[j] = expf(sum);
    }
    __syncthreads();
    relate_tokens(p, lead);
    for (uint32_t at = threadIdx.x; at < C * K; at += PREPARE_THREADS) {
        uint32_t t = at % C, j = at / C;
        float left = __expf(p.sums[C][j] - p.sums[t + 1][j]);
        chunk.updates.set(j, t, p.write[t][j] * left);
        chunk.updates.set(j, C + t, p.k[t][j] * left);
    }
    __syncthreads();
    if (threadIdx.x < K + C)
        solve_column(chunk, p, threadIdx.x, lead);
}

/* A warp holds 16 columns of S, U, V and Y, transposed, in the layout of a product's sums. Those
 * are a left operand too, if each tile's columns count as 0, 4, 1, 5 and so on, as in Tiled. */
struct Operand {
    uint32_t a[4];
};

DEVICE Operand as_operand(const float (&x)[4])
{
    return {{to_tf32(x[0]), to_tf32(x[2]), to_tf32(x[1]), to_tf32(x[3])}};
}

DEVICE void add_product(float (&sums)[4], const Operand &left, const uint2 (&tile)[WARP])
{
    uint2 right = tile[threadIdx.x % WARP];
    mma_tf32_k8(sums, left.a, right.x, right.y);
}

/* `results` has zeros for a token's later values, which would not stop a NaN among them. So a value
 * that is not finite becomes 0, and its column of `y` starts as NaN from its token on. The whole
 * warp calls it. */
DEVICE void move_nans_to_results(float (&v)[2][4], float (&y)[2][4])
{
    auto token = [](uint32_t at) { return at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2; };
    UNROLLED_FOR (uint32_t column = 0; column < 2; column++) {
        uint32_t spoilt = 0; /* How many of the last tokens are. */
        UNROLLED_FOR (uint32_t at = 0; at < 4; at++) {
            float &x = v[at / 2][2 * column + at % 2];
            if (!(fabsf(x) < INFINITY))
                spoilt = greater(spoilt, C - token(at)), x = 0;
        }
        spoilt = over_lanes<Greatest>(spoilt, 4);
        UNROLLED_FOR (uint32_t at = 0; at < 4; at++)
            y[at / 2][2 * column + at % 2] = C - token(at) <= spoilt ? NAN : 0;
    }
}

/* U starts as `y` does, so that any NaN in that reaches the state. */
template <uint32_t K>
DEVICE void advance(float (&state)[K / 8][4], float (&y)[2][4], const Operand (&v)[2],
                    const Chunk<K> &chunk)
{
    float u[2][4];
    UNROLLED_FOR (uint32_t at = 0; at < 8; at++)
        u[at / 4][at % 4] = y[at / 4][at % 4];
    UNROLLED_FOR (uint32_t j = 0; j < (K + C) / 8; j++) {
        Operand left = j < K / 8 ? as_operand(state[j % (K / 8)]) : v[j % 2];
        UNROLLED_FOR (uint32_t i = 0; i < 2; i++) {
            add_product(u[i], left, chunk.recalls.tiles[i][j]);
            add_product(y[i], left, chunk.results.tiles[i][j]);
        }
    }
    const Operand added[] = {as_operand(u[0]), as_operand(u[1]), v[0], v[1]};
    UNROLLED_FOR (uint32_t j = 0; j < K / 8; j++) {
        /* Tensor cores round their sums toward zero, a bias that must not build up in the state. */
        float update[4] = {};
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
            add_product(update, added[i], chunk.updates.tiles[j][i]);
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
            state[j][i] =
                fmaf(state[j][i], chunk.decay[8 * j + threadIdx.x % 4 * 2 + i % 2], update[i]);
    }
}

/* Calls visit(register, key or token, column) for this lane's part of a transposed matrix. */
template <uint32_t TILES, typename Visit>
DEVICE void for_own(float (&x)[TILES][4], uint32_t first_column, Visit visit)
{
    uint32_t lane = threadIdx.x % WARP;
    UNROLLED_FOR (uint32_t at = 0; at < 4 * TILES; at++)
        visit(x[at / 4][at % 4], at / 4 * 8 + lane % 4 * 2 + at % 2,
              first_column + at / 2 % 2 * 8 + lane / 4);
}

template <uint32_t K>
__global__ void __launch_bounds__(CARRY_WARPS *WARP) carry_state(const Chunks __grid_constant__ c)
{
    wait_for_inputs();
    const GpuScan &s = c.scan;
    auto &stages = shared<Chunk<K>[2]>();
    uint32_t block = blockIdx.x;
    uint32_t first_column =
        16 *
        (peel(block, parts_of(s.value_size, 16 * CARRY_WARPS)) * CARRY_WARPS + threadIdx.x / WARP);
    uint32_t head = peel(block, s.heads);
    const GpuSpan span = span_at(s.rows, block);
    uint32_t n_chunks = span.n_rows / C;
    if (!n_chunks)
        return;
    bool working = first_column < s.value_size;
    float *kept = state_of(s, span, head), state[K / 8][4], next_v[2][4] = {};
    for_own(state, first_column, [&](float &x, uint32_t key, uint32_t column) {
        x = working && key < s.key_size ? kept[key * s.value_size + column] : 0;
    });

    /* Each turn fetches one chunk and uses the one before. */
    ROLLED_FOR (uint32_t i = 0; i <= n_chunks; i++) {
        float y[2][4];
        move_nans_to_results(next_v, y);
        const Operand v[] = {as_operand(next_v[0]), as_operand(next_v[1])};
        uint32_t row = span.first_row + i * C;
        if (i < n_chunks) {
            auto *from = reinterpret_cast<const uint4 *>(global<const Chunk<K>>(c.chunks) +
                                                         size_t(row / C) * s.heads + head);
            for (uint32_t at = threadIdx.x; at < sizeof(Chunk<K>) / 16; at += CARRY_WARPS * WARP)
                copy_async(reinterpret_cast<uint4 *>(&stages[i % 2]) + at, from + at, true);
            if (working)
                for_own(next_v, first_column, [&](float &x, uint32_t t, uint32_t column) {
                    x = global<const float>(s.in[GPU_IN_V])[value_index(s, row + t, head, column)];
                });
        }
        if (i && working) {
            advance(state, y, v, stages[(i - 1) % 2]);
            for_own(y, first_column, [&](float x, uint32_t t, uint32_t column) {
                global<float>(s.out)[value_index(s, row - C + t, head, column)] = x;
            });
        }
        finish_copies();
        __syncthreads();
    }
    for_own(state, first_column, [&](float x, uint32_t key, uint32_t column) {
        if (working && key < s.key_size)
            kept[key * s.value_size + column] = x;
    });
}

template <uint32_t K> void start_sized(Queue &q, const GpuScan &s)
{
    uint64_t places = uint64_t(s.rows.n_rows / C) * s.heads;
    uint64_t strips = uint64_t(s.rows.n_spans) * s.heads * parts_of(s.value_size, 16 * CARRY_WARPS);
    Chunks c = {s, take_scratch(q, places * sizeof(Chunk<K>))};
    start(q, prepare_chunks<K>, {places, PREPARE_THREADS, sizeof(Preparation<K>)}, c);
    start(q, carry_state<K>, {strips, CARRY_WARPS * WARP, 2 * sizeof(Chunk<K>)}, c);
}

} // namespace

bool start_chunks(Queue &q, const GpuScan &s)
{
    if (s.key_size > 128 || s.value_size % 16 || lesser(s.rows.longest, s.rows.n_rows) < C)
        return false;
    (s.key_size > 64 ? start_sized<128> : start_sized<64>)(q, s);
    return true;
}
