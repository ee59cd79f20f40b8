/* Panels times tokens. The including file defines the register tiles: FLOAT_VECTORS of rows by
 * FLOAT_TOKENS, and INT_VECTORS by INT_TOKENS. A lone token takes the whole panel at once.
 *
 * Formats and shapes are constant arguments of inlined functions, so each use compiles to a loop
 * of its own, with its accumulators in registers. */

enum { MOST_TILE_TOKENS = 8 };

/* Vector `v` of a float panel's column. */
INLINE Floats load_weights(PanelFormat format, const uint8_t *column, int v)
{
    if (format == PANEL_F32)
        return load(column + v * sizeof(Floats));
    const uint8_t *halves = column + v * LANES * sizeof(uint16_t);
    return format == PANEL_F16 ? load_f16(halves) : load_bf16(halves);
}

INLINE Floats load_scales(PanelFormat format, const uint8_t *block, int v)
{
    return load_weights(format >= PANEL_BYTES ? PANEL_F32 : PANEL_F16, block, v);
}

/* Vector `v` of a block's quad, a byte to a code. */
INLINE Ints load_codes(PanelFormat format, const uint8_t *block, int quad, int v)
{
    const uint8_t *codes = block + panel_scale_bytes(format) + v * sizeof(Ints);
    if (format != PANEL_Q4_0)
        return load_ints(codes + quad * QUAD_BYTES);
    Bits pairs = (Bits)load_ints(codes + quad % (BLOCK_QUADS / 2) * QUAD_BYTES);
    return (Ints)((quad < BLOCK_QUADS / 2 ? pairs : pairs >> 4) & 0x0f0f0f0f);
}

/* The same, as dot_quad() takes it. */
INLINE Ints load_quad(PanelFormat format, const uint8_t *block, int quad, int v)
{
    Ints codes = load_codes(format, block, quad, v);
    return format == PANEL_Q8_0 ? dot_bytes(codes) : codes;
}

typedef Floats Totals[MOST_TILE_TOKENS][PANEL_VECTORS];

INLINE void add_column(Totals totals, PanelFormat format, const uint8_t *column, const uint8_t *x,
                       size_t x_stride, int vectors, int tokens)
{
    Floats weights[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        weights[v] = load_weights(format, column, v);
    UNROLL
    for (int t = 0; t < tokens; t++) {
        Floats factor = splat(*(const float *)(x + t * x_stride));
        UNROLL
        for (int v = 0; v < vectors; v++)
            totals[t][v] = multiply_add(weights[v], factor, totals[t][v]);
    }
}

INLINE void add_block(Totals totals, PanelFormat format, const uint8_t *block, int first_vector,
                      const uint8_t *x, size_t x_stride, int vectors, int tokens)
{
    bool small = format == PANEL_Q4_0 || format == PANEL_NIBBLES;
    Ints sums[MOST_TILE_TOKENS][PANEL_VECTORS], weights[PANEL_VECTORS];
    UNROLL
    for (int step = 0; step < BLOCK_QUADS; step++) {
        int quad = step / 2 + step % 2 * (BLOCK_QUADS / 2); /* Both nibbles of a byte in turn. */
        size_t share = panel_bytes(format, QUANT_BLOCK) / BLOCK_QUADS;
        if (format < PANEL_BYTES)
            prefetch(block, PREFETCH_AHEAD + step * share, share);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            weights[v] = load_quad(format, block, quad, first_vector + v);
            KEEP_IN_REGISTER(weights[v]);
        }
        UNROLL
        for (int t = 0; t < tokens; t++) {
            const ActivationBlock *in = (const ActivationBlock *)(x + t * x_stride);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                Ints so_far = step ? sums[t][v] : dot_begin(in, small);
                sums[t][v] = dot_quad(so_far, weights[v], in, quad, small);
                KEEP_IN_REGISTER(sums[t][v]); /* Or the sums are regrouped, and spill. */
            }
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        const ActivationBlock *in = (const ActivationBlock *)(x + t * x_stride);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Floats factor = load_scales(format, block, first_vector + v) * in->scale;
            totals[t][v] =
                multiply_add(to_floats(dot_end(sums[t][v], in, small)), factor, totals[t][v]);
        }
    }
}

INLINE void multiply_strip(const Tile *tile, PanelFormat format, size_t first_token,
                           int first_vector, int vectors, int tokens)
{
    size_t x_stride = tile->x_stride, out_stride = tile->out_stride;
    const uint8_t *x = tile->x + first_token * x_stride, *weights = tile->panel;
    const uint8_t *end = weights + panel_bytes(format, tile->columns);
    float *out = tile->out + first_token * out_stride + first_vector * LANES;
    Totals totals;
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            totals[t][v] = tile->accumulate ? load(out + t * out_stride + v * LANES) : splat(0);
    }
    size_t step = panel_bytes(format, panel_is_float(format) ? 1 : QUANT_BLOCK);
    for (; weights < end; weights += step) {
        if (panel_is_float(format)) {
            if (format != PANEL_F32 || tokens == 1) /* Otherwise it was probably just unpacked. */
                prefetch(weights, PREFETCH_AHEAD, step);
            add_column(totals, format, weights + first_vector * step / PANEL_VECTORS, x, x_stride,
                       vectors, tokens);
            x += sizeof(float);
        } else {
            add_block(totals, format, weights, first_vector, x, x_stride, vectors, tokens);
            x += sizeof(ActivationBlock);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            store(out + t * out_stride + v * LANES, totals[t][v]);
    }
}

INLINE int most_tokens(PanelFormat format)
{
    return panel_is_float(format) ? FLOAT_TOKENS : INT_TOKENS;
}

INLINE void multiply_strips(const Tile *tile, PanelFormat format, size_t first_token, int tokens)
{
    int vectors = panel_is_float(format) ? FLOAT_VECTORS : INT_VECTORS;
    for (int v = 0; v < PANEL_VECTORS && tokens <= most_tokens(format); v += vectors)
        multiply_strip(tile, format, first_token, v, vectors, tokens);
}

/* Turns a number of tokens into a constant. */
INLINE void multiply_group(const Tile *tile, PanelFormat format, size_t first_token, int tokens)
{
#define FOR_TOKENS(n)                                  \
    case n:                                            \
        multiply_strips(tile, format, first_token, n); \
        break;
    switch (tokens) {
        FOR_TOKENS(2)
        FOR_TOKENS(3) FOR_TOKENS(4) FOR_TOKENS(5) FOR_TOKENS(6) FOR_TOKENS(7) FOR_TOKENS(8)
    }
}

INLINE void multiply(const Tile *tile, PanelFormat format)
{
    size_t most = (size_t)most_tokens(format);
    if (tile->n_tokens == 1) {
        multiply_strip(tile, format, 0, 0, PANEL_VECTORS, 1);
        return;
    }
    size_t n_groups = divide_up(tile->n_tokens, most), fetched = 0;
    size_t share = divide_up(tile->upcoming_bytes, n_groups);
    for (size_t group = 1, first = 0; first < tile->n_tokens; group++) {
        for (; fetched < group * share; fetched += CACHE_LINE)
            prefetch(tile->upcoming, fetched, 1);
        /* The last two groups share what is left: 9 tokens go as 4, 3 and 2, and never 1. */
        size_t left = tile->n_tokens - first;
        size_t count = left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
        multiply_group(tile, format, first, (int)count);
        first += count;
    }
}

INLINE void unpack_float_columns(uint8_t *out, const uint8_t *panel, size_t columns,
                                 PanelFormat format)
{
    for (size_t column = 0; column < columns; column++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++, out += sizeof(Floats))
            store(out, load_weights(format, panel + panel_bytes(format, column), v));
    }
}

INLINE void unpack_floats(uint8_t *out, const uint8_t *panel, size_t columns, PanelFormat format)
{
    if (panel_is_float(format)) {
        unpack_float_columns(out, panel, columns, format);
        return;
    }
    for (size_t column = 0; column < columns; column++) {
        const uint8_t *block = panel + panel_bytes(format, column);
        int quad = (int)(column % QUANT_BLOCK / QUAD), byte = (int)(column % QUAD);
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++, out += sizeof(Floats)) {
            Ints codes = (Ints)((Bits)load_codes(format, block, quad, v) << (24 - 8 * byte)) >> 24;
            codes -= format == PANEL_Q4_0 ? 8 : 0;
            store(out, to_floats(codes) * load_scales(format, block, v));
        }
    }
}

INLINE void unpack_codes(uint8_t *out, const uint8_t *panel, size_t columns, PanelFormat format)
{
    for (size_t column = 0; column < columns; column += QUANT_BLOCK) {
        const uint8_t *block = panel + panel_bytes(format, column);
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++, out += sizeof(Floats))
            store(out, load_scales(format, block, v));
        UNROLL
        for (int i = 0; i < BLOCK_QUADS * PANEL_VECTORS; i++, out += sizeof(Floats))
            store(out, (Floats)load_quad(format, block, i / PANEL_VECTORS, i % PANEL_VECTORS));
    }
}
