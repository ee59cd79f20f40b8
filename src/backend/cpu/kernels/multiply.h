/* Panels of floats or of unpacked codes, times tokens. The including file defines the register
 * tiles: FLOAT_VECTORS of rows by FLOAT_TOKENS, and INT_VECTORS by INT_TOKENS. A lone token takes
 * the whole panel at once.
 *
 * Formats and shapes are constant arguments of inlined functions, so each use compiles to a loop
 * of its own, with its accumulators in registers. */

enum { MOST_TILE_TOKENS = 8 };

typedef Floats Totals[MOST_TILE_TOKENS][PANEL_VECTORS];

/* Only FP8 has `gains`: its rows' scales, times E4M3_GAIN. */
INLINE void add_column(Totals totals, PanelFormat format, const uint8_t *column,
                       const Floats *gains, int first_vector, const uint8_t *x, size_t x_stride,
                       int vectors, int tokens)
{
    /* An address reaches three tokens from one pointer. Left to itself, GCC keeps an offset for
     * each token in a vector register, and fetching it takes a port that the arithmetic needs. */
    int reach = FLOAT_TOKENS > 6 ? 3 : FLOAT_TOKENS; /* Fewer offsets fit in integer registers. */
    if (tokens > reach)
        __asm__ volatile("" : "+r"(x_stride));
    Floats weights[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        weights[v] = format == PANEL_F8_E4M3 ? gains[v] * load_e4m3_halves(column, first_vector + v)
                                             : load_weights(format, column, first_vector + v);
    UNROLL
    for (int t = 0; t < tokens; t++) {
        if (t > 0 && t % reach == 0) {
            x += reach * x_stride;
            __asm__("" : "+r"(x));
        }
        Floats factor = splat(*(const float *)(x + t % reach * x_stride));
        UNROLL
        for (int v = 0; v < vectors; v++)
            totals[t][v] = multiply_add(weights[v], factor, totals[t][v]);
    }
}

/* The tile's upcoming memory, of which each turn of an inner loop fetches a little. A burst of
 * prefetches would stall the arithmetic until memory had answered the first of them. */
typedef struct Trickle {
    size_t fetched, step;
} Trickle;

/* A turn is TURN_COLUMNS of floats, which fetch one line, or a group of codes, which fetch more. */
enum { TURN_COLUMNS = 4, TRICKLE_LINES = 3 };

/* Where a core runs two threads, each may issue only about three instructions in a cycle, and two
 * of those should be multiply-adds. So this loop does without add_column()'s address arithmetic:
 * each token has a pointer of its own, and one index serves several columns. Returns how many it
 * did. */
INLINE size_t add_many_columns(Totals totals, const Tile *tile, Trickle *trickle,
                               const float *weights, const uint8_t *x, int vectors, int tokens)
{
    size_t whole = tile->columns / TURN_COLUMNS * TURN_COLUMNS, step = trickle->step;
    uintptr_t upcoming = (uintptr_t)tile->upcoming + trickle->fetched;
    trickle->fetched += whole / TURN_COLUMNS * step;
    const float *ends[MOST_TILE_TOKENS];
    UNROLL
    for (int t = 0; t < tokens; t++) {
        ends[t] = (const float *)(x + t * tile->x_stride) + whole;
        __asm__("" : "+r"(ends[t]));
    }
    for (ptrdiff_t at = -(ptrdiff_t)whole; at != 0; at += TURN_COLUMNS, upcoming += step) {
        prefetch(NULL, upcoming, 1);
        __asm__("" : "+r"(at));
        UNROLL
        for (int i = 0; i < TURN_COLUMNS; i++, weights += PANEL_ROWS) {
            Floats own[PANEL_VECTORS];
            UNROLL
            for (int v = 0; v < vectors; v++)
                own[v] = load(weights + v * LANES);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                Floats factor = splat(ends[t][at + i]);
                UNROLL
                for (int v = 0; v < vectors; v++)
                    totals[t][v] = multiply_add(own[v], factor, totals[t][v]);
            }
        }
    }
    return whole;
}

typedef Ints Sums[MOST_TILE_TOKENS][PANEL_VECTORS];

INLINE const ActivationBlock *token_block(const uint8_t *x, size_t x_stride, int token)
{
    return (const ActivationBlock *)(x + token * x_stride);
}

/* Adds `count` quads' products to the exact `sums`. */
INLINE void add_quads(Sums sums, PanelFormat format, Group g, int first, int count, bool fresh,
                      const uint8_t *x, size_t x_stride, int vectors, int tokens)
{
    PanelFormat kind = panel_traits[format].unpacked;
    Sums running;
    Ints weights[PANEL_VECTORS];
    UNROLL
    for (int step = 0; step < count; step++) {
        /* Where it can, this takes both nibbles of a byte in turn. */
        int quad = count < BLOCK_QUADS ? first + step : step / 2 + step % 2 * (BLOCK_QUADS / 2);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            weights[v] = load_quad(format, vectors_on(g, v), quad);
            FINISH_HERE(weights[v]);
        }
        UNROLL
        for (int t = 0; t < tokens; t++) {
            const ActivationBlock *in = token_block(x, x_stride, t);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                Ints so_far = step ? running[t][v] : splat_int(0);
                running[t][v] = dot_quad(so_far, weights[v], in, quad, kind);
                /* Otherwise the compiler regroups the sums, and spills them. */
                FINISH_HERE(running[t][v]);
            }
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[t][v] = dot_end(running[t][v], kind) + (fresh ? splat_int(0) : sums[t][v]);
    }
}

/* The same for a run of two quads. Holding both lets each token finish its run at once, so the runs
 * need no registers beside the sums. */
INLINE void add_two_quads(Sums sums, PanelFormat format, Group g, int first, bool fresh,
                          const uint8_t *x, size_t x_stride, int vectors, int tokens)
{
    PanelFormat kind = panel_traits[format].unpacked;
    Ints weights[2][PANEL_VECTORS];
    UNROLL
    for (int i = 0; i < 2 * vectors; i++) {
        weights[i % 2][i / 2] = load_quad(format, vectors_on(g, i / 2), first + i % 2);
        FINISH_HERE(weights[i % 2][i / 2]);
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        const ActivationBlock *in = token_block(x, x_stride, t);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Ints running = dot_quad(splat_int(0), weights[0][v], in, first, kind);
            running = dot_quad(running, weights[1][v], in, first + 1, kind);
            sums[t][v] = dot_end(running, kind) + (fresh ? splat_int(0) : sums[t][v]);
            FINISH_HERE(sums[t][v]);
        }
    }
}

/* The exact sums of one part of a group. */
INLINE void sum_part(Sums sums, PanelFormat format, Group g, int part, const uint8_t *x,
                     size_t x_stride, int vectors, int tokens)
{
    int quads = BLOCK_QUADS / group_parts(format), run = dot_run(panel_traits[format].unpacked);
    run = run < quads ? run : quads;
    UNROLL
    for (int quad = 0; quad < quads; quad += run) {
        int first = part * quads + quad;
        if (run == 2 && vectors <= 2)
            add_two_quads(sums, format, g, first, quad == 0, x, x_stride, vectors, tokens);
        else
            add_quads(sums, format, g, first, run, quad == 0, x, x_stride, vectors, tokens);
    }
}

/* Scales the exact sums of one part of a group, and adds them. Every kernel rounds here, and so
 * alike. */
INLINE Floats add_sum(Floats total, Ints sums, PanelFormat format, Scaling s, int part,
                      const ActivationBlock *x)
{
    bool bytes = panel_traits[format].unpacked == PANEL_BYTES;
    Floats sum = to_floats(sums), scale = splat(x->scale);
    Floats offset = splat(group_parts(format) == 1 ? x->offset : x->half_offsets[part]);
    if (has_minimum(format))
        return multiply_add(s.min, offset, multiply_add(sum, s.scale * scale, total));
    offset *= (float)(bytes ? BYTES_OFFSET : zero_code(format)) / (float)middle_code(format);
    return multiply_add(bytes && !BYTES_OFFSET ? sum * scale : multiply_add(sum, scale, offset),
                        s.scale, total);
}

INLINE void add_scaled_sums(Totals totals, Sums sums, PanelFormat format, Group g, int part,
                            const uint8_t *x, size_t x_stride, int vectors, int tokens)
{
    Scaling s[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        s[v] = load_scaling(format, vectors_on(g, v), part);
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            totals[t][v] =
                add_sum(totals[t][v], sums[t][v], format, s[v], part, token_block(x, x_stride, t));
    }
}

/* An ISA may unpack PANEL_BYTES in its own way, to groups of OWN_GROUP_BYTES. */
#ifdef OWN_BYTES
#include OWN_BYTES
#else
enum { OWN_GROUP_BYTES = (1 + BLOCK_QUADS) * QUAD_BYTES };
#endif

INLINE void add_group(Totals totals, PanelFormat format, Group g, const uint8_t *x, size_t x_stride,
                      int vectors, int tokens)
{
#ifdef OWN_BYTES
    if (format == PANEL_BYTES) {
        add_own_group(totals, g, x, x_stride, vectors, tokens);
        return;
    }
#endif
    int parts = group_parts(format);
    UNROLL
    for (int part = 0; part < parts; part++) {
        Sums sums;
        sum_part(sums, format, g, part, x, x_stride, vectors, tokens);
        add_scaled_sums(totals, sums, format, g, part, x, x_stride, vectors, tokens);
    }
}

INLINE void multiply_strip(const Tile *tile, Trickle *trickle, PanelFormat format,
                           size_t first_token, int first_vector, int vectors, int tokens)
{
    size_t x_stride = tile->x_stride, out_stride = tile->out_stride;
    const uint8_t *x = tile->x + first_token * x_stride, *weights = tile->panel;
    const uint8_t *upcoming = tile->upcoming;
    uintptr_t stream_offset = tile->stream_offset;
    size_t step = format == PANEL_BYTES ? OWN_GROUP_BYTES : panel_traits[format].block_bytes;
    const uint8_t *end = weights + tile->columns / panel_traits[format].block_values * step;
    float *out = tile->out + first_token * out_stride + first_vector * LANES;
    Totals totals;
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            totals[t][v] = tile->accumulate ? load(out + t * out_stride + v * LANES) : splat(0);
    }
    Floats gains[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors && format == PANEL_F8_E4M3; v++)
        gains[v] =
            E4M3_GAIN * (tile->scales ? load(tile->scales + (first_vector + v) * LANES) : splat(1));

    if (format == PANEL_F32 && tokens == FLOAT_TOKENS) {
        size_t done =
            add_many_columns(totals, tile, trickle, (const float *)weights + first_vector * LANES,
                             x, vectors, tokens);
        weights += done * step;
        x += done * sizeof(float);
    }
    for (; weights < end; weights += step) {
        if (panel_is_float(format)) {
            if (tokens == 1)
                stream_ahead((uintptr_t)weights + stream_offset, step, SHORT_STREAM);
            else if (format != PANEL_F32) /* Otherwise it was probably just unpacked. */
                prefetch(weights, stream_offset + PREFETCH_AHEAD, step);
            add_column(totals, format, weights, gains, first_vector, x, x_stride, vectors, tokens);
            x += sizeof(float);
            continue;
        }
        if (trickle) {
            prefetch(upcoming, trickle->fetched, TRICKLE_LINES * CACHE_LINE);
            trickle->fetched += trickle->step;
        }
        add_group(totals, format, group_of(weights, 0, first_vector), x, x_stride, vectors, tokens);
        x += sizeof(ActivationBlock);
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

INLINE void multiply_strips(const Tile *tile, Trickle *trickle, PanelFormat format,
                            size_t first_token, int tokens)
{
    int vectors = panel_is_float(format) ? FLOAT_VECTORS : INT_VECTORS;
    for (int v = 0; v < PANEL_VECTORS && tokens <= most_tokens(format); v += vectors)
        multiply_strip(tile, trickle, format, first_token, v, vectors, tokens);
}

/* Turns a number of tokens into a constant. */
INLINE void multiply_group(const Tile *tile, Trickle *trickle, PanelFormat format,
                           size_t first_token, int tokens)
{
#define FOR_TOKENS(n)                                           \
    case n:                                                     \
        multiply_strips(tile, trickle, format, first_token, n); \
        break;
    switch (tokens) {
        FOR_TOKENS(2)
        FOR_TOKENS(3) FOR_TOKENS(4) FOR_TOKENS(5) FOR_TOKENS(6) FOR_TOKENS(7) FOR_TOKENS(8)
    }
}

/* The last two tiles share what is left: 9 tokens go as 4, 3 and 2, and never 1. */
INLINE size_t next_tile_tokens(size_t left, size_t most)
{
    return left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
}

INLINE void multiply(const Tile *tile, PanelFormat format)
{
    size_t most = (size_t)most_tokens(format);
    if (tile->n_tokens == 1) {
        multiply_strip(tile, NULL, format, 0, 0, PANEL_VECTORS, 1);
        return;
    }
    size_t n_groups = divide_up(tile->n_tokens, most),
           share = divide_up(tile->upcoming_bytes, n_groups);
    size_t steps =
        panel_is_unpacked(format) ? PANEL_VECTORS / INT_VECTORS * tile->columns / QUANT_BLOCK
        : format == PANEL_F32     ? PANEL_VECTORS / FLOAT_VECTORS * (tile->columns / TURN_COLUMNS)
                                  : 0;
    size_t most_step = (format == PANEL_F32 ? 1 : TRICKLE_LINES) * CACHE_LINE;
    Trickle trickle = {0, steps ? min_size(divide_up(share, steps), most_step) : 0};
    for (size_t group = 1, first = 0; first < tile->n_tokens; group++) {
        for (; trickle.fetched + steps * trickle.step < group * share;
             trickle.fetched += CACHE_LINE)
            /* What the gradual prefetches will not reach. */
            prefetch(tile->upcoming, trickle.fetched, 1);
        size_t count = next_tile_tokens(tile->n_tokens - first, most);
        multiply_group(tile, &trickle, format, first, (int)count);
        first += count;
    }
}

INLINE void unpack_codes(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                         PanelFormat format)
{
#ifdef OWN_BYTES
    if (panel_traits[format].unpacked == PANEL_BYTES) {
        unpack_own_groups(out, panel, first, end, format);
        return;
    }
#endif
    unpack_blocks(out, panel, first, end, format);
}
