/* A GEMM's inputs in scratch memory, as pack.comp leaves them: for each distinct input, its groups
 * of PACKED_BYTES or PACKED_HALVES, and after halves a quad that begins with their scale. */

uint inputs_per_token(GpuProduct p)
{
    return p.in_step != 0 ? p.parts : 1;
}

WordQuads packed_input(GpuProduct p, uint token, uint part)
{
    uint n_groups = divide_up(p.matrix.columns, GROUP);
    uint bytes = INT8_DOT != 0 ? n_groups * PACKED_BYTES : n_groups * PACKED_HALVES + 16;
    uint index = token * inputs_per_token(p) + (p.in_step != 0 ? part : 0);
    return WordQuads(push.scratch + uint64_t(index) * bytes);
}
