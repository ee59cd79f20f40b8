/* vpdpbusd multiplies unsigned bytes by signed ones. Weights take the unsigned side. The including
 * file supplies dot_bare(). */

enum { BYTES_OFFSET = 128 };

INLINE int dot_run(PanelFormat kind)
{
    (void)kind;
    return BLOCK_QUADS;
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind)
{
    return dot_bare(sums, weights, splat_quad(x, quad), kind);
}

INLINE Ints dot_end(Ints sums, PanelFormat kind)
{
    (void)kind;
    return sums;
}
