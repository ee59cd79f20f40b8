/* Attention in F32, for `exact` and to check the tensor-core kernel. A warp takes one split of one
 * head, 32 keys at a time. Each lane scores a key, and then sums part of every value. */
#include "backend/cuda/cache.cuh"
#include "backend/cuda/queue.cuh"

namespace
{

constexpr uint32_t WARPS = 4, QUADS_PER_LANE = parts_of<uint32_t>(GPU_MAX_HEAD_SIZE, 4 * WARP);

struct Shared {
    float shares[WARPS][WARP];
};

DEVICE float dot_cached(const float *query, uint32_t type, const uint8_t *entry, Run run)
{
    float sum = 0;
    for (uint32_t i = 0; i < run.size; i += 4)
        sum = add_dot(sum, load_quad(query, i, run.size), cached_quad(type, entry, run, i));
    return sum;
}

DEVICE void store_quad(float *row, uint32_t i, uint32_t n, float4 x)
{
    const float numbers[] = {x.x, x.y, x.z, x.w};
    UNROLLED_FOR (uint32_t j = 0; j < 4; j++)
        if (i + j < n)
            row[i + j] = numbers[j];
}

__global__ void __launch_bounds__(WARPS *WARP) plain_attention(const GpuAttend __grid_constant__ a)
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
    uint32_t first = a.first_key + split * a.split_keys;
    uint32_t end = lesser(first + a.split_keys, row_at(a.rows, row).position + 1);
    for (; first < end; first += WARP) {
        const uint8_t *entries = cache_entry(cache, span, first);
        float score = -INFINITY;
        if (first + lane < end) {
            const uint8_t *entry = entries + lane * cache.entry_bytes;
            score = dot_cached(global<const float>(a.queries) + query * key.size, cache.type, entry,
                               key);
            if (cache.latent)
                score += dot_cached(global<const float>(a.rotated_queries) + query * value.size,
                                    cache.type, entry, value);
            score = first + lane < a.skipped_keys ? -1e30f : score * a.scale;
        }
        float highest = fmaxf(softmax.highest, over_lanes<Greatest>(fmaxf(score, -INFINITY)));
        float fade = expf(softmax.highest - highest), share = expf(score - highest);
        softmax = {highest, fmaf(softmax.total, fade, over_lanes<Sum>(share))};
        shares[lane] = share;
        __syncwarp();
        UNROLLED_FOR (uint32_t q = 0; q < QUADS_PER_LANE; q++) {
            uint32_t i = 4 * (q * WARP + lane);
            float4 &s = sums[q];
            s = {s.x * fade, s.y * fade, s.z * fade, s.w * fade};
            ROLLED_FOR (uint32_t k = 0; k < lesser(WARP, end - first) && i < summed.size; k++) {
                float4 v = cached_quad(cache.type, entries + k * cache.entry_bytes, summed, i);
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
