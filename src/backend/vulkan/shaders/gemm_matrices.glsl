/* A GEMM's tile on cooperative matrices: halves multiplied, and summed in F32. Each subgroup takes
 * the rows that its own threads unpack, against all inputs. */

layout(constant_id = CONSTANT_B) const uint M = 16; /* Inputs. */
layout(constant_id = CONSTANT_C) const uint N = 16; /* Matrix rows. */
layout(constant_id = CONSTANT_D) const uint K = 16; /* Columns. */

#define Inputs coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

const uint DOWN = PAIRS / M, ACROSS = SUBGROUP_SIZE / N;

const uint PITCH = 5; /* Quads: four of halves, and one that spreads rows over the banks. */
shared uvec4 weights[WORKGROUP * PITCH], inputs[PAIRS * PITCH];
shared float results[M * WORKGROUP];

void stage(Task task, uint group)
{
    GpuMatrix matrix = task.product.matrix;
    if (is(matrix.type, TYPE_F16)) {
        UNROLLED(i, 4) {
            uvec4 eight = uvec4(0);
            if (group * GROUP + 8 * i < matrix.columns)
                eight = WordQuads(task.own_row).at[4 * group + i];
            weights[THREAD * PITCH + i] = eight;
        }
    } else {
        vec4 w[GROUP / 4];
        load_weights(matrix, task.own_row, group, w);
        UNROLLED(i, 4) {
            f16vec4 low = f16vec4(w[2 * i]), high = f16vec4(w[2 * i + 1]);
            weights[THREAD * PITCH + i] = uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw),
                                                packFloat2x16(high.xy), packFloat2x16(high.zw));
        }
    }
    for (uint i = THREAD; i < PAIRS * 4; i += WORKGROUP) {
        uvec2 pair = pairs[i / 4];
        inputs[i / 4 * PITCH + i % 4] =
            packed_input(task.product, pair.x, pair.y).at[4 * group + i % 4];
    }
}

void multiply(Task task)
{
    uint first_row = gl_SubgroupID * SUBGROUP_SIZE;
    uint n_groups = divide_up(task.product.matrix.columns, GROUP);
    Sums sums[DOWN * ACROSS];
    UNROLLED(i, DOWN * ACROSS)
        sums[i] = Sums(0);
    for (uint group = 0; group < n_groups; group++) {
        barrier();
        stage(task, group);
        barrier();
        UNROLLED(k, GROUP / K) {
            Weights w[ACROSS];
            UNROLLED(n, ACROSS)
                coopMatLoad(w[n], weights, (first_row + n * N) * PITCH + k * K / 8, PITCH,
                            gl_CooperativeMatrixLayoutColumnMajor);
            UNROLLED(m, DOWN) {
                Inputs x;
                coopMatLoad(x, inputs, m * M * PITCH + k * K / 8, PITCH,
                            gl_CooperativeMatrixLayoutRowMajor);
                UNROLLED(n, ACROSS)
                    sums[m * ACROSS + n] = coopMatMulAdd(x, w[n], sums[m * ACROSS + n]);
            }
        }
    }
    UNROLLED(m, DOWN) {
        barrier();
        UNROLLED(n, ACROSS)
            coopMatStore(sums[m * ACROSS + n], results, first_row + n * N, WORKGROUP,
                         gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        [[dont_unroll]] for (uint i = 0; i < M; i++) {
            uvec2 pair = pairs[m * M + i];
            uint scale = packed_input(task.product, pair.x, pair.y).at[4 * n_groups].x;
            finish_pair(task, m * M + i, THREAD,
                        uintBitsToFloat(scale) * results[i * WORKGROUP + THREAD]);
        }
    }
}
