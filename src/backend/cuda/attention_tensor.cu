/* Attention on tensor cores, for ordinary heads and latent ones, in prefill and in decode.
 *
 * The queries of a span that share a cached head, by row and then by head, are the rows of one
 * product, so the cache is read once for them all. A team of warps takes 16 of them. Where a head
 * is too large for one warp's registers, each warp of the team scores a part of the key, they add
 * up their scores, and each sums a part of the value. A row that has chosen its own blocks shares
 * no keys with other rows, so it is a product by itself. */
#include "backend/cuda/keys.cuh"
#include "backend/cuda/queue.cuh"

namespace
{

constexpr uint32_t MOST_WARPS = 8, FEWEST_WARPS = 4, KEYS = WARP;
constexpr uint32_t MOST_SCORED = 9, MOST_SUMMED = 8; /* Steps of 16 numbers, for one warp. */

/* In shared memory an entry is its key and its value as F16, each padded to whole steps. */
struct Attention {
    GpuAttend a;
    uint32_t key_steps, value_steps;
    uint32_t stride; /* In vectors. It is odd, which spreads eight entries over the banks. */
    uint32_t stages, team, tile_queries;
    uint32_t n_tiles; /* For each span, or with chosen blocks, for each row. */
};

using Scores = float[KEYS / 8][4];

/* This warp's share of some steps. */
struct Steps {
    uint32_t first, count;
};

DEVICE Steps own_steps(uint32_t steps, uint32_t team)
{
    uint32_t each = parts_of(steps, team), first = lesser(threadIdx.x / WARP % team * each, steps);
    return {first, lesser(each, steps - first)};
}

/* Entries that no query may see become zeros: they can hold NaN. */
DEVICE void stage(uint4 *tile, const Attention &p, const GpuSpan &span, uint32_t head,
                  const Keys &keys, uint32_t first)
{
    const GpuCache &cache = p.a.cache;
    ROLLED_FOR (uint32_t key = threadIdx.x / WARP; key < KEYS; key += blockDim.x / WARP) {
        uint32_t position = key_position(p.a, keys, first + key);
        const uint8_t *anywhere = global<const uint8_t>(p.a.queries);
        const uint8_t *entry = position == NO_KEY ? anywhere : cache_entry(cache, span, position);
        ROLLED_FOR (uint32_t vector = threadIdx.x % WARP; vector < p.stride - 1; vector += WARP) {
            bool in_key = vector < 2 * p.key_steps;
            Run run = in_key ? key_run(cache, head) : value_run(cache, head);
            uint32_t i = 8 * (in_key ? vector : vector - 2 * p.key_steps);
            bool present = position != NO_KEY && i < run.size;
            uint4 *to = tile + key * p.stride + vector;
            if (cache.type == TYPE_F16)
                copy_async(to, present ? entry + run.offset + 2 * i : anywhere, present);
            else
                *to = present ? to_halves(cached_quad(TYPE_Q8_0, entry, run, i),
                                          cached_quad(TYPE_Q8_0, entry, run, i + 4))
                              : uint4{};
        }
    }
}

/* A query gives a key out of its view a share of 0, which would not stop a NaN in its value. Scores
 * are masked by selection, so a number that is not finite is moved from what is summed to what is
 * only scored. The queries that see that key get NaN all the same. The whole block calls it. */
DEVICE void move_nans_to_keys(uint4 *tile, const Attention &p)
{
    uint32_t summed = p.a.cache.latent ? 0 : 2 * p.key_steps, scored = 2 * p.key_steps - summed;
    uint32_t n_vectors = 2 * (p.a.cache.latent ? p.key_steps : p.value_steps);
    auto carried = [](uint32_t halves) { return (halves & 0x7c007c00) + 0x04000400; };
    ROLLED_FOR (uint32_t key = threadIdx.x / WARP; key < KEYS; key += blockDim.x / WARP) {
        uint4 *entry = tile + key * p.stride;
        ROLLED_FOR (uint32_t i = threadIdx.x % WARP; i < n_vectors; i += WARP) {
            uint4 x = entry[summed + i]; /* Only an exponent of all ones carries into the sign. */
            if ((carried(x.x) | carried(x.y) | carried(x.z) | carried(x.w)) & 0x80008000) {
                entry[summed + i] = {};
                entry[scored].x = to_halves(NAN, NAN);
            }
        }
    }
    __syncthreads();
}

/* Two numbers of a query, whose columns are laid out as an entry's are. */
DEVICE uint32_t query_pair(const Attention &p, size_t query, uint32_t column)
{
    bool rotated = column >= 16 * p.key_steps;
    uint32_t size = rotated ? p.a.cache.value_size : p.a.cache.key_size;
    uint32_t i = rotated ? column - 16 * p.key_steps : column;
    if (i >= size)
        return 0;
    float2 x =
        global<const float2>(rotated ? p.a.rotated_queries : p.a.queries)[(query * size + i) / 2];
    return to_halves(x.x, x.y);
}

DEVICE void score(Scores &scores, const uint32_t (&queries)[MOST_SCORED][4], const uint4 *tile,
                  uint32_t stride, Steps steps)
{
    uint32_t lane = threadIdx.x % WARP;
    tile += (lane / 16 * 8 + lane % 8) * stride + 2 * steps.first + lane / 8 % 2;
    UNROLLED_FOR (uint32_t step = 0; step < MOST_SCORED; step++) {
        if (step == steps.count)
            break;
        UNROLLED_FOR (uint32_t j = 0; j < KEYS / 16; j++) {
            uint32_t b[4];
            load_matrices(b, tile + 16 * j * stride + 2 * step);
            mma_f16(scores[2 * j], queries[step], b[0], b[1]);
            mma_f16(scores[2 * j + 1], queries[step], b[2], b[3]);
        }
    }
}

/* The whole block calls it. Every warp of a team adds in the same order, and gets the same bits. */
DEVICE void add_team_scores(Scores &scores, float4 *exchange, uint32_t team)
{
    UNROLLED_FOR (uint32_t j = 0; j < KEYS / 8; j++)
        exchange[j * blockDim.x + threadIdx.x] = {scores[j][0], scores[j][1], scores[j][2],
                                                  scores[j][3]};
    __syncthreads();
    uint32_t leader = threadIdx.x - threadIdx.x / WARP % team * WARP;
    UNROLLED_FOR (uint32_t j = 0; j < KEYS / 8; j++) {
        float(&s)[4] = scores[j];
        s[0] = s[1] = s[2] = s[3] = 0;
        ROLLED_FOR (uint32_t member = 0; member < team; member++) {
            float4 x = exchange[j * blockDim.x + leader + member * WARP];
            s[0] += x.x, s[1] += x.y, s[2] += x.z, s[3] += x.w;
        }
    }
}

using Sums = float[2 * MOST_SUMMED][4];

/* A bit for each of the KEYS positions from `first` that are below `end`. */
DEVICE uint32_t bits_below(uint32_t end, uint32_t first)
{
    return end <= first ? 0 : end - first >= KEYS ? ALL_LANES : (1u << (end - first)) - 1;
}

/* Turns one of a lane's two rows of products into shares. `visible` has a bit for each key, and the
 * total is only this lane's part. */
template <typename Finish>
DEVICE void soften(Scores &scores, Sums &sums, Softmax &softmax, uint32_t half, uint32_t visible,
                   Finish finish)
{
    float highest = softmax.highest;
    UNROLLED_FOR (uint32_t at = 0; at < KEYS / 4; at++) {
        float &s = scores[at / 2][2 * half + at % 2];
        uint32_t key = at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2;
        s = visible >> key & 1 ? finish(s, key) : -INFINITY;
        highest = fmaxf(highest, s);
    }
    highest = over_lanes<Greatest>(highest, 4);
    float base = highest == -INFINITY ? 0 : highest, fade = __expf(softmax.highest - base);
    softmax = {highest, softmax.total * fade};
    UNROLLED_FOR (uint32_t at = 0; at < KEYS / 4; at++) {
        float &s = scores[at / 2][2 * half + at % 2];
        s = __expf(s - base);
        softmax.total += s;
    }
    UNROLLED_FOR (float(&sum)[4] : sums)
        sum[2 * half] *= fade, sum[2 * half + 1] *= fade;
}

/* Two neighbouring results of one product are laid out as the left operand of the next. */
DEVICE void add_values(Sums &sums, const Scores &shares, const uint4 *values, uint32_t stride,
                       Steps steps)
{
    uint32_t lane = threadIdx.x % WARP;
    values += lane % 16 * stride + 2 * steps.first + lane / 16;
    UNROLLED_FOR (uint32_t j = 0; j < KEYS / 16; j++) {
        const float *left = shares[2 * j], *right = shares[2 * j + 1];
        uint32_t a[4] = {to_halves(left[0], left[1]), to_halves(left[2], left[3]),
                         to_halves(right[0], right[1]), to_halves(right[2], right[3])};
        UNROLLED_FOR (uint32_t step = 0; step < MOST_SUMMED; step++) {
            if (step == steps.count)
                break;
            uint32_t b[4];
            load_matrices_transposed(b, values + 16 * j * stride + 2 * step);
            mma_f16(sums[2 * step], a, b[0], b[1]);
            mma_f16(sums[2 * step + 1], a, b[2], b[3]);
        }
    }
}

/* Calls visit(place in memory, first register, second register) for a lane's sums of one query. */
template <typename Visit>
DEVICE void for_own_sums(Sums &sums, const GpuAttend &a, size_t result, uint32_t half, Steps steps,
                         Visit visit)
{
    uint32_t size = summed_size(a.cache), first = 16 * steps.first + threadIdx.x % 4 * 2;
    float2 *out = global<float2>(a.sums) + (result * size + first) / 2;
    UNROLLED_FOR (uint32_t j = 0; j < 2 * MOST_SUMMED; j++)
        if (j < 2 * steps.count && first + 8 * j < size)
            visit(out[4 * j], sums[j][2 * half], sums[j][2 * half + 1]);
}

__global__ void __launch_bounds__(MOST_WARPS *WARP)
    tensor_attention(const Attention __grid_constant__ p)
{
    wait_for_inputs();
    const GpuAttend &a = p.a;
    uint32_t block = blockIdx.x, group = a.heads / a.cache.heads, lane = threadIdx.x % WARP;
    /* Later tiles see more keys, so they go first. */
    uint32_t tile_start = (p.n_tiles - 1 - peel(block, p.n_tiles)) * p.tile_queries;
    uint32_t head = peel(block, a.cache.heads), split = peel(block, a.n_splits);
    const GpuSpan &span = span_at(a.rows, a.chosen ? row_at(a.rows, block).span : block);
    uint32_t skipped_rows = a.chosen ? block - span.first_row : 0;
    tile_start += skipped_rows * group;
    uint32_t tile_end =
        lesser(tile_start + p.tile_queries, (a.chosen ? skipped_rows + 1 : span.n_rows) * group);
    if (tile_start >= tile_end)
        return;
    Range rows = {span.first_row + tile_start / group, span.first_row + parts_of(tile_end, group)};
    Keys keys = keys_of(a, span, rows, split);
    uint32_t first = keys.numbers.first, end = keys.numbers.end;
    if (a.first_key && first >= end)
        return;

    uint32_t team_start = tile_start + threadIdx.x / WARP / p.team * 16;
    bool working = team_start < tile_end;
    Steps scored = own_steps(p.key_steps + (a.cache.latent ? p.value_steps : 0), p.team);
    Steps summed = own_steps(a.cache.latent ? p.key_steps : p.value_steps, p.team);
    uint32_t queries[MOST_SCORED][4] = {};
    size_t results[2];
    Softmax softmax[2];
    Sums sums = {};
    UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
        uint32_t i = team_start + 8 * half + lane / 4;
        size_t query = size_t(span.first_row + i / group) * a.heads + head * group + i % group;
        bool real = i < tile_end, resumes = real && a.first_key;
        results[half] = query * a.n_splits + split;
        UNROLLED_FOR (uint32_t at = 0; at < 2 * MOST_SCORED; at++)
            if (real && at < 2 * scored.count && first < end)
                queries[at / 2][at % 2 * 2 + half] =
                    query_pair(p, query, 16 * scored.first + 8 * at + lane % 4 * 2);
        softmax[half] = load_softmax(a, results[half], resumes);
        softmax[half].total = lane % 4 ? 0 : softmax[half].total;
        if (resumes)
            for_own_sums(sums, a, results[half], half, summed,
                         [](float2 &kept, float &x, float &y) { x = kept.x, y = kept.y; });
    }

    uint4 *tiles = &shared<uint4>();
    float4 *exchange = reinterpret_cast<float4 *>(tiles + p.stages * KEYS * p.stride);
    auto tile_of = [&](uint32_t key) { return tiles + key / KEYS % p.stages * KEYS * p.stride; };
    Range common = {view_from(a, span, span.position + (tile_end - 1) / group).first,
                    view_from(a, span, span.position + tile_start / group).end};
    /* With two stages, the next keys arrive while these are used. */
    for (uint32_t key = first, staged = first; key < end; key += KEYS) {
        if (staged == key) {
            __syncthreads();
            stage(tile_of(key), p, span, head, keys, key);
            staged += KEYS;
        }
        finish_copies();
        __syncthreads();
        if (!a.chosen &&
            (keys.base + key < common.first || keys.base + lesser(key + KEYS, end) > common.end))
            move_nans_to_keys(tile_of(key), p);
        if (p.stages > 1 && staged < end) {
            stage(tile_of(staged), p, span, head, keys, staged);
            staged += KEYS;
        }
        Scores scores = {};
        if (working)
            score(scores, queries, tile_of(key), p.stride, scored);
        if (p.team > 1)
            add_team_scores(scores, exchange, p.team);
        if (!working)
            continue;
        uint32_t present = ALL_LANES;
        if (a.chosen)
            present =
                over_lanes<Sum>(uint32_t(key_position(a, keys, key + lane) != NO_KEY) << lane);
        UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
            uint32_t i = team_start + 8 * half + lane / 4, own = span.position + i / group;
            uint32_t start = keys.base + key, visible = i < tile_end ? present : 0;
            Range view = view_from(a, span, own);
            if (!a.chosen)
                visible &= bits_below(view.end, start) & ~bits_below(view.first, start);
            soften(scores, sums, softmax[half], half, visible, [&](float product, uint32_t k) {
                return finish_score(a, product, head * group + i % group, own, start + k);
            });
        }
        add_values(sums, scores, tile_of(key) + (a.cache.latent ? 0 : 2 * p.key_steps), p.stride,
                   summed);
    }

    UNROLLED_FOR (uint32_t half = 0; half < 2 && working; half++) {
        softmax[half].total = over_lanes<Sum>(softmax[half].total, 4);
        if (team_start + 8 * half + lane / 4 >= tile_end)
            continue;
        for_own_sums(sums, a, results[half], half, summed, [](float2 &kept, float x, float y) {
            kept = {x, y};
        });
        if (lane % 4 == 0 && threadIdx.x / WARP % p.team == 0)
            store_softmax(a, results[half], softmax[half]);
    }
}

} // namespace

bool start_tensor_attention(Queue &q, const GpuAttend &a)
{
    const GpuCache &cache = a.cache;
    if (cache.type == TYPE_F32 || cache.key_size % 8 || cache.value_size % 8 ||
        a.heads % cache.heads)
        return false;
    if (a.chosen &&
        (a.position_bias || a.skipped_keys)) /* It would score by the wrong positions. */
        return false;
    Attention p = {a, parts_of(cache.key_size, 16), parts_of(cache.value_size, 16)};
    p.stride = 2 * (p.key_steps + p.value_steps) + 1;
    p.team = power_of_two(
        greater(parts_of(p.key_steps + (cache.latent ? p.value_steps : 0), MOST_SCORED),
                parts_of(parts_of(summed_size(cache), 16), MOST_SUMMED)));
    uint32_t queries = (a.chosen ? 1 : a.rows.longest) * (a.heads / cache.heads);
    uint32_t warps = lesser(greater(parts_of(queries, 16) * p.team, FEWEST_WARPS), MOST_WARPS);
    p.tile_queries = warps / p.team * 16;
    p.n_tiles = parts_of(queries, p.tile_queries);

    size_t tile_bytes = sizeof(uint4) * KEYS * p.stride;
    size_t exchange_bytes = p.team > 1 ? sizeof(Scores) * warps * WARP : 0;
    p.stages =
        uint32_t(lesser<size_t>((q.device->most_shared_bytes - exchange_bytes) / tile_bytes, 2));
    if (!p.stages)
        return false;
    uint64_t blocks = uint64_t(p.n_tiles) * cache.heads * a.n_splits *
                      (a.chosen ? a.rows.n_rows : a.rows.n_spans);
    start(q, tensor_attention, {blocks, warps * WARP, p.stages * tile_bytes + exchange_bytes}, p);
    return true;
}
