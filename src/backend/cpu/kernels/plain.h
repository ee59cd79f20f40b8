/* Products with plain matrices: rows of floats that are not packed into panels. The backward pass
 * uses them on recurrent states and on the KV cache. */

enum { DOT_ROWS = 4, STRIP_VECTORS = 8 };

INLINE void dot_some_rows(float *out, Plain a, const float *b, size_t b_stride, int rows)
{
    Floats sums[DOT_ROWS] = {{0}};
    size_t i = 0;
    for (; i + LANES <= a.columns; i += LANES) {
        UNROLL
        for (int j = 0; j < rows; j++)
            sums[j] =
                multiply_add(load(a.data + j * a.stride + i), load(b + j * b_stride + i), sums[j]);
    }
    UNROLL
    for (int j = 0; j < rows; j++) {
        if (i < a.columns)
            sums[j] = multiply_add(load_tail(a.data + j * a.stride + i, a.columns - i),
                                   load_tail(b + j * b_stride + i, a.columns - i), sums[j]);
        out[j] = sum_lanes(sums[j]);
    }
}

static void dot_rows(float *out, Plain a, const float *b, size_t b_stride)
{
    for (size_t row = 0, count; row < a.rows; row += count) {
        Plain rest = {a.data + row * a.stride, a.rows - row, a.columns, a.stride};
        count = rest.rows >= DOT_ROWS ? DOT_ROWS : 1;
        if (count == DOT_ROWS)
            dot_some_rows(out + row, rest, b + row * b_stride, b_stride, DOT_ROWS);
        else
            dot_some_rows(out + row, rest, b + row * b_stride, b_stride, 1);
    }
}

static void add_rows(float *out, Plain a, const float *factors, size_t factor_stride)
{
    size_t i = 0;
    for (; i + STRIP_VECTORS * LANES <= a.columns; i += STRIP_VECTORS * LANES) {
        Floats sums[STRIP_VECTORS];
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            sums[v] = load(out + i + v * LANES);
        for (size_t row = 0; row < a.rows; row++) {
            Floats factor = splat(factors[row * factor_stride]);
            UNROLL
            for (int v = 0; v < STRIP_VECTORS; v++)
                sums[v] =
                    multiply_add(load(a.data + row * a.stride + i + v * LANES), factor, sums[v]);
        }
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            store(out + i + v * LANES, sums[v]);
    }
    for (; i < a.columns; i += LANES) {
        Floats sum = load_at(out, i, a.columns);
        for (size_t row = 0; row < a.rows; row++)
            sum = multiply_add(load_at(a.data + row * a.stride, i, a.columns),
                               splat(factors[row * factor_stride]), sum);
        store_at(out, i, a.columns, sum);
    }
}

static void add_outer(float *out, Plain a, const float *scales, const float *left,
                      const float *right)
{
    for (size_t row = 0; row < a.rows; row++, a.data += a.stride, out += a.stride) {
        Floats kept = splat(scales ? scales[row] : 1), factor = splat(left[row]);
        size_t i = 0, n = a.columns;
        for (; i + LANES <= n; i += LANES)
            store(out + i, multiply_add(load(right + i), factor, load(a.data + i) * kept));
        if (i < n)
            store_tail(out + i,
                       multiply_add(load_tail(right + i, n - i), factor,
                                    load_tail(a.data + i, n - i) * kept),
                       n - i);
    }
}
