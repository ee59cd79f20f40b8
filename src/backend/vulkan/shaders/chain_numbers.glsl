/* The ops of a chain in which each thread works alone. */

float x(uint i)
{
    return own_row(s.in_[0], s.width).at[i];
}

float second_operand(uint i)
{
    return s.in_[1] != 0 ? own_row(s.in_[1], s.width).at[i] : Floats(s.vector[0]).at[i];
}

Floats window_row(uint j)
{
    return Floats(place(span.slot, j, s.width, s.slot));
}

/* The input `back` rows ago, from the batch or from the slot's window of `n`. */
float earlier(uint back, uint n, uint i)
{
    uint t = row_index - span.first_row;
    Floats from = back <= t ? Floats(place(s.in_[0], row_index - back, s.width, 0))
                            : window_row(n + t - back);
    return from.at[i];
}

void keep()
{
    if (row_index + 1 != span.first_row + span.n_rows)
        return;
    for (uint i = first + THREAD; i < end; i += THREADS)
        for (uint j = 0; j < s.count; j++)
            window_row(j).at[i] = earlier(s.count - 1 - j, s.count, i);
}

void journal()
{
    uint t = row_index - span.first_row;
    for (uint i = first + THREAD; i < end && t < span.n_journaled; i += THREADS)
        Floats(place(span.journal, t, s.count, s.slot)).at[i] = x(i);
}

/* Of `turns` / 2^32 of a circle. Built-in cos() need be right to only 11 bits. */
float cosine(uint turns)
{
    uint quadrant = turns + (1u << 29) >> 30;
    float a = float(int(turns - (quadrant << 30))) * (3.14159265358979 / 2147483648.0), q = a * a;
    float even = 1 - q / 2 * (1 - q / 12 * (1 - q / 30 * (1 - q / 56 * (1 - q / 90))));
    float odd = a * (1 - q / 6 * (1 - q / 20 * (1 - q / 42 * (1 - q / 72))));
    return quadrant == 0 ? even : quadrant == 1 ? -odd : quadrant == 2 ? -even : odd;
}

float angle(uint i)
{
    uint pairs = s.width / 2;
    uint64_t position = uint64_t(row.position) - uint64_t(s.first);
    uint turns = uint(Addresses(s.vector[0]).at[i % pairs] * position >> 32);
    return s.scalar * cosine(i < pairs ? turns : turns - (1u << 30));
}

float rope(uint i)
{
    uint j = i % (s.width / s.heads), pairs = s.count;
    if (j >= 2 * pairs)
        return x(i);
    Floats angles = own_row(s.in_[1], 2 * pairs);
    return x(i) * angles.at[j % pairs] +
           (j < pairs ? -x(i + pairs) : x(i - pairs)) * angles.at[pairs + j % pairs];
}

/* The inverse of tiled_head(), since a slice is given by its results. */
float untiled(uint i)
{
    uint size = s.width / s.heads, head = i / size;
    return x((head % s.count * (s.heads / s.count) + head / s.count) * size + i % size);
}

float combined(uint i)
{
    float sum = 0;
    for (uint part = 0; part < s.count; part++)
        sum += own_row(s.in_[1], s.count).at[part] *
               own_row(s.in_[0], s.count * s.width).at[part * s.width + i];
    return sum;
}

float sum_of_parts(uint i)
{
    float sum = 0;
    for (uint part = 0; part < s.count; part++)
        sum += own_row(s.in_[0], s.count * s.width).at[part * s.width + i];
    return sum;
}

float merged(uint i)
{
    uint size = s.width / s.heads, first_split = (row_index * s.heads + i / size) * s.count;
    Floats weights = Floats(place(s.in_[1], first_split, 2, 0));
    Floats sums = Floats(place(s.in_[0], first_split, size, i % size));
    float highest = LOWEST;
    vec2 sum = vec2(0);
    for (uint split = 0; split < s.count; split++) {
        vec2 weight = vec2(weights.at[2 * split], weights.at[2 * split + 1]);
        if (weight.y == 0)
            continue;
        float raised = max(highest, weight.x);
        sum = sum * exp(highest - raised) +
              vec2(sums.at[split * size], weight.y) * exp(weight.x - raised);
        highest = raised;
    }
    return sum.y == 0 ? 0 : sum.x / sum.y;
}

float shifted(uint i)
{
    float before = earlier(1, 1, i);
    if (s.vector[0] == 0)
        return before;
    return blended(x(i).xxxx, before.xxxx, Floats(s.vector[0]).at[i].xxxx).x;
}

float convolved(uint i)
{
    float sum = s.vector[1] != 0 ? Floats(s.vector[1]).at[i] : 0;
    for (uint j = 0; j * s.first <= s.count; j++)
        sum += Floats(s.vector[0]).at[j * s.width + i] * earlier(s.count - j * s.first, s.count, i);
    return activate(s.activation, sum);
}

float number(uint i)
{
    if (op_is(GPU_OP_SELECT))
        return Floats(place(s.in_[0], row.source, s.width, 0)).at[i];
    if (op_is(GPU_OP_ACTIVATE))
        return activate(s.activation, x(i));
    if (op_is(GPU_OP_ADD))
        return x(i) + second_operand(i);
    if (op_is(GPU_OP_MULTIPLY))
        return x(i) * second_operand(i);
    if (op_is(GPU_OP_LERP))
        return blended(x(i).xxxx, second_operand(i).xxxx, own_row(s.in_[2], s.width).at[i].xxxx).x;
    if (op_is(GPU_OP_GATHER))
        return Floats(s.vector[0]).at[uint(x(i))];
    if (op_is(GPU_OP_TIMES))
        return x(i) * s.scalar;
    if (op_is(GPU_OP_SCALE_HEADS))
        return x(i) * own_row(s.in_[1], s.heads).at[i / (s.width / s.heads)];
    if (op_is(GPU_OP_SLICE))
        return own_row(s.in_[0], s.slot).at[s.first + i % s.count];
    if (op_is(GPU_OP_SUM_PARTS))
        return sum_of_parts(i);
    if (op_is(GPU_OP_TILE_HEADS))
        return untiled(i);
    if (op_is(GPU_OP_COMBINE))
        return combined(i);
    if (op_is(GPU_OP_ANGLES))
        return angle(i);
    if (op_is(GPU_OP_ROPE))
        return rope(i);
    if (op_is(GPU_OP_MERGE))
        return merged(i);
    if (op_is(GPU_OP_SHIFT))
        return shifted(i);
    return op_is(GPU_OP_CONVOLVE) ? convolved(i) : 0;
}

void each_number()
{
    for (uint i = first + THREAD; i < end; i += THREADS)
        own_row(s.out_[0], s.width).at[i] = number(i);
}
