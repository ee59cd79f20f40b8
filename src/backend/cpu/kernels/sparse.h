/* One token that is mostly zeros, times a panel, reading only the weights that meet the rest.
 * Leaving out a product of zero changes no bit of a sum. Each load prefetches its place in a later
 * panel, since the hardware sees no pattern. */

INLINE void add_listed_columns(Totals totals, PanelFormat format, const Tile *tile,
                               const Nonzeros *list)
{
    for (size_t i = 0; i < list->count; i++) {
        const uint8_t *column = tile->panel + panel_bytes(format, list->items[i]);
        prefetch(column, list->ahead, panel_bytes(format, 1));
        add_column(totals, format, column, NULL, 0, tile->x + list->items[i] * sizeof(float), 0,
                   PANEL_VECTORS, 1);
    }
}

INLINE void add_listed_quads(Totals totals, PanelFormat format, const Tile *tile,
                             const Nonzeros *list)
{
    PanelFormat kind = panel_traits[format].unpacked;
    for (size_t i = 0; i < list->count; i++) {
        size_t block = list->items[i] >> BLOCK_QUADS;
        const ActivationBlock *x = (const ActivationBlock *)tile->x + block;
        Group g = group_at(format, tile->panel, block * QUANT_BLOCK, 0);
        g.ahead = list->ahead;
        Sums sums;
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[0][v] = splat_int(0);
        for (unsigned quads = list->items[i] % (1u << BLOCK_QUADS); quads; quads &= quads - 1) {
            int quad = __builtin_ctz(quads);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                sums[0][v] =
                    dot_quad(sums[0][v], load_quad(format, vectors_on(g, v), quad), x, quad, kind);
        }
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[0][v] = dot_end(sums[0][v], kind);
        add_scaled_sums(totals, sums, format, g, 0, (const uint8_t *)x, 0, PANEL_VECTORS, 1);
    }
}

INLINE void multiply_sparse(const Tile *tile, const Nonzeros *list, PanelFormat format)
{
    Totals totals = {{{0}}};
    if (panel_is_float(format))
        add_listed_columns(totals, format, tile, list);
    else
        add_listed_quads(totals, format, tile, list);
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        store(tile->out + v * LANES, totals[0][v]);
}
