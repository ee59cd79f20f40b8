/* A panel of blocks times a few tokens, straight from memory, which is what bounds them.
 *
 * The panel is read once, from front to back: each group of 32 columns meets every token before the
 * next group does, so memory is busy throughout. The loops are kept short, because a super-block
 * unrolled overflows the processor's cache of decoded instructions. That makes a group's index a
 * variable, so a block's scales, whose bits lie irregularly, are worked out beforehand. */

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
    stream_ahead(block + index * share, share);
}

/* One group of the panel, and the activations and totals that it meets. */
typedef struct Meeting {
    const uint8_t *block;
    int index;
    GroupScalings *scalings; /* Only if the block has several groups. */
    const uint8_t *x;
    size_t x_stride;
    Strided totals;
} Meeting;

INLINE void add_direct_strip(Meeting m, PanelFormat format, Group g, int vectors, int tokens)
{
    int parts = group_parts(format);
    UNROLL
    for (int part = 0; part < parts; part++) {
        Sums sums;
        sum_part(sums, format, g, part, m.x, m.x_stride, vectors, tokens);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Scaling s = block_groups(format) > 1 ? (*m.scalings)[part][g.v + v]
                                                 : load_scaling(format, vectors_on(g, v), part);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                float *total = row_of(m.totals, t) + (g.v + v) * LANES;
                store(total, add_sum(load(total), sums[t][v], format, s, part,
                                     token_block(m.x, m.x_stride, t)));
            }
        }
    }
}

/* Fewer tokens leave registers for more rows. */
INLINE void add_direct_tile(Meeting m, PanelFormat format, int tokens)
{
    int vectors = INT_VECTORS;
    if (2 * tokens <= INT_TOKENS && 2 * INT_VECTORS <= PANEL_VECTORS)
        vectors *= 2;
    ROLLED
    for (int v = 0; v < PANEL_VECTORS; v += vectors) {
        /* Otherwise the compiler keeps the activations for the next strip, and spills them. */
        __asm__ volatile("" : "+r"(m.x));
        add_direct_strip(m, format, group_of(m.block, m.index, v), vectors, tokens);
    }
}

INLINE void add_direct_tiles(Meeting m, PanelFormat format, size_t n_tokens)
{
    for (size_t left = n_tokens, count; left; left -= count) {
        count = next_tile_tokens(left, DIRECT_TILE_TOKENS);
        if (count == 4)
            add_direct_tile(m, format, 4);
        else if (count == 3)
            add_direct_tile(m, format, 3);
        else
            add_direct_tile(m, format, 2);
        m.x += count * m.x_stride;
        m.totals.data += count * m.totals.stride;
    }
}

INLINE void add_panel(const Tile *tile, PanelFormat format, const uint8_t *x, Strided totals,
                      bool one_token)
{
    GroupScalings scalings[SUPER_BLOCK / QUANT_BLOCK];
    Meeting m = {tile->panel, .x = x, .x_stride = tile->x_stride, .totals = totals};
    const uint8_t *end = m.block + panel_bytes(format, tile->columns);
    size_t n_tokens = tile->n_tokens;
    uintptr_t stream_offset = tile->stream_offset;
    int groups = block_groups(format);
    for (; m.block < end; m.block += panel_traits[format].block_bytes) {
        if (groups > 1)
            find_scalings(scalings, format, m.block, PANEL_VECTORS);
        ROLLED
        for (m.index = 0; m.index < groups; m.index++, m.x += sizeof(ActivationBlock)) {
            m.scalings = &scalings[m.index];
            stream_group(format, (uintptr_t)m.block + stream_offset, m.index);
            if (one_token)
                add_direct_strip(m, format, group_of(m.block, m.index, 0), PANEL_VECTORS, 1);
            else
                add_direct_tiles(m, format, n_tokens);
        }
    }
}

INLINE void multiply_token(const Tile *tile, PanelFormat format, size_t token)
{
    float *out = tile->out + token * tile->out_stride;
    Floats totals[PANEL_VECTORS]; /* Those of one token fit in registers. */
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        totals[v] = tile->accumulate ? load(out + v * LANES) : splat(0);
    add_panel(tile, format, tile->x + token * tile->x_stride, (Strided){(float *)totals}, true);
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        store(out + v * LANES, totals[v]);
}

INLINE void multiply_blocks(const Tile *tile, PanelFormat format)
{
#ifdef BOUND_BY_ARITHMETIC
    for (size_t t = 0; t < tile->n_tokens; t++)
        multiply_token(tile, format, t);
#else
    if (direct_tokens(format) == 1 || tile->n_tokens == 1) {
        multiply_token(tile, format, 0);
        return;
    }
    for (size_t t = 0; t < tile->n_tokens && !tile->accumulate; t++)
        memset(tile->out + t * tile->out_stride, 0, PANEL_ROWS * sizeof(float));
    add_panel(tile, format, tile->x, (Strided){tile->out, tile->out_stride}, false);
#endif
}
