/* Before a GEMM on bytes or on halves: narrows each input once, for all tiles. */
#version 450
#include "base.glsl"
#include "product.glsl"
#include "packed.glsl"
#include "team.glsl"

PARAMETERS(GpuGemm)

#if INT8_DOT
void pack(WordQuads to, uint64_t from, uint columns)
{
    for (uint i = THREAD; i < columns / GROUP; i += THREADS) {
        vec4 x[GROUP / 4];
        UNROLLED(quad, GROUP / 4)
            x[quad] = load_floats(from, i * (GROUP / 4) + quad, columns);
        Bytes b = to_bytes(x);
        to.at[3 * i] = b.codes[0];
        to.at[3 * i + 1] = b.codes[1];
        to.at[3 * i + 2] = floatBitsToUint(vec4(b.scale_and_sums, 0));
    }
}
#else
/* Squared ReLU can pass the range of a half, so each input is scaled to fit. */
void pack(WordQuads to, uint64_t from, uint columns)
{
    float peak = 1e-30;
    for (uint quad = THREAD; 4 * quad < columns; quad += THREADS)
        peak = max(peak, largest(abs(load_floats(from, quad, columns))));
    float scale = team_max(peak, THREADS) / 1024;
    uint n_quads = divide_up(columns, GROUP) * (PACKED_HALVES / 16);
    for (uint i = THREAD; i < n_quads; i += THREADS)
        to.at[i] = uvec4(pack_halves(load_floats(from, 2 * i, columns) / scale),
                         pack_halves(load_floats(from, 2 * i + 1, columns) / scale));
    if (THREAD == 0)
        to.at[n_quads] = uvec4(floatBitsToUint(scale));
}
#endif

void main()
{
    uint token = WORKGROUP_INDEX;
    if (token >= push.n_groups)
        return;
    GpuProduct p = PARAMS.product;
    uint part = take(token, inputs_per_token(p));
    pack(packed_input(p, token, part), input_of(p, token, part), p.matrix.columns);
}
