/* Loops that do nothing but compute, or nothing but read: what a kernel could reach at best. */

enum { CHAINS = 12 }; /* Independent sums: enough to hide any latency. */

INLINE void spin_floats(size_t rounds)
{
    Floats sums[CHAINS] = {{0}}, factor = splat(0.5f);
    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            KEEP_IN_REGISTER(factor);
            sums[i] = multiply_add(factor, factor, sums[i]);
            KEEP_IN_REGISTER(sums[i]);
        }
    }
}

INLINE void spin_ints(size_t rounds, PanelFormat kind)
{
    Ints sums[CHAINS] = {{0}}, codes = splat_int(0x01010101);
    for (size_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            KEEP_IN_REGISTER(codes);
            sums[i] = dot_bare(sums[i], codes, codes, kind);
            KEEP_IN_REGISTER(sums[i]);
        }
    }
}

static size_t spin(PanelFormat format, size_t rounds)
{
    if (panel_is_float(format))
        spin_floats(rounds);
    else if (format == PANEL_BYTES || format == PANEL_CODES7)
        spin_ints(rounds, PANEL_BYTES);
    else
        spin_ints(rounds, PANEL_NIBBLES);
    return rounds * CHAINS * LANES * (panel_is_float(format) ? 1 : QUAD);
}

static int32_t sweep(const uint8_t *memory, size_t size, size_t streams, bool prefetches)
{
    enum { STEP = 4 * CACHE_LINE };
    size_t length = size / streams / STEP * STEP;
    Ints seen = {0};
    for (size_t at = 0; at < length; at += STEP) {
        for (size_t stream = 0; stream < streams; stream++) {
            const uint8_t *from = memory + stream * length + at;
            if (prefetches)
                prefetch(from, PREFETCH_AHEAD, STEP);
            UNROLL
            for (size_t i = 0; i < STEP; i += sizeof seen)
                seen |= load_ints(from + i);
        }
    }
    int32_t any = 0;
    for (int lane = 0; lane < LANES; lane++)
        any |= seen[lane];
    return any;
}
