/* Recurrences over spans, token by token. A head's columns are independent, so blocks share it. */
#include "backend/cuda/queue.cuh"
#include "backend/cuda/recurrence.cuh"

namespace
{

constexpr uint32_t THREADS = 128;
using Shared = StagedTokens<8>;

struct Scan {
    GpuScan scan;
    uint32_t columns_per_block;
    bool after_chunks;
};

__global__ void __launch_bounds__(THREADS) scan_tokens(const Scan __grid_constant__ p)
{
    wait_for_inputs();
    const GpuScan &s = p.scan;
    uint32_t block = blockIdx.x;
    uint32_t column =
        peel(block, parts_of(s.value_size, p.columns_per_block)) * p.columns_per_block;
    uint32_t head = peel(block, s.heads);
    const GpuSpan &span = span_at(s.rows, block);
    uint32_t left = p.after_chunks ? span.n_rows % CHUNK_TOKENS : span.n_rows;
    uint32_t end = span.first_row + span.n_rows;
    if (left)
        scan_columns(s, shared<Shared>(), state_of(s, span, head), head, column, end - left, end);
}

} // namespace

void start_scan(Queue &q, const GpuScan &s, bool chunked)
{
    Scan p = {s, THREADS / lanes_per_column(s.key_size)};
    p.after_chunks = chunked && q.device->paths.chunks && start_chunks(q, s);
    uint64_t blocks =
        uint64_t(s.rows.n_spans) * s.heads * parts_of(s.value_size, p.columns_per_block);
    start(q, scan_tokens, {blocks, THREADS, sizeof(Shared)}, p);
}
