/* A panel of blocks times a few tokens, straight from memory, which is what bounds them.
 *
 * The panel is read once, from front to back, with prefetches spread evenly through the work. The
 * loops are kept short, because a super-block unrolled overflows the processor's cache of decoded
 * instructions. That makes a group's index a variable, so a block's scales, whose bits lie
 * irregularly, are worked out beforehand. */

enum { DIRECT_TILE_TOKENS = 4 };

typedef Scaling GroupScalings[2][PANEL_VECTORS];

INLINE int block_groups(PanelFormat format)
{
    return (int)(panel_traits[format].block_values / QUANT_BLOCK);
}

INLINE void find_scalings(GroupScalings *out, PanelFormat format, const uint8_t *block, int vectors)
{
    ROLLED
    for (int v = 0; v < vectors; v++) {
        Group g = group_of(block, 0, v);
        int groups = block_groups(format), parts = group_parts(format);
        UNROLL
        for (g.index = 0; g.index < groups; g.index++) {
            UNROLL
            for (int part = 0; part < parts; part++) {
                Scaling s = load_scaling(format, g, part);
                out[g.index][part][v].scale = s.scale;
                if (has_minimum(format))
                    out[g.index][part][v].min = s.min;
            }
        }
    }
}

/* Prefetches for a group's share of its block. */
INLINE void stream_group(PanelFormat format, uintptr_t block, int index)
{
    size_t share = panel_traits[format].block_bytes / block_groups(format);
    stream_ahead(block + index * share, share, BLOCK_STREAM);
}

/* Adds a strip of a group, times some tokens. `scalings` is only for a block of several groups. */
INLINE void add_direct_strip(Totals totals, PanelFormat format, Group g, GroupScalings *scalings,
                             const uint8_t *x, size_t x_stride, int vectors, int tokens)
{
    int parts = group_parts(format);
    UNROLL
    for (int part = 0; part < parts; part++) {
        Sums sums;
        sum_part(sums, format, g, part, x, x_stride, vectors, tokens);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Scaling s = block_groups(format) > 1 ? scalings[g.index][part][g.v + v]
                                                 : load_scaling(format, vectors_on(g, v), part);
            UNROLL
            for (int t = 0; t < tokens; t++)
                totals[t][v] =
                    add_sum(totals[t][v], sums[t][v], format, s, part, token_block(x, x_stride, t));
        }
    }
}

INLINE void multiply_token(const Tile *tile, PanelFormat format, size_t token)
{
    float *out = tile->out + token * tile->out_stride;
    const uint8_t *x = tile->x + token * tile->x_stride, *block = tile->panel;
    const uint8_t *end = block + panel_bytes(format, tile->columns);
    uintptr_t stream_offset = tile->stream_offset;
    GroupScalings scalings[SUPER_BLOCK / QUANT_BLOCK];
    Totals totals;
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        totals[0][v] = tile->accumulate ? load(out + v * LANES) : splat(0);
    for (int groups = block_groups(format); block < end;
         block += panel_traits[format].block_bytes) {
        if (groups > 1)
            find_scalings(scalings, format, block, PANEL_VECTORS);
        ROLLED
        for (int index = 0; index < groups; index++, x += sizeof(ActivationBlock)) {
            stream_group(format, (uintptr_t)block + stream_offset, index);
            add_direct_strip(totals, format, group_of(block, index, 0), scalings, x, 0,
                             PANEL_VECTORS, 1);
        }
    }
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        store(out + v * LANES, totals[0][v]);
}

/* A run is a super-block's worth of columns. Several tokens make a pass over it for each strip and
 * tile, with their totals in registers. The passes share the prefetches, so memory is never idle.
 */
typedef struct Run {
    const uint8_t *blocks;
    int n_groups;
    GroupScalings *scalings;
    const uint8_t *x;
    size_t x_stride;
    Strided totals;
    uintptr_t streamed, due; /* How far the prefetches have come, and how far they should have. */
    size_t stream_step;      /* For each group of each pass. */
} Run;

INLINE void add_pass(Run *run, PanelFormat format, size_t token, int first_vector, int vectors,
                     int tokens)
{
    const uint8_t *x = run->x + token * run->x_stride, *block = run->blocks;
    float *out = row_of(run->totals, token) + first_vector * LANES;
    Totals totals;
    UNROLL
    for (int i = 0; i < tokens * vectors; i++)
        totals[i / vectors][i % vectors] =
            load(out + i / vectors * run->totals.stride + i % vectors * LANES);
    bool is_one_block = block_groups(format) > 1;
    ROLLED
    for (int i = 0; i < run->n_groups; i++, x += sizeof(ActivationBlock)) {
        for (run->due += run->stream_step; run->streamed < run->due; run->streamed += STREAM_TURN)
            stream_ahead(run->streamed, STREAM_TURN, BLOCK_STREAM);
        add_direct_strip(totals, format, group_of(block, is_one_block ? i : 0, first_vector),
                         run->scalings, x, run->x_stride, vectors, tokens);
        block += is_one_block ? 0 : panel_traits[format].block_bytes;
    }
    UNROLL
    for (int i = 0; i < tokens * vectors; i++)
        store(out + i / vectors * run->totals.stride + i % vectors * LANES,
              totals[i / vectors][i % vectors]);
}

/* Fewer tokens leave registers for more rows. */
INLINE int strip_vectors(size_t tokens)
{
    return 2 * tokens <= INT_TOKENS && 2 * INT_VECTORS <= PANEL_VECTORS ? 2 * INT_VECTORS
                                                                        : INT_VECTORS;
}

INLINE void add_direct_tile(Run *run, PanelFormat format, size_t token, int tokens)
{
    ROLLED
    for (int v = 0; v < PANEL_VECTORS; v += strip_vectors(tokens))
        add_pass(run, format, token, v, strip_vectors(tokens), tokens);
}

INLINE void multiply_few_tokens(const Tile *tile, PanelFormat format)
{
    GroupScalings scalings[SUPER_BLOCK / QUANT_BLOCK];
    size_t n_tokens = tile->n_tokens, n_passes = 0, n_counted = 0;
    do {
        size_t count = next_tile_tokens(n_tokens - n_counted, DIRECT_TILE_TOKENS);
        n_passes += PANEL_VECTORS / strip_vectors(count);
        n_counted += count;
    } while (n_counted < n_tokens);
    Run run = {tile->panel,
               .scalings = scalings,
               .x = tile->x,
               .x_stride = tile->x_stride,
               .totals = {tile->out, tile->out_stride},
               .stream_step =
                   panel_bytes(format, SUPER_BLOCK) / (SUPER_BLOCK / QUANT_BLOCK) / n_passes};
    run.streamed = (uintptr_t)tile->panel + tile->stream_offset;
    for (size_t t = 0; t < n_tokens && !tile->accumulate; t++)
        memset(row_of(run.totals, t), 0, PANEL_ROWS * sizeof(float));
    for (size_t left = tile->columns, columns; left; left -= columns) {
        columns = block_groups(format) > 1 ? panel_traits[format].block_values
                                           : min_size(left, SUPER_BLOCK);
        run.n_groups = (int)(columns / QUANT_BLOCK);
        run.due = (uintptr_t)run.blocks + tile->stream_offset;
        if (block_groups(format) > 1)
            find_scalings(scalings, format, run.blocks, PANEL_VECTORS);
        for (size_t token = 0, count; token < n_tokens; token += count) {
            count = next_tile_tokens(n_tokens - token, DIRECT_TILE_TOKENS);
            if (count == 4)
                add_direct_tile(&run, format, token, 4);
            else if (count == 3)
                add_direct_tile(&run, format, token, 3);
            else
                add_direct_tile(&run, format, token, 2);
        }
        run.blocks += panel_bytes(format, columns);
        run.x += run.n_groups * sizeof(ActivationBlock);
    }
}

INLINE void multiply_blocks(const Tile *tile, PanelFormat format)
{
#ifdef BOUND_BY_ARITHMETIC
    for (size_t t = 0; t < tile->n_tokens; t++)
        multiply_token(tile, format, t);
#else
    if (direct_tokens(format) == 1 || tile->n_tokens == 1)
        multiply_token(tile, format, 0);
    else
        multiply_few_tokens(tile, format);
#endif
}
