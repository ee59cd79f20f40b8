/* A GEMM's tile in registers. Threads stand 16 wide and 8 deep, and each takes every 16th row and
 * every 8th input. */

const uint OWN_ROWS = WORKGROUP / 16, OWN_PAIRS = PAIRS / 8;

/* Quads from one row to the next. It is odd, so that neighbouring rows are on different banks. */
const uint PITCH = INT8_DOT != 0 ? 3 : 9;
shared uvec4 weights[WORKGROUP * PITCH], inputs[PAIRS * PITCH];
float sums[OWN_PAIRS * OWN_ROWS];

uint own_row(uint i)
{
    return THREAD % 16 + 16 * i;
}

uint own_pair(uint j)
{
    return THREAD / 16 + 8 * j;
}

#if INT8_DOT
void stage(Task task, uint group)
{
    WeightBytes w = to_bytes(load_group(task.product.matrix, task.own_row, group));
    weights[THREAD * PITCH] = w.codes[0];
    weights[THREAD * PITCH + 1] = w.codes[1];
    weights[THREAD * PITCH + 2] = floatBitsToUint(w.scales_and_mins);
    for (uint i = THREAD; i < PAIRS * PITCH; i += WORKGROUP) {
        uvec2 pair = pairs[i / PITCH];
        inputs[i] = packed_input(task.product, pair.x, pair.y).at[PITCH * group + i % PITCH];
    }
}

void accumulate()
{
    WeightBytes w[OWN_ROWS];
    UNROLLED(i, OWN_ROWS) {
        uint at = own_row(i) * PITCH;
        w[i] = WeightBytes(uvec4[2](weights[at], weights[at + 1]),
                           uintBitsToFloat(weights[at + 2]));
    }
    UNROLLED(j, OWN_PAIRS) {
        uint at = own_pair(j) * PITCH;
        Bytes x = Bytes(uvec4[2](inputs[at], inputs[at + 1]), uintBitsToFloat(inputs[at + 2].xyz));
        UNROLLED(i, OWN_ROWS)
            sums[j * OWN_ROWS + i] += dot_group(w[i], x);
    }
}
#else
void stage(Task task, uint group)
{
    GpuMatrix matrix = task.product.matrix;
    vec4 w[GROUP / 4];
    load_weights(matrix, task.own_row, group, w);
    UNROLLED(quad, GROUP / 4)
        weights[THREAD * PITCH + quad] = floatBitsToUint(w[quad]);
    UNROLLED(i, PAIRS / 16) {
        uint pair = THREAD / 8 + 16 * i, quad = THREAD % 8;
        uint64_t row = input_of(task.product, pairs[pair].x, pairs[pair].y);
        inputs[pair * PITCH + quad] =
            floatBitsToUint(load_floats(row, group * (GROUP / 4) + quad, matrix.columns));
    }
}

void accumulate()
{
    [[dont_unroll]] for (uint quad = 0; quad < GROUP / 4; quad++) {
        vec4 w[OWN_ROWS];
        UNROLLED(i, OWN_ROWS)
            w[i] = uintBitsToFloat(weights[own_row(i) * PITCH + quad]);
        UNROLLED(j, OWN_PAIRS) {
            vec4 x = uintBitsToFloat(inputs[own_pair(j) * PITCH + quad]);
            UNROLLED(i, OWN_ROWS)
                UNROLLED(c, 4)
                    sums[j * OWN_ROWS + i] = fma(w[i][c], x[c], sums[j * OWN_ROWS + i]);
        }
    }
}
#endif

void multiply(Task task)
{
    UNROLLED(j, OWN_PAIRS)
        UNROLLED(i, OWN_ROWS)
            sums[j * OWN_ROWS + i] = 0;
    for (uint group = 0; group * GROUP < task.product.matrix.columns; group++) {
        barrier();
        stage(task, group);
        barrier();
        accumulate();
    }
    /* One copy of the epilogue serves all sums. Selection keeps them in registers meanwhile. */
    [[dont_unroll]] for (uint j = 0; j < OWN_PAIRS; j++) {
        [[dont_unroll]] for (uint i = 0; i < OWN_ROWS; i++) {
            float sum = 0;
            UNROLLED(other, OWN_ROWS)
                sum = other == i ? sums[other] : sum;
            finish_pair(task, own_pair(j), own_row(i), sum);
        }
        UNROLLED(later, OWN_PAIRS - 1)
            UNROLLED(i, OWN_ROWS)
                sums[later * OWN_ROWS + i] = sums[(later + 1) * OWN_ROWS + i];
    }
}
