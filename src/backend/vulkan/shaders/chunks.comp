/* The part of GPU_SCAN_CHUNKED that needs no state, for all chunks and heads at once.
 *
 * Decay between two tokens is a running product, never a quotient of two from the chunk's start. So
 * nothing overflows or cancels, however strong it is. The triangular system is solved by forward
 * substitution, which stays accurate when tokens repeat. */
#version 450
#define SHARING coherent
#include "base.glsl"
#include "team.glsl"
#include "recurrence.glsl"
#include "chunk.glsl"

PARAMETERS(GpuScan)

const uint LANES = WORKGROUP / CHUNK; /* A team to each token. */

shared vec4 decays[WORKGROUP], keys[WORKGROUP], restores[WORKGROUP];

/* At [t][s], what token s wrote as token t finds it: probe . restore, probe . k, r . restore and
 * r . k, each under the decay between them. */
shared vec4 overlaps[CHUNK][CHUNK];

void find_overlaps(GpuScan scan, uint64_t chunk, uint first_row, uint head)
{
    uint t = THREAD / LANES, lane = THREAD % LANES;
    vec4 sums[CHUNK];
    UNROLLED(s, CHUNK)
        sums[s] = vec4(0);
    for (uint first = 0; first < KEY_PITCH / 4; first += LANES) {
        uint quad = first + lane;
        Terms own = load_terms(scan, first_row + t, head, quad);
        barrier();
        decays[THREAD] = own.w;
        keys[THREAD] = own.k;
        restores[THREAD] = own.restore;
        barrier();
        vec4 to_end = vec4(1);
        UNROLLED(back, CHUNK) {
            uint s = CHUNK - 1 - back, at = s * LANES + lane;
            vec4 w = decays[at], k = keys[at], restore = restores[at];
            bool probed = ERASES && s < t, read = READS_FIRST ? s < t : s <= t;
            vec4 found = vec4(dot(own.probe, restore), dot(own.probe, k), dot(own.r, restore),
                              dot(own.r, k));
            sums[s] += mix(vec4(0), found, bvec4(probed, probed, ERASES && read, read));
            own.probe *= probed ? w : vec4(1);
            own.r *= read ? w : vec4(1);
            to_end *= s > t ? w : vec4(1);
        }
        if (quad < KEY_PITCH / 4) {
            FloatQuads(keyed_row(chunk, PROBES, t)).at[quad] = own.probe;
            FloatQuads(keyed_row(chunk, QUERIES, t)).at[quad] = own.r;
            FloatQuads(keyed_row(chunk, RESTORES, t)).at[quad] = own.restore * to_end;
            FloatQuads(keyed_row(chunk, KEYS, t)).at[quad] = own.k * to_end;
            if (t == 0)
                FloatQuads(keyed_row(chunk, DECAY, 0)).at[quad] = own.w * to_end;
        }
    }
    [[dont_unroll]] for (uint s = 0; s < CHUNK; s++) {
        vec4 sum = team_sum(sums[0], LANES);
        if (lane == 0)
            overlaps[t][s] = sum;
        UNROLLED(later, CHUNK - 1) /* A computed index would move the array out of registers. */
            sums[later] = sums[later + 1];
    }
}

/* One column, of keys or of values: adds to what each token recalls and reads its share of what the
 * earlier ones wrote. A column of keys starts from the probes and queries, and has no v. */
void substitute(Floats recalled, uint recalled_pitch, Floats read, uint read_pitch, uint64_t values)
{
    vec2 sums[CHUNK];
    UNROLLED(t, CHUNK) {
        sums[t] = vec2(0);
        if (values == 0)
            sums[t] = vec2(recalled.at[t * recalled_pitch], read.at[t * read_pitch]);
    }
    /* Each round ends token s, and moves the rest up. */
    [[dont_unroll]] for (uint s = 0; s < CHUNK; s++) {
        vec2 wrote = vec2(sums[0].x, values != 0 ? Floats(values).at[s * read_pitch] : 0);
        recalled.at[s * recalled_pitch] = wrote.x;
        read.at[s * read_pitch] = sums[0].y + dot(overlaps[s][s].zw, wrote);
        UNROLLED(i, CHUNK - 1) {
            vec4 overlap = overlaps[min(s + i + 1, CHUNK - 1)][s];
            sums[i] = sums[i + 1] + vec2(dot(overlap.xy, wrote), dot(overlap.zw, wrote));
        }
    }
}

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    GpuScan s = PARAMS;
    uint head = take(index, s.heads);
    GpuSpan span = Spans(s.rows.spans).at[Rows(s.rows.rows).at[(index + 1) * CHUNK - 1].span];
    uint first_row = index * CHUNK + span.first_row % CHUNK;
    if (first_row + CHUNK > span.first_row + span.n_rows)
        return;

    uint64_t chunk = chunk_at(s, first_row, head);
    find_overlaps(s, chunk, first_row, head);
    meet();
    uint n_keys = ERASES ? s.key_size : 0;
    for (uint i = THREAD; i < n_keys + s.value_size; i += WORKGROUP) {
        bool is_key = i < n_keys;
        uint offset = 4 * (is_key ? i : i - n_keys);
        uint64_t recalled = is_key ? keyed_row(chunk, PROBES, 0) : recalled_row(s, chunk, 0);
        uint64_t read =
            is_key ? keyed_row(chunk, QUERIES, 0) : values_of(s, s.out_, first_row, head);
        substitute(Floats(recalled + offset), is_key ? KEY_PITCH : value_pitch(s),
                   Floats(read + offset), is_key ? KEY_PITCH : s.heads * s.value_size,
                   is_key ? 0 : values_of(s, s.in_[GPU_IN_V], first_row, head) + offset);
    }
}
