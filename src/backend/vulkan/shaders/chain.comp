/* GPU_CHAIN. A workgroup takes one slice of one row through the ops. */
#version 450
#define SHARING coherent
#include "base.glsl"
#include "activations.glsl"
#include "formats.glsl"
#include "bytes.glsl"
#include "cache.glsl"
#include "team.glsl"
#include "recurrence.glsl"

PARAMETERS(GpuChain)
layout(constant_id = CONSTANT_A) const uint KINDS = 0; /* A bit for each kind of op it has. */

GpuOp s;
GpuRow row;
GpuSpan span;
uint row_index;
uint first, end; /* The slice's numbers, in this op. */

bool op_is(uint kind)
{
    return (KINDS >> kind & 1) != 0 && s.kind == kind;
}

Floats own_row(uint64_t rows, uint width)
{
    return Floats(place(rows, row_index, width, 0));
}

#include "chain_numbers.glsl"
#include "chain_heads.glsl"

void embed()
{
    GpuMatrix table = PARAMS.table;
    if (row.token - s.first >= table.rows)
        return;
    Floats result = own_row(s.out_[0], s.width);
    uint64_t stored = matrix_row(table, 0, row.token - s.first);
    for (uint i = first + THREAD; i < end; i += THREADS)
        result.at[i] = load_weight(table, stored, i);
}

void cache()
{
    GpuCache cache = PARAMS.cache;
    uint size = s.width / s.heads, pieces = divide_up(size, CACHE_PIECE);
    if ((row.position + 1 - cache.block_start) % max(cache.block_size, 1) != 0)
        return;
    uint64_t pages = page_table(cache, span);
    uint entry = block_entry(cache, row.position);
    for (uint i = first / size * pieces + THREAD; i < end / size * pieces; i += THREADS)
        store_cached(cached_run(cache, pages, entry, i / pieces, s.count == 1),
                     i % pieces, place(s.in_[0], row_index, s.width, i / pieces * size), size);
}

void recur()
{
    uint size = s.width / s.heads;
    GpuScan scan =
        GpuScan(PARAMS.rows, s.in_, s.out_[0], s.kind, s.heads, s.count, s.first, size, s.slot);
    for (uint head = first / size; head < end / size; head++) {
        for (uint strip = 0; strip * 4 * STRIP < size; strip++) {
            StateTile h = load_state(scan, span.slot, head, strip);
            advance(scan, row_index, h);
            store_state(scan, span.slot, h);
        }
    }
}

void main()
{
    row_index = WORKGROUP_INDEX;
    if (row_index >= push.n_groups)
        return;
    uint slices = PARAMS.slices, slice = take(row_index, slices);
    row = Rows(PARAMS.rows.rows).at[row_index];
    span = Spans(PARAMS.rows.spans).at[row.span];
    uint i = 0;
    do { /* Tested last, for the reason given in attend.comp. */
        s = PARAMS.ops[i];
        first = slice * (s.width / slices);
        end = first + s.width / slices;
        if (op_is(GPU_OP_EMBED))
            embed();
        else if (op_is(GPU_OP_CACHE))
            cache();
        else if (op_is(GPU_OP_KEEP))
            keep();
        else if (op_is(GPU_OP_JOURNAL))
            journal();
        else if (op_is(GPU_OP_RMS_NORM) || op_is(GPU_OP_LAYER_NORM))
            norm();
        else if (op_is(GPU_OP_SUM_HEADS))
            sum_heads();
        else if (op_is(GPU_OP_RWKV7_KEYS))
            rwkv7_keys();
        else if (op_is(GPU_OP_WKV_BONUS))
            wkv_bonus();
        else if (op_is(RECURRENCE))
            recur();
        else
            each_number();
        meet();
    } while (++i < PARAMS.n_ops);
}
