/* GPU_GEMV. A workgroup takes some rows of one product. It norms, mixes and perhaps quantises a
 * stretch of the inputs into shared memory, and each of its teams then streams four matrix rows
 * past them. */
#version 450
#include "base.glsl"
#include "product.glsl"
#include "team.glsl"

PARAMETERS(GpuGemv)
layout(constant_id = CONSTANT_A) const uint TOKENS = 1; /* A power of two. */
layout(constant_id = CONSTANT_B) const bool FOLDS = false; /* Some input has a norm or a mix. */
layout(constant_id = CONSTANT_C) const bool KEEPS = false;

const uint STRETCH = GEMV_STAGED / TOKENS; /* Columns. */

/* A spare quad after each group keeps neighbouring lanes on different banks. */
shared uvec4 staged[GEMV_STAGED / GROUP * 9];
shared vec2 norms[TOKENS];

uint staged_at(uint token, uint quad)
{
    uint at = token * (STRETCH / 4) + quad;
    return at + at / 8;
}

vec4 staged_floats(uint token, uint quad)
{
    return uintBitsToFloat(staged[staged_at(token, quad)]);
}

vec2 norm_of_row(GpuInput from, uint token)
{
    return norm_of(Floats(place(from.x, token, from.width, 0)), from.width,
                   from.norm == GPU_NORM_LAYER, from.epsilon, THREADS);
}

vec4 normed(GpuInput from, vec4 x, uint quad, vec2 norm)
{
    return normalised(x, norm, load_floats(from.gain, quad, from.width),
                      load_floats(from.bias, quad, from.bias != 0 ? from.width : 0));
}

uint64_t shifted_row(GpuInput from, uint token)
{
    return Spans(PARAMS.rows.spans).at[token].slot + 4 * from.slot;
}

void keep(uint token)
{
    GpuInput from = PARAMS.keep;
    vec2 norm = from.norm != GPU_NORM_NONE ? norm_of_row(from, token) : vec2(0, 1);
    for (uint quad = THREAD; 4 * quad < from.width; quad += THREADS) {
        vec4 x = load_floats(place(from.x, token, from.width, 0), quad, from.width);
        if (from.norm != GPU_NORM_NONE)
            x = normed(from, x, quad, norm);
        store_floats(shifted_row(from, token), quad, from.width, x);
    }
}

struct Task {
    GpuProduct product;
    uint part, first_token, n_tokens, lanes;
    uint64_t rows[GEMV_TEAM_ROWS];
};

void stage(Task task, uint first_column, uint n_groups)
{
    GpuInput from = task.product.input_;
    for (uint t = 0; t < task.n_tokens; t++) {
        uint token = task.first_token + t;
        uint64_t row = input_of(task.product, token, task.part);
        uint64_t before = FOLDS && from.mix != 0 ? shifted_row(from, token) : 0;
        for (uint i = THREAD; i < n_groups * (GROUP / 4); i += THREADS) {
            uint quad = first_column / 4 + i;
            vec4 x = load_floats(row, quad, task.product.matrix.columns);
            if (FOLDS && from.norm != GPU_NORM_NONE)
                x = normed(from, x, quad, norms[t]);
            if (before != 0)
                x = blended(x, load_floats(before, quad, from.width),
                            load_floats(from.mix, quad, from.width));
            staged[staged_at(t, i)] = floatBitsToUint(x);
        }
    }
}

void multiply_floats(Task task, uint first_column, uint n_columns, inout vec4 sums[TOKENS])
{
    GpuMatrix matrix = task.product.matrix;
    for (uint i = THREAD % task.lanes; 8 * i < n_columns; i += task.lanes) {
        mat2x4 w[GEMV_TEAM_ROWS];
        UNROLLED(r, GEMV_TEAM_ROWS)
            w[r] = load_eight(matrix, task.rows[r], first_column / 8 + i);
        UNROLLED(t, TOKENS) {
            vec4 low = staged_floats(t, 2 * i), high = staged_floats(t, 2 * i + 1);
            UNROLLED(r, GEMV_TEAM_ROWS)
                sums[t][r] += dot(w[r][0], low) + dot(w[r][1], high);
        }
    }
}

#if INT8_DOT
/* Each group's bytes take the place of its floats. */
void quantise_staged(Task task, uint n_groups)
{
    for (uint i = THREAD; i < task.n_tokens * n_groups; i += THREADS) {
        uint at = staged_at(i / n_groups, i % n_groups * (GROUP / 4));
        vec4 x[GROUP / 4];
        UNROLLED(quad, GROUP / 4)
            x[quad] = uintBitsToFloat(staged[at + quad]);
        Bytes b = to_bytes(x);
        staged[at] = b.codes[0];
        staged[at + 1] = b.codes[1];
        staged[at + 2].xyz = floatBitsToUint(b.scale_and_sums);
    }
    barrier();
}

void add_groups(Group w[GEMV_TEAM_ROWS], uint index, inout vec4 sums[TOKENS])
{
    UNROLLED(t, TOKENS) {
        uint at = staged_at(t, index * (GROUP / 4));
        Bytes x = Bytes(uvec4[2](staged[at], staged[at + 1]), uintBitsToFloat(staged[at + 2].xyz));
        UNROLLED(r, GEMV_TEAM_ROWS)
            sums[t][r] += dot_group(to_bytes(w[r]), x);
    }
}
#else
void add_groups(Group w[GEMV_TEAM_ROWS], uint index, inout vec4 sums[TOKENS])
{
    UNROLLED(quad, GROUP / 4) {
        mat4 weights;
        UNROLLED(r, GEMV_TEAM_ROWS)
            weights[r] = group_quad(w[r], quad);
        UNROLLED(t, TOKENS)
            sums[t] += staged_floats(t, index * (GROUP / 4) + quad) * weights;
    }
}
#endif

void multiply_blocks(Task task, uint first_column, uint n_groups, inout vec4 sums[TOKENS])
{
#if INT8_DOT
    quantise_staged(task, n_groups);
#endif
    for (uint i = THREAD % task.lanes; i < n_groups; i += task.lanes) {
        Group w[GEMV_TEAM_ROWS];
        UNROLLED(r, GEMV_TEAM_ROWS)
            w[r] = load_group(task.product.matrix, task.rows[r], first_column / GROUP + i);
        add_groups(w, i, sums);
    }
}

/* Sums past task.n_tokens come from whatever shared memory held, and are dropped. */
void multiply(Task task, out vec4 sums[TOKENS])
{
    GpuProduct p = task.product;
    if (FOLDS && p.input_.norm != GPU_NORM_NONE) {
        for (uint t = 0; t < task.n_tokens; t++) {
            vec2 norm = norm_of_row(p.input_, task.first_token + t);
            if (THREAD == 0)
                norms[t] = norm;
        }
    }
    UNROLLED(t, TOKENS)
        sums[t] = vec4(0);
    for (uint first = 0; first < p.matrix.columns; first += STRETCH) {
        uint n_columns = min(STRETCH, p.matrix.columns - first);
        barrier();
        stage(task, first, divide_up(n_columns, GROUP));
        barrier();
        if (is_block(p.matrix.type))
            multiply_blocks(task, first, n_columns / GROUP, sums);
        else if (is_float(p.matrix.type))
            multiply_floats(task, first, n_columns, sums);
    }
}

void main()
{
    uint index = WORKGROUP_INDEX, which = 0, n_products = PARAMS.n_products;
    if (index >= push.n_groups)
        return;
    while (which < n_products && index >= push.ends[which])
        which++;
    index -= which > 0 ? push.ends[which - 1] : 0;
    if (KEEPS && which == n_products) {
        keep(index);
        return;
    }

    Task task;
    GpuProduct p = task.product = PARAMS.products[which];
    task.lanes = push.lanes[which];
    uint group_rows = THREADS / task.lanes * GEMV_TEAM_ROWS;
    uint first_row = take(index, divide_up(p.matrix.rows, group_rows)) * group_rows +
                     THREAD / task.lanes * GEMV_TEAM_ROWS;
    uint entry = task.part = take(index, p.parts);
    task.first_token = index;
    task.n_tokens = p.chosen != 0 ? 1 : PARAMS.rows.n_rows;
    if (p.chosen != 0)
        entry = min(uint(Floats(p.chosen).at[index * p.parts + task.part]), p.entries - 1);
    UNROLLED(r, GEMV_TEAM_ROWS)
        task.rows[r] = matrix_row(p.matrix, entry, min(first_row + r, p.matrix.rows - 1));

    vec4 sums[TOKENS];
    multiply(task, sums);
    for (uint t = 0; t < task.n_tokens; t++) {
        vec4 own = sums[0];
        UNROLLED(other, TOKENS) /* A computed index would move the array out of registers. */
            own = other == t ? sums[other] : own;
        own = team_sum(own, task.lanes);
        for (uint r = THREAD % task.lanes; r < GEMV_TEAM_ROWS; r += task.lanes)
            if (first_row + r < p.matrix.rows)
                finish(p, task.first_token + t, task.part, first_row + r, own[r]);
    }
}
