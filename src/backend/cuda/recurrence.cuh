/* All recurrences as one, and that one token by token. With the state S as [key, value],
 *
 *     S <- diag(exp(log_decay)) S + write (recall^T S) + k v^T,     y = S^T r
 *
 * where WKV-6 and Mamba-2 have no middle term, and WKV-6 reads y before the update. */
#ifndef BACKEND_CUDA_RECURRENCE_CUH
#define BACKEND_CUDA_RECURRENCE_CUH

#include "backend/cuda/common.cuh"

struct Channel {
    float r, log_decay, k, recall, write;
};

/* Key channel `j` of a head at a row. Past the head's end it is one that does nothing. */
DEVICE Channel load_channel(const GpuScan &s, uint32_t row, uint32_t head, uint32_t j)
{
    if (j >= s.key_size)
        return {};
    auto in = [&](uint32_t operand, size_t i) { return global<const float>(s.in[operand])[i]; };
    size_t at = (size_t(row) * s.key_heads + head * s.key_heads / s.heads) * s.key_size + j;
    float r = in(GPU_IN_R, at), k = in(GPU_IN_K, at);
    if (s.kind == GPU_OP_WKV6)
        return {r, in(GPU_IN_LOG_DECAY, at), k, 0, 0};
    if (s.kind == GPU_OP_WKV7) {
        float erase = in(GPU_IN_ERASE_KEY, at);
        return {r, in(GPU_IN_LOG_DECAY, at), k, -erase, erase * in(GPU_IN_RATE, at)};
    }
    size_t of_head = size_t(row) * s.heads + head;
    float log_decay = in(GPU_IN_LOG_DECAY, s.kind == GPU_OP_KDA ? at : of_head);
    float written = in(GPU_IN_RATE, of_head) * k;
    if (s.kind == GPU_OP_MAMBA2)
        return {r, log_decay, written, 0, 0};
    return {r, log_decay, written, -expf(log_decay) * k, written};
}

DEVICE size_t value_index(const GpuScan &s, uint32_t row, uint32_t head, uint32_t column)
{
    return (size_t(row) * s.heads + head) * s.value_size + column;
}

DEVICE float *state_of(const GpuScan &s, const GpuSpan &span, uint32_t head)
{
    return slot_floats(span, s.slot) + size_t(head) * s.key_size * s.value_size;
}

/* A column of the state stays in the registers of a few neighbouring lanes. */
constexpr uint32_t KEYS_PER_LANE = 16;

__host__ __device__ inline uint32_t lanes_per_column(uint32_t key_size)
{
    return power_of_two(parts_of(key_size, KEYS_PER_LANE));
}

template <uint32_t TOKENS> struct StagedTokens {
    struct alignas(16) {
        float r[GPU_MAX_STATE_SIZE], decay[GPU_MAX_STATE_SIZE], k[GPU_MAX_STATE_SIZE];
        float recall[GPU_MAX_STATE_SIZE], write[GPU_MAX_STATE_SIZE];
    } tokens[TOKENS];
};

/* Takes as many columns as the block has threads for, from `first_column`, through some rows. */
template <uint32_t TOKENS>
DEVICE void scan_columns(const GpuScan &s, StagedTokens<TOKENS> &staged, float *state,
                         uint32_t head, uint32_t first_column, uint32_t first_row, uint32_t end_row)
{
    uint32_t lanes = lanes_per_column(s.key_size), lane = threadIdx.x & (lanes - 1);
    uint32_t column = first_column + threadIdx.x / lanes, keys = lanes * KEYS_PER_LANE;
    bool real = column < s.value_size;
    auto key_of = [=](uint32_t i) { return 4 * (i / 4 * lanes + lane) + i % 4; };
    auto quad = [=](const float *vector, uint32_t q) {
        return reinterpret_cast<const float4 *>(vector)[q * lanes + lane];
    };
    float own[KEYS_PER_LANE];
    auto read_with = [&](const float *vector) {
        float sums[2] = {};
        UNROLLED_FOR (uint32_t i = 0; i < KEYS_PER_LANE; i += 4)
            sums[i / 4 % 2] = add_dot(sums[i / 4 % 2], quad(vector, i / 4),
                                      {own[i], own[i + 1], own[i + 2], own[i + 3]});
        return over_lanes<Sum>(sums[0] + sums[1], lanes);
    };
    UNROLLED_FOR (uint32_t i = 0; i < KEYS_PER_LANE; i++)
        own[i] = real && key_of(i) < s.key_size ? state[key_of(i) * s.value_size + column] : 0;

    auto value_at = [&](uint32_t row) {
        return real && row < end_row
                   ? global<const float>(s.in[GPU_IN_V])[value_index(s, row, head, column)]
                   : 0;
    };
    float next_v = value_at(first_row);
    ROLLED_FOR (uint32_t row = first_row; row < end_row; row++) {
        uint32_t t = (row - first_row) % TOKENS;
        if (t == 0) {
            __syncthreads();
            for (uint32_t at = threadIdx.x; at < lesser(TOKENS, end_row - row) * keys;
                 at += blockDim.x) {
                uint32_t j = at % keys;
                Channel c = load_channel(s, row + at / keys, head, j);
                auto &to = staged.tokens[at / keys];
                to.r[j] = c.r, to.decay[j] = expf(c.log_decay), to.k[j] = c.k;
                to.recall[j] = c.recall, to.write[j] = c.write;
            }
            __syncthreads();
        }
        const auto &token = staged.tokens[t];
        float v = next_v;
        next_v = value_at(row + 1);
        /* WKV-6 writes nothing of what it reads here, which is its result. */
        float y = 0;
        if (s.kind != GPU_OP_MAMBA2)
            y = read_with(s.kind == GPU_OP_WKV6 ? token.r : token.recall);
        UNROLLED_FOR (uint32_t q = 0; q < KEYS_PER_LANE / 4; q++) {
            float4 decay = quad(token.decay, q), k = quad(token.k, q), write = quad(token.write, q);
            float *x = own + 4 * q;
            x[0] = fmaf(write.x, y, fmaf(x[0], decay.x, k.x * v));
            x[1] = fmaf(write.y, y, fmaf(x[1], decay.y, k.y * v));
            x[2] = fmaf(write.z, y, fmaf(x[2], decay.z, k.z * v));
            x[3] = fmaf(write.w, y, fmaf(x[3], decay.w, k.w * v));
        }
        if (s.kind != GPU_OP_WKV6)
            y = read_with(token.r);
        if (real && lane == 0)
            global<float>(s.out)[value_index(s, row, head, column)] = y;
    }
    UNROLLED_FOR (uint32_t i = 0; i < KEYS_PER_LANE; i++)
        if (real && key_of(i) < s.key_size)
            state[key_of(i) * s.value_size + column] = own[i];
}

#endif
