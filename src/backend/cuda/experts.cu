/* Choosing each row's experts, and sorting the choices by expert. */
#include "backend/cuda/product.cuh"

namespace
{

constexpr uint32_t GROUP_THREADS = 512;

/* The best rank below `bound`. A warp calls it. */
DEVICE uint64_t next_best(const float *values, uint32_t n, uint64_t bound)
{
    uint64_t best = 0;
    for (uint32_t i = threadIdx.x; i < n; i += WARP)
        if (rank_of(values[i], i) < bound)
            best = greater(best, rank_of(values[i], i));
    return over_lanes<Greatest>(best);
}

DEVICE void drop_worse_groups(const GpuRoute &r, float *ranked, float *merits)
{
    uint32_t size = r.experts / r.groups;
    for (uint32_t group = threadIdx.x; group < r.groups; group += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (const float *x = ranked + group * size; x < ranked + (group + 1) * size; x++) {
            second = fmaxf(second, fminf(best, *x));
            best = fmaxf(best, *x);
        }
        merits[group] = r.bias && size > 1 ? best + second : best;
    }
    __syncwarp();
    uint64_t cut = UINT64_MAX;
    for (uint32_t i = 0; i < r.chosen_groups; i++)
        cut = next_best(merits, r.groups, cut);
    for (uint32_t e = threadIdx.x; e < r.groups * size; e += WARP)
        if (rank_of(merits[e / size], e / size) < cut)
            ranked[e] = -INFINITY;
}

/* A warp takes a row. Without a bias, logits rank as scores do, and are not rounded into ties. */
__global__ void __launch_bounds__(WARP) route(const GpuRoute __grid_constant__ r)
{
    wait_for_inputs();
    const float *logits = global<const float>(r.logits) + size_t(blockIdx.x) * r.experts;
    float *ranked = &shared<float>(), highest = -INFINITY, odds = 0;
    for (uint32_t e = threadIdx.x; e < r.experts; e += WARP)
        highest = fmaxf(highest, logits[e]);
    highest = over_lanes<Greatest>(highest);
    for (uint32_t e = threadIdx.x; e < r.experts; e += WARP)
        odds += expf(logits[e] - highest);
    odds = over_lanes<Sum>(odds);
    auto score = [&](uint32_t e) {
        return r.sigmoid ? sigmoid(logits[e]) : expf(logits[e] - highest) / odds;
    };
    for (uint32_t e = threadIdx.x; e < r.experts; e += WARP) /* No NaN. */
        ranked[e] = fmaxf(r.bias ? score(e) + global<const float>(r.bias)[e] : logits[e], -1e30f);
    __syncwarp();
    if (r.chosen_groups < r.groups)
        drop_worse_groups(r, ranked, ranked + r.experts);

    float *chosen = global<float>(r.chosen) + size_t(blockIdx.x) * r.n_chosen, total = 1e-20f;
    float *shares = global<float>(r.shares) + size_t(blockIdx.x) * r.n_chosen;
    uint64_t rank = UINT64_MAX;
    for (uint32_t i = 0; i < r.n_chosen; i++) {
        rank = next_best(ranked, r.experts, rank);
        total += score(id_of(rank));
        if (i % WARP == threadIdx.x)
            chosen[i] = float(id_of(rank));
    }
    for (uint32_t i = threadIdx.x; i < r.n_chosen; i += WARP)
        shares[i] = r.scale * score(uint32_t(chosen[i])) / (r.normalize ? total : 1);
}

struct Bucket {
    uint32_t count, next;
};

/* A counting sort by one block. An expert's pairs come in any order, on which no sum depends. */
__global__ void __launch_bounds__(GROUP_THREADS) group(const GpuGroup __grid_constant__ g)
{
    wait_for_inputs();
    Bucket *buckets = &shared<Bucket>();
    GpuTile *tiles = global<GpuTile>(g.tiles);
    for (uint32_t e = threadIdx.x; e < g.entries; e += GROUP_THREADS)
        buckets[e].count = 0;
    for (uint32_t i = threadIdx.x; i < g.n_tiles; i += GROUP_THREADS)
        tiles[i] = {};
    __syncthreads();
    for (uint32_t pair = threadIdx.x; pair < g.n_pairs; pair += GROUP_THREADS)
        atomicAdd(&buckets[chosen_entry(g.chosen, pair, g.entries)].count, 1u);
    __syncthreads();
    for (uint32_t e = threadIdx.x; e < g.entries; e += GROUP_THREADS) {
        uint32_t count = buckets[e].count, first = 0, tile = 0;
        for (uint32_t before = 0; before < e; before++) {
            first += buckets[before].count;
            tile += parts_of(buckets[before].count, g.tile_pairs);
        }
        buckets[e].next = first;
        for (uint32_t at = 0; at < count; at += g.tile_pairs)
            tiles[tile++] = {e, first + at, lesser(g.tile_pairs, count - at), 0};
    }
    __syncthreads();
    for (uint32_t pair = threadIdx.x; pair < g.n_pairs; pair += GROUP_THREADS) {
        Bucket &b = buckets[chosen_entry(g.chosen, pair, g.entries)];
        global<uint32_t>(g.order)[atomicAdd(&b.next, 1u)] = pair;
    }
}

} // namespace

void start_route(Queue &q, const GpuRoute &r)
{
    start(q, route, {r.n_rows, WARP, sizeof(float) * (r.experts + r.groups)}, r);
}

void start_group(Queue &q, const GpuGroup &g)
{
    start(q, group, {1, GROUP_THREADS, sizeof(Bucket) * g.entries}, g);
}
