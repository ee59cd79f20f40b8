/* Everything that works a row at a time: a block takes one slice of a row through all the ops. */
#include "backend/cuda/cache.cuh"
#include "backend/cuda/norm.cuh"
#include "backend/cuda/queue.cuh"
#include "backend/cuda/recurrence.cuh"

namespace
{

constexpr uint32_t MOST_THREADS = 512;

struct Shared {
    StagedTokens<1> staged;
    Exchange exchange;
};

/* One op, as this block sees it. */
struct Slice {
    const GpuChain &chain;
    const GpuOp &op;
    uint32_t row, index;

    __device__ const float *in(uint32_t operand, uint32_t width) const
    {
        return global<const float>(op.in[operand]) + size_t(row) * width;
    }
    __device__ const float *in(uint32_t operand) const
    {
        return in(operand, op.width);
    }
    __device__ float *out(uint32_t result = 0) const
    {
        return global<float>(op.out[result]) + size_t(row) * op.width;
    }
    __device__ const float *vector(uint32_t weight) const
    {
        return global<const float>(op.vector[weight]);
    }
    __device__ const GpuSpan &span() const
    {
        return span_at(chain.rows, row_at(chain.rows, row).span);
    }
    /* This block's part of `n` numbers or heads. */
    __device__ uint32_t begin(uint32_t n) const
    {
        return index * (n / chain.slices);
    }
    __device__ uint32_t end(uint32_t n) const
    {
        return (index + 1) * (n / chain.slices);
    }
};

template <typename Visit> DEVICE void for_numbers(const Slice &s, Visit visit)
{
    ROLLED_FOR (uint32_t i = s.begin(s.op.width) + threadIdx.x, end = s.end(s.op.width); i < end;
                i += blockDim.x)
        visit(i);
}

template <typename Formula> DEVICE void compute(const Slice &s, Formula formula)
{
    float *out = s.out();
    for_numbers(s, [&](uint32_t i) { out[i] = formula(i); });
}

/* The threads that share a head: the block if the row is one head, and otherwise a warp. */
struct Head {
    uint32_t start, size;
    bool whole_row;

    template <typename Visit> __device__ void for_numbers(Visit visit) const
    {
        uint32_t threads = whole_row ? blockDim.x : WARP;
        ROLLED_FOR (uint32_t i = threadIdx.x % threads; i < size; i += threads)
            visit(start + i);
    }
    template <typename Term> __device__ float sum(Term term) const
    {
        if (whole_row)
            return sum_over_row(size, shared<Shared>().exchange, term);
        float total = 0;
        for_numbers([&](uint32_t i) { total += term(i); });
        return over_lanes<Sum>(total);
    }
};

template <typename Visit> DEVICE void for_heads(const Slice &s, Visit visit)
{
    uint32_t heads = s.op.heads, size = s.op.width / heads;
    uint32_t threads = heads == 1 ? blockDim.x : WARP;
    ROLLED_FOR (uint32_t head = s.begin(heads) + threadIdx.x / threads; head < s.end(heads);
                head += blockDim.x / threads)
        visit(Head{head * size, size, heads == 1});
}

DEVICE void embed(const Slice &s)
{
    const GpuMatrix &table = s.chain.table;
    uint32_t row = row_at(s.chain.rows, s.row).token - s.op.first;
    uint32_t begin = s.begin(s.op.width), end = s.end(s.op.width);
    ROLLED_FOR (uint32_t group = begin / GROUP + threadIdx.x;
                group * GROUP < end && row < table.rows; group += blockDim.x) {
        float4 quads[8];
        decode(quads, table, matrix_row(table, 0, row), group);
        float *out = s.out() + group * GROUP;
        UNROLLED_FOR (uint32_t i = 0; i < GROUP; i++) {
            const float4 &q = quads[i / 4];
            if (group * GROUP + i - begin < end - begin)
                out[i] = i % 4 == 0 ? q.x : i % 4 == 1 ? q.y : i % 4 == 2 ? q.z : q.w;
        }
    }
}

DEVICE void norm(const Slice &s)
{
    const GpuOp &op = s.op;
    const float *x = s.in(0);
    for_heads(s, [&](Head head) {
        Moments m = find_moments(x, head.size, op.kind == GPU_OP_LAYER_NORM, op.scalar,
                                 [&](auto term) { return head.sum(term); });
        head.for_numbers([&](uint32_t i) {
            uint32_t j = i < op.count ? i : i % op.count;
            s.out()[i] = normalized(x[i], m, op.vector[0] ? s.vector(0)[j] : 1,
                                    op.vector[1] ? s.vector(1)[j] : 0);
        });
    });
}

DEVICE void sum_heads(const Slice &s)
{
    float *out = global<float>(s.op.out[0]) + size_t(s.row) * s.op.heads;
    for_heads(s, [&](Head head) {
        float sum = head.sum([&](uint32_t i) { return s.in(0)[i]; });
        if (threadIdx.x % (head.whole_row ? blockDim.x : WARP) == 0)
            out[head.start / head.size] = sum;
    });
}

DEVICE void rwkv7_keys(const Slice &s)
{
    const float *k = s.in(0), *a = s.in(1), *k_k = s.vector(0), *k_a = s.vector(1);
    for_heads(s, [&](Head head) {
        float squares = head.sum([&](uint32_t i) { return k[i] * k_k[i] * (k[i] * k_k[i]); });
        float scale = 1 / fmaxf(sqrtf(squares), 1e-12f);
        head.for_numbers([&](uint32_t i) {
            s.out(0)[i] = k[i] * fmaf(a[i] - 1, k_a[i], 1);
            s.out(1)[i] = k[i] * k_k[i] * scale;
        });
    });
}

DEVICE void wkv_bonus(const Slice &s)
{
    for_heads(s, [&](Head head) {
        float sum = head.sum([&](uint32_t i) { return s.in(0)[i] * s.in(1)[i] * s.vector(0)[i]; });
        head.for_numbers([&](uint32_t i) { s.out()[i] = sum * s.in(2)[i]; });
    });
}

DEVICE float angle(const Slice &s, uint32_t i)
{
    uint32_t pairs = s.op.width / 2;
    uint64_t turns = global<const uint64_t>(s.op.vector[0])[i % pairs];
    uint64_t position = uint64_t(row_at(s.chain.rows, s.row).position) - s.op.first;
    float half_turns = float(int32_t(turns * position >> 32)) * 0x1p-31f;
    return s.op.scalar * (i < pairs ? cospif(half_turns) : sinpif(half_turns));
}

DEVICE float rope(const Slice &s, uint32_t i)
{
    uint32_t pairs = s.op.count, j = i % (s.op.width / s.op.heads);
    const float *x = s.in(0), *angles = s.in(1, 2 * pairs);
    if (j >= 2 * pairs)
        return x[i];
    return j < pairs ? x[i] * angles[j] - x[i + pairs] * angles[pairs + j]
                     : x[i] * angles[j - pairs] + x[i - pairs] * angles[j];
}

DEVICE void write_cache(const Slice &s)
{
    const GpuCache &cache = s.chain.cache;
    uint32_t position = row_at(s.chain.rows, s.row).position;
    if (cache.block_size && (position + 1 - cache.block_start) % cache.block_size)
        return;
    uint8_t *entry = cache.block_size ? block_entry(cache, s.span(), position)
                                      : cache_entry(cache, s.span(), position);
    uint32_t heads = s.op.heads, size = s.op.width / heads;
    uint32_t units = parts_of(size, cache_unit(cache.type));
    ROLLED_FOR (uint32_t at = s.begin(heads) * units + threadIdx.x; at < s.end(heads) * units;
                at += blockDim.x) {
        uint32_t head = at / units;
        Run run = s.op.count ? value_run(cache, head) : key_run(cache, head);
        store_cache_unit(cache.type, entry, run, at % units, s.in(0) + head * size);
    }
}

DEVICE float merge(const Slice &s, uint32_t i)
{
    uint32_t splits = s.op.count, size = s.op.width / s.op.heads;
    size_t first = (size_t(s.row) * s.op.heads + i / size) * splits;
    const Softmax *parts = global<const Softmax>(s.op.in[1]) + first;
    const float *sums = global<const float>(s.op.in[0]) + first * size + i % size;
    float highest = -INFINITY, total = 0, sum = 0;
    for (uint32_t split = 0; split < splits; split++)
        highest = parts[split].total == 0 ? highest : fmaxf(highest, parts[split].highest);
    for (uint32_t split = 0; split < splits; split++) {
        if (parts[split].total == 0)
            continue;
        float share = expf(parts[split].highest - highest);
        total = fmaf(share, parts[split].total, total);
        sum = fmaf(share, sums[split * size], sum);
    }
    return total == 0 ? 0 : sum / total;
}

/* Number i of the input `back` rows ago, which may be in the slot's window of `n`. */
DEVICE float earlier(const Slice &s, uint32_t n, uint32_t back, uint32_t i)
{
    const GpuSpan &span = s.span();
    uint32_t t = s.row - span.first_row, width = s.op.width;
    return back <= t ? (s.in(0) - size_t(back) * width)[i]
                     : slot_floats(span, s.op.slot)[(n + t - back) * width + i];
}

DEVICE float convolve(const Slice &s, uint32_t i)
{
    float sum = s.op.vector[1] ? s.vector(1)[i] : 0;
    ROLLED_FOR (uint32_t n = s.op.count, j = 0; j * s.op.first <= n; j++)
        sum = fmaf(s.vector(0)[j * s.op.width + i], earlier(s, n, n - j * s.op.first, i), sum);
    return activate(s.op.activation, sum);
}

/* Oldest first, so that what moves within the window is read before it is replaced. */
DEVICE void keep_window(const Slice &s)
{
    const GpuSpan &span = s.span();
    if (s.row + 1 != span.first_row + span.n_rows)
        return;
    float *window = slot_floats(span, s.op.slot);
    for_numbers(s, [&](uint32_t i) {
        ROLLED_FOR (uint32_t n = s.op.count, j = 0; j < n; j++)
            window[j * s.op.width + i] = earlier(s, n, n - 1 - j, i);
    });
}

DEVICE void write_journal(const Slice &s)
{
    const GpuSpan &span = s.span();
    size_t t = s.row - span.first_row;
    if (t < span.n_journaled)
        for_numbers(s, [&](uint32_t i) {
            global<float>(span.journal)[t * s.op.count + s.op.slot + i] = s.in(0)[i];
        });
}

DEVICE void recur(const Slice &s)
{
    const GpuOp &op = s.op;
    GpuScan scan = {{},        {op.in[0], op.in[1], op.in[2], op.in[3], op.in[4], op.in[5]},
                    op.out[0], op.kind,
                    op.heads,  op.count,
                    op.first,  op.width / op.heads,
                    op.slot};
    uint32_t at_once = blockDim.x / lanes_per_column(scan.key_size);
    ROLLED_FOR (uint32_t head = s.begin(op.heads); head < s.end(op.heads); head++)
        ROLLED_FOR (uint32_t column = 0; column < scan.value_size; column += at_once)
            scan_columns(scan, shared<Shared>().staged, state_of(scan, s.span(), head), head,
                         column, s.row, s.row + 1);
}

/* An op whose every number stands alone. */
DEVICE float number(const Slice &s, uint32_t i)
{
    const GpuOp &op = s.op;
    switch (op.kind) {
    case GPU_OP_SELECT:
        return global<const float>(
            op.in[0])[size_t(row_at(s.chain.rows, s.row).source) * op.width + i];
    case GPU_OP_ACTIVATE:
        return activate(op.activation, s.in(0)[i]);
    case GPU_OP_ADD:
        return s.in(0)[i] + (op.in[1] ? s.in(1) : s.vector(0))[i];
    case GPU_OP_MULTIPLY:
        return s.in(0)[i] * (op.in[1] ? s.in(1) : s.vector(0))[i];
    case GPU_OP_LERP:
        return blend(s.in(0)[i], s.in(1)[i], s.in(2)[i]);
    case GPU_OP_GATHER:
        return s.vector(0)[uint32_t(s.in(0)[i])];
    case GPU_OP_TIMES:
        return s.in(0)[i] * op.scalar;
    case GPU_OP_SCALE_HEADS:
        return s.in(0)[i] * s.in(1, op.heads)[i / (op.width / op.heads)];
    case GPU_OP_SLICE:
        return s.in(0, op.slot)[op.first + i % op.count];
    case GPU_OP_SUM_PARTS: {
        float sum = 0;
        for (uint32_t p = 0; p < op.count; p++)
            sum += s.in(0, op.count * op.width)[p * op.width + i];
        return sum;
    }
    case GPU_OP_TILE_HEADS: { /* From the head that tiled_head() sends here. */
        uint32_t size = op.width / op.heads, head = i / size;
        return s.in(
            0)[(head % op.count * (op.heads / op.count) + head / op.count) * size + i % size];
    }
    case GPU_OP_COMBINE: {
        float sum = 0;
        for (uint32_t p = 0; p < op.count; p++)
            sum = fmaf(s.in(1, op.count)[p], s.in(0, op.count * op.width)[p * op.width + i], sum);
        return sum;
    }
    case GPU_OP_ANGLES:
        return angle(s, i);
    case GPU_OP_ROPE:
        return rope(s, i);
    case GPU_OP_MERGE:
        return merge(s, i);
    case GPU_OP_SHIFT: {
        float x = s.in(0)[i], before = earlier(s, 1, 1, i);
        return op.vector[0] ? blend(x, before, s.vector(0)[i]) : before;
    }
    default:
        return convolve(s, i);
    }
}

__host__ __device__ bool is_recurrence(uint32_t kind)
{
    return kind >= GPU_OP_WKV6 && kind <= GPU_OP_MAMBA2;
}

__global__ void __launch_bounds__(MOST_THREADS, 1) run_chain(const GpuChain __grid_constant__ chain)
{
    wait_for_inputs();
    ROLLED_FOR (uint32_t i = 0; i < chain.n_ops; i++) {
        Slice s = {chain, chain.ops[i], blockIdx.x / chain.slices, blockIdx.x % chain.slices};
        uint32_t kind = s.op.kind;
        if (kind == GPU_OP_EMBED)
            embed(s);
        else if (kind == GPU_OP_RMS_NORM || kind == GPU_OP_LAYER_NORM)
            norm(s);
        else if (kind == GPU_OP_SUM_HEADS)
            sum_heads(s);
        else if (kind == GPU_OP_RWKV7_KEYS)
            rwkv7_keys(s);
        else if (kind == GPU_OP_WKV_BONUS)
            wkv_bonus(s);
        else if (kind == GPU_OP_CACHE)
            write_cache(s);
        else if (kind == GPU_OP_KEEP)
            keep_window(s);
        else if (kind == GPU_OP_JOURNAL)
            write_journal(s);
        else if (is_recurrence(kind))
            recur(s);
        else
            compute(s, [&](uint32_t at) { return number(s, at); });
        __syncthreads();
    }
}

} // namespace

void start_chain(Queue &q, const GpuChain &chain)
{
    /* A thread for every number, unless there are blocks enough to fill the card without. */
    uint64_t blocks = uint64_t(chain.rows.n_rows) * chain.slices;
    uint32_t threads = WARP, each = blocks < 2 * q.device->processors ? 1 : 4;
    for (const GpuOp *op = chain.ops; op < chain.ops + chain.n_ops; op++)
        threads = greater(threads, is_recurrence(op->kind)
                                       ? op->width / op->heads * lanes_per_column(op->first)
                                       : op->width / chain.slices / each);
    start(q, run_chain, {blocks, lesser(power_of_two(threads), MOST_THREADS), sizeof(Shared)},
          chain);
}
