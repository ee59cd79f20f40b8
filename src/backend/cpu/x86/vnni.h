/* vpdpbusd multiplies unsigned bytes by signed ones. Weights take the unsigned side, offset by 8
 * or 128, and the sums start from what undoes that. The including file supplies dot_bare(). */

INLINE Ints dot_bytes(Ints codes)
{
    return (Ints)((Bits)codes ^ 0x80808080);
}

INLINE int dot_run(PanelFormat kind)
{
    (void)kind;
    return BLOCK_QUADS;
}

INLINE Ints dot_begin(const ActivationBlock *x, PanelFormat kind)
{
    Ints correction = splat_int(kind <= PANEL_NIBBLES ? x->correction : 0);
    return kind == PANEL_BYTES ? (Ints)((Bits)correction << 4) : correction;
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind)
{
    return dot_bare(sums, weights, splat_quad(x, quad), kind);
}

INLINE Ints dot_end(Ints sums, const ActivationBlock *x, PanelFormat kind)
{
    (void)x, (void)kind;
    return sums;
}
