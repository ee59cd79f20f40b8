/* Sampling, with a block for each sequence. Every cut, and the draw itself, is the point in some
 * order at which a running total reaches a target. Bisection finds it, with no sort. */
#include "backend/cuda/queue.cuh"

namespace
{

constexpr uint32_t MOST_THREADS = 1024;
constexpr float NEGLIGIBLE = -40;

/* A token's place in the order, where greater comes first, and what it adds to the total. */
struct Entry {
    uint64_t place;
    float weight;
};

/* The first place at which the total reaches `target`, or the last that has any weight. Each round
 * tries the middle, and then moves a bound to the nearest place that a token has. */
template <typename EntryOf> DEVICE uint64_t find_place(uint32_t n, float target, EntryOf entry_of)
{
    Exchange &exchange = shared<Exchange>();
    uint64_t low = 1, high = UINT64_MAX;
    for (uint64_t middle = 0; low < high; middle = high - (high - low) / 2) {
        uint64_t first = 0, inverse_last = 0, next = 0;
        float total = 0;
        for (uint32_t i = threadIdx.x; i < n; i += blockDim.x) {
            Entry e = entry_of(i);
            if (e.weight > 0 && e.place >= middle) {
                total += e.weight;
                first = greater(first, e.place);
                inverse_last = greater(inverse_last, ~e.place);
            } else if (e.weight > 0) {
                next = greater(next, e.place);
            }
        }
        if (!middle)
            high = over_block<Greatest>(first, exchange);
        if (!middle || over_block<Sum>(total, exchange) >= target)
            low = ~over_block<Greatest>(inverse_last, exchange);
        else
            high = over_block<Greatest>(next, exchange);
    }
    return high;
}

DEVICE uint32_t draw(const GpuSampler &d, const float *scores, uint32_t n, float best)
{
    float scale = fminf(1 / d.temperature, 3.4e38f), lightest = 0;
    uint64_t cut = 0;
    auto by_rank = [&](uint32_t i) {
        uint64_t rank = rank_of(scores[i], i);
        float exponent = (scores[i] - best) * scale;
        float weight = rank >= cut && exponent >= NEGLIGIBLE ? expf(exponent) : 0;
        return Entry{rank, weight >= lightest ? weight : 0};
    };
    auto total = [&] {
        float sum = 0;
        for (uint32_t i = threadIdx.x; i < n; i += blockDim.x)
            sum += by_rank(i).weight;
        return over_block<Sum>(sum, shared<Exchange>());
    };
    if (d.top_k && d.top_k < n)
        cut = find_place(n, float(d.top_k), [&](uint32_t i) {
            Entry e = by_rank(i);
            return Entry{e.place, e.weight > 0 ? 1.0f : 0};
        });
    if (d.top_p > 0 && d.top_p < 1)
        cut = find_place(n, d.top_p * total(), by_rank);
    lightest = fminf(d.min_p, 1);
    float passing = __uint_as_float(__float_as_uint(d.uniform * total()) + 1);
    return id_of(find_place(n, passing, [&](uint32_t i) { return Entry{~i, by_rank(i).weight}; }));
}

DEVICE float score_of(const GpuSampler &d, uint32_t i, float logit)
{
    float score = d.biases ? logit + global<const float>(d.biases)[i] : logit;
    if (!d.counts)
        return score;
    float &count = global<float>(d.counts)[i];
    if (d.counted >= 0 && count >= 0)
        count *= d.penalty_decay;
    if (d.counted == int32_t(i))
        count = fmaxf(count, 0) + 1;
    return count >= 0 ? score - (d.presence_penalty + count * d.frequency_penalty) : score;
}

/* A thread only ever reads the scores that it wrote. */
__global__ void __launch_bounds__(MOST_THREADS, 1) sample(const GpuSample __grid_constant__ s)
{
    wait_for_inputs();
    Exchange &exchange = shared<Exchange>();
    const GpuSampler d = global<const GpuSampler>(s.draws)[blockIdx.x];
    if (!d.logits)
        return;
    const float *logits = global<const float>(d.logits);
    float *scores = global<float>(s.scores) + size_t(blockIdx.x) * s.vocabulary;
    float best = -INFINITY, highest_logit = -INFINITY, odds = 0;
    uint64_t first = 0;
    for (uint32_t i = threadIdx.x; i < s.vocabulary; i += blockDim.x) {
        float score = scores[i] = score_of(d, i, logits[i]);
        best = score < INFINITY ? fmaxf(best, score) : INFINITY;
        first = greater(first, rank_of(score, i));
        highest_logit = fmaxf(highest_logit, logits[i]);
    }
    best = over_block<Greatest>(best, exchange);
    highest_logit = over_block<Greatest>(highest_logit, exchange);
    for (uint32_t i = threadIdx.x; i < s.vocabulary; i += blockDim.x)
        odds += expf(logits[i] - highest_logit);
    odds = over_block<Sum>(odds, exchange);

    GpuSampled drawn = {-1, 0};
    if (fabsf(best) < INFINITY) {
        uint32_t token = d.temperature > 0 ? draw(d, scores, s.vocabulary, best)
                                           : id_of(over_block<Greatest>(first, exchange));
        drawn = {int32_t(token), logits[token] - highest_logit - logf(odds)};
    }
    if (threadIdx.x == 0)
        global<GpuSampled>(s.drawn)[blockIdx.x] = drawn;
}

} // namespace

void start_sample(Queue &q, const GpuSample &s)
{
    uint32_t threads = lesser(parts_of(s.vocabulary, 8 * WARP) * WARP, MOST_THREADS);
    start(q, sample, {s.n_draws, threads, sizeof(Exchange)}, s);
}
