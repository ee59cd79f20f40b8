/* Scoring a cache of block keys, and choosing each row's best blocks. */
#include "backend/cuda/cache.cuh"
#include "backend/cuda/queue.cuh"

namespace
{

constexpr uint32_t THREADS = 128;

DEVICE uint32_t complete_blocks(const GpuChoose &c, uint32_t row)
{
    return (row_at(c.rows, row).position + 1 - c.cache.block_start) / c.cache.block_size;
}

/* A thread scores one block of keys for one row. */
__global__ void __launch_bounds__(THREADS) score_blocks(const GpuChoose __grid_constant__ c)
{
    wait_for_inputs();
    uint32_t row = blockIdx.x;
    uint32_t within = peel(row, parts_of(c.n_blocks, THREADS)) * THREADS + threadIdx.x;
    uint32_t block = c.first_block + within;
    if (within >= c.n_blocks || block >= complete_blocks(c, row))
        return;
    const GpuSpan &span = span_at(c.rows, row_at(c.rows, row).span);
    const uint8_t *entry =
        block_entry(c.cache, span, c.cache.block_start + (block + 1) * c.cache.block_size - 1);
    Run key = key_run(c.cache, 0);
    const float *queries = global<const float>(c.queries) + size_t(row) * c.heads * key.size;
    float score = 0;
    ROLLED_FOR (uint32_t head = 0; head < c.heads; head++)
        score += fmaxf(dot_cached(queries + head * key.size, c.cache.type, entry, key), 0);
    global<float>(c.scores)[size_t(row) * c.most_blocks + block] = score;
}

/* Of some blocks: those whose scores are above the cut, and those at it. */
struct Counts {
    uint32_t above, level;
};

struct Shared {
    Exchange exchange;
    Counts counts[THREADS];
};

/* The highest score that `wanted` blocks reach, or 0, found a bit at a time. */
DEVICE uint32_t find_cut(const uint32_t *scores, uint32_t n_blocks, uint32_t wanted)
{
    uint32_t cut = 0;
    ROLLED_FOR (uint32_t bit = 1u << 30; bit && n_blocks > wanted; bit /= 2) {
        uint32_t reached = 0;
        for (uint32_t block = threadIdx.x; block < n_blocks; block += THREADS)
            reached += scores[block] >= (cut | bit);
        cut |= over_block<Sum>(reached, shared<Shared>().exchange) >= wanted ? bit : 0;
    }
    return cut;
}

/* Nothing is sorted: once the cut is known, each thread lists the kept blocks of its own run. */
__global__ void __launch_bounds__(THREADS) choose_blocks(const GpuChoose __grid_constant__ c)
{
    wait_for_inputs();
    const uint32_t *scores = global<const uint32_t>(c.scores) + size_t(blockIdx.x) * c.most_blocks;
    float *chosen = global<float>(c.chosen) + size_t(blockIdx.x) * c.n_chosen;
    uint32_t n_blocks = complete_blocks(c, blockIdx.x),
             cut = find_cut(scores, n_blocks, c.n_chosen);

    uint32_t each = parts_of(n_blocks, THREADS), first = threadIdx.x * each;
    uint32_t end = lesser(first + each, n_blocks);
    auto counting = [&](Counts so_far, uint32_t block) {
        return Counts{so_far.above + (scores[block] > cut), so_far.level + (scores[block] == cut)};
    };
    Counts own = {}, before = {}, *counts = shared<Shared>().counts;
    for (uint32_t block = first; block < end; block++)
        own = counting(own, block);
    counts[threadIdx.x] = own;
    __syncthreads();
    uint32_t ties = c.n_chosen; /* So many of those at the cut are kept, lowest first. */
    ROLLED_FOR (uint32_t other = 0; other < THREADS; other++) {
        if (other < threadIdx.x)
            before = {before.above + counts[other].above, before.level + counts[other].level};
        ties -= counts[other].above;
    }
    for (uint32_t block = first; block < end; block++) {
        if (scores[block] > cut || (scores[block] == cut && before.level < ties))
            chosen[before.above + lesser(before.level, ties)] = float(block);
        before = counting(before, block);
    }
    for (uint32_t i = n_blocks + threadIdx.x; i < c.n_chosen; i += THREADS)
        chosen[i] = NO_BLOCK;
}

} // namespace

void start_score_blocks(Queue &q, const GpuChoose &c)
{
    start(q, score_blocks, {uint64_t(c.rows.n_rows) * parts_of(c.n_blocks, THREADS), THREADS}, c);
}

void start_choose_blocks(Queue &q, const GpuChoose &c)
{
    start(q, choose_blocks, {c.rows.n_rows, THREADS, sizeof(Shared)}, c);
}
