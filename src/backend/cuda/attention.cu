/* Attention in F32, for `exact` and to check the tensor-core kernel. A warp takes one split of one
 * head, 32 keys at a time. Each lane scores a key, and then sums part of every value. */
#include "backend/cuda/keys.cuh"
#include "backend/cuda/queue.cuh"

namespace
{

constexpr uint32_t WARPS = 4, QUADS_PER_LANE = parts_of<uint32_t>(GPU_MAX_HEAD_SIZE, 4 * WARP);

struct Shared {
    const uint8_t *entries[WARPS][WARP]; /* Null for a key that is not seen. */
    float shares[WARPS][WARP];
};

DEVICE void store_quad(float *row, uint32_t i, uint32_t n, float4 x)
{
    const float numbers[] = {x.x, x.y, x.z, x.w};
    UNROLLED_FOR (uint32_t j = 0; j < 4; j++)
        if (i + j < n)
            row[i + j] = numbers[j];
}

__global__ void __launch_bounds__(WARPS *WARP, 4)
    plain_attention(const GpuAttend __grid_constant__ a)
{
    wait_for_inputs();
    const GpuCache &cache = a.cache;
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.x;
    uint32_t head = peel(row, parts_of(a.heads, WARPS)) * WARPS + warp;
    uint32_t split = peel(row, a.n_splits);
    if (head >= a.heads)
        return;
    const GpuSpan &span = span_at(a.rows, row_at(a.rows, row).span);
    Run key = key_run(cache, head * cache.heads / a.heads);
    Run value = value_run(cache, head * cache.heads / a.heads), summed = cache.latent ? key : value;
    size_t query = size_t(row) * a.heads + head, result = query * a.n_splits + split;
    float *out = global<float>(a.sums) + result * summed.size,
          *shares = shared<Shared>().shares[warp];

    Softmax softmax = load_softmax(a, result, a.first_key);
    float4 sums[QUADS_PER_LANE];
    UNROLLED_FOR (uint32_t q = 0; q < QUADS_PER_LANE; q++)
        sums[q] = load_quad(out, 4 * (q * WARP + lane), a.first_key ? summed.size : 0);
    const uint8_t **entries = shared<Shared>().entries[warp];
    Keys keys = keys_of(a, span, {row, row + 1}, split);
    for (uint32_t first = keys.numbers.first; first < keys.numbers.end; first += WARP) {
        uint32_t position = key_position(a, keys, first + lane);
        const uint8_t *entry = position == NO_KEY ? nullptr : cache_entry(cache, span, position);
        float score = -INFINITY;
        if (entry) {
            score = dot_cached(global<const float>(a.queries) + query * key.size, cache.type, entry,
                               key);
            if (cache.latent)
                score += dot_cached(global<const float>(a.rotated_queries) + query * value.size,
                                    cache.type, entry, value);
            score = finish_score(a, score, head, row_at(a.rows, row).position, position);
        }
        float highest = fmaxf(softmax.highest, over_lanes<Greatest>(fmaxf(score, -INFINITY)));
        float base = highest == -INFINITY ? 0 : highest;
        float fade = expf(softmax.highest - base), share = expf(score - base);
        softmax = {highest, fmaf(softmax.total, fade, over_lanes<Sum>(share))};
        shares[lane] = share;
        entries[lane] = entry;
        __syncwarp();
        UNROLLED_FOR (uint32_t q = 0; q < QUADS_PER_LANE; q++) {
            uint32_t i = 4 * (q * WARP + lane);
            float4 &s = sums[q];
            s = {s.x * fade, s.y * fade, s.z * fade, s.w * fade};
            ROLLED_FOR (uint32_t k = 0; k < WARP && i < summed.size; k++) {
                if (!entries[k])
                    continue;
                float4 v = cached_quad(cache.type, entries[k], summed, i);
                s = {fmaf(shares[k], v.x, s.x), fmaf(shares[k], v.y, s.y),
                     fmaf(shares[k], v.z, s.z), fmaf(shares[k], v.w, s.w)};
            }
        }
        __syncwarp();
    }
    UNROLLED_FOR (uint32_t q = 0; q < QUADS_PER_LANE; q++)
        store_quad(out, 4 * (q * WARP + lane), summed.size, sums[q]);
    if (lane == 0)
        store_softmax(a, result, softmax);
}

} // namespace

void start_attention(Queue &q, const GpuAttend &a)
{
    uint64_t blocks = uint64_t(a.rows.n_rows) * a.n_splits * parts_of(a.heads, WARPS);
    if (!q.device->paths.tensor_attention || !start_tensor_attention(q, a))
        start(q, plain_attention, {blocks, WARPS * WARP, sizeof(Shared)}, a);
}
