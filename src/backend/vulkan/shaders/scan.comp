/* GPU_SCAN, and the part of GPU_SCAN_CHUNKED that carries the state from chunk to chunk. The state
 * stays in registers throughout. */
#version 450
#include "base.glsl"
#include "team.glsl"
#include "recurrence.glsl"
#include "chunk.glsl"

PARAMETERS(GpuScan)
layout(constant_id = CONSTANT_A) const bool CHUNKED = false;

vec4 own_keys(uint64_t chunk, uint table, uint t, uint i)
{
    return FloatQuads(keyed_row(chunk, table, t)).at[key_quad(i)];
}

/* Every token reads the state as it was before the chunk, so none waits for another. */
void advance_chunk(GpuScan s, uint first_row, inout StateTile h)
{
    uint64_t chunk = chunk_at(s, first_row, h.head);
    mat4 before[LANE_KEYS / 4] = h.state;
    UNROLLED(i, LANE_KEYS / 4)
        h.state[i] = decayed(before[i], own_keys(chunk, DECAY, 0, i));
    [[dont_unroll]] for (uint t = 0; t < CHUNK; t++) {
        uint64_t result = values_of(s, s.out_, first_row + t, h.head);
        vec4 v = load_floats(values_of(s, s.in_[GPU_IN_V], first_row + t, h.head), h.quad, s.value_size);
        vec4 recalled = vec4(0), y = vec4(0);
        UNROLLED(i, LANE_KEYS / 4) {
            recalled += before[i] * own_keys(chunk, PROBES, t, i);
            y += before[i] * own_keys(chunk, QUERIES, t, i);
        }
        y = team_sum(y, KEY_LANES);
        if (THREAD % KEY_LANES == 0)
            store_floats(result, h.quad, s.value_size,
                         y + load_floats(result, h.quad, s.value_size));
        if (ERASES)
            recalled = team_sum(recalled, KEY_LANES) +
                       load_floats(recalled_row(s, chunk, t), h.quad, s.value_size);
        UNROLLED(i, LANE_KEYS / 4) {
            h.state[i] += outerProduct(v, own_keys(chunk, KEYS, t, i));
            if (ERASES)
                h.state[i] += outerProduct(recalled, own_keys(chunk, RESTORES, t, i));
        }
    }
}

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    GpuScan s = PARAMS;
    uint strip = take(index, divide_up(s.value_size, 4 * STRIP)), head = take(index, s.heads);
    GpuSpan span = Spans(s.rows.spans).at[index];
    if (push.first >= span.n_rows)
        return;
    uint row = span.first_row + push.first;
    uint end = span.first_row + min(span.n_rows, push.first + push.count);

    StateTile h = load_state(s, span.slot, head, strip);
    for (; CHUNKED && row + CHUNK <= end; row += CHUNK)
        advance_chunk(s, row, h);
    for (; row < end; row++)
        advance(s, row, h);
    store_state(s, span.slot, h);
}
