/* Products across the lanes of float panels, which let one latent cache serve as keys and as
 * values. Each result is summed in its lanes and then once across them, whatever the tile. */

enum { ACROSS_COLUMNS = 3, ACROSS_TOKENS = 3 };
enum { WIDE_COLUMNS = 4, WIDE_TOKENS = FLOAT_TOKENS > 6 ? 6 : 3 };

INLINE void across_tile(const Across *a, PanelFormat format, size_t column, size_t token,
                        int columns, int tokens)
{
    Floats sums[ACROSS_TOKENS][ACROSS_COLUMNS] = {{{0}}}, weights[ACROSS_COLUMNS];
    const uint8_t *panel = a->panels + panel_bytes(format, column);
    const float *x = row_of(a->x, token);
    for (size_t p = 0; p < a->n_panels; p++, panel += a->panel_stride, x += PANEL_ROWS) {
        if (token == 0)
            prefetch(panel, panel_bytes(format, 2 * ACROSS_COLUMNS), panel_bytes(format, columns));
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            UNROLL
            for (int j = 0; j < columns; j++)
                weights[j] = load_weights(format, panel + panel_bytes(format, j), v);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                Floats factors = load(x + t * a->x.stride + v * LANES);
                KEEP_IN_REGISTER(factors);
                UNROLL
                for (int j = 0; j < columns; j++)
                    sums[t][j] = multiply_add(weights[j], factors, sums[t][j]);
            }
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int j = 0; j < columns; j++)
            row_of(a->out, token + t)[column + j] = sum_lanes(sums[t][j]);
    }
}

INLINE void across_columns(const Across *a, PanelFormat format, size_t column, int columns)
{
    size_t token = 0;
    for (; token + ACROSS_TOKENS <= a->n_tokens; token += ACROSS_TOKENS)
        across_tile(a, format, column, token, columns, ACROSS_TOKENS);
    for (; token + 2 <= a->n_tokens; token += 2)
        across_tile(a, format, column, token, columns, 2);
    if (token < a->n_tokens)
        across_tile(a, format, column, token, columns, 1);
}

#ifndef OWN_SUM_OF_FOUR
INLINE void sum_lanes_of_four(float *out, const Floats x[4])
{
    UNROLL
    for (int i = 0; i < 4; i++)
        out[i] = sum_lanes(x[i]);
}
#endif

/* WIDE_COLUMNS that are laid out as [vectors][columns], times some tokens. */
INLINE void widened_tile(const Across *a, const Floats *weights, size_t column, size_t token,
                         int tokens)
{
    Floats sums[WIDE_TOKENS][WIDE_COLUMNS] = {{{0}}}, factors[WIDE_TOKENS];
    const float *x = row_of(a->x, token), *end = x + a->n_panels * PANEL_ROWS;
    for (size_t stride = a->x.stride; x < end; x += LANES, weights += WIDE_COLUMNS) {
        UNROLL
        for (int t = 0; t < tokens; t++)
            factors[t] = load(x + t * stride);
        UNROLL
        for (int j = 0; j < WIDE_COLUMNS; j++) {
            Floats own = weights[j];
            KEEP_IN_REGISTER(own);
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][j] = multiply_add(own, factors[t], sums[t][j]);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        sum_lanes_of_four(row_of(a->out, token + t) + column, sums[t]);
}

/* ACROSS_ROOM_COLUMNS of F32 in `room`, times every token. */
static void multiply_widened(const Across *a, size_t column)
{
    size_t n_vectors = a->n_panels * PANEL_VECTORS;
    for (size_t token = 0, count; token < a->n_tokens; token += count) {
        size_t left = a->n_tokens - token;
        count = left >= WIDE_TOKENS ? WIDE_TOKENS : left >= 2 ? 2 : 1;
        for (size_t j = 0; j < ACROSS_ROOM_COLUMNS; j += WIDE_COLUMNS) {
            const Floats *weights = (const Floats *)a->room + j * n_vectors;
            if (count == WIDE_TOKENS)
                widened_tile(a, weights, column + j, token, WIDE_TOKENS);
            else if (count == 2)
                widened_tile(a, weights, column + j, token, 2);
            else
                widened_tile(a, weights, column + j, token, 1);
        }
    }
}

INLINE void widen_columns(const Across *a, PanelFormat format, size_t column)
{
    Floats *out = (Floats *)a->room;
    ROLLED
    for (size_t end = column + ACROSS_ROOM_COLUMNS; column < end; column += WIDE_COLUMNS) {
        const uint8_t *panel = a->panels + panel_bytes(format, column);
        for (size_t p = 0; p < a->n_panels; p++, panel += a->panel_stride) {
            prefetch(panel, panel_bytes(format, ACROSS_ROOM_COLUMNS),
                     panel_bytes(format, WIDE_COLUMNS));
            UNROLL_GROUPS
            for (int v = 0; v < PANEL_VECTORS; v++) {
                UNROLL
                for (int j = 0; j < WIDE_COLUMNS; j++)
                    *out++ = load_weights(format, panel + panel_bytes(format, j), v);
            }
        }
    }
}

/* Widening takes the ports that multiply, so for many tokens it is done once, into the L1 cache. */
INLINE void multiply_across(const Across *a, PanelFormat format)
{
    size_t column = 0;
    for (; a->n_tokens > DIRECT_TOKENS && column + ACROSS_ROOM_COLUMNS <= a->columns;
         column += ACROSS_ROOM_COLUMNS) {
        widen_columns(a, format, column);
        multiply_widened(a, column);
    }
    for (; column + ACROSS_COLUMNS <= a->columns; column += ACROSS_COLUMNS)
        across_columns(a, format, column, ACROSS_COLUMNS);
    for (; column < a->columns; column++)
        across_columns(a, format, column, 1);
}
