/* Attention's two products, over keys and values that lie apart in memory. A score is summed in its
 * lanes and then once across them, and values are added in their order, whatever the tile. */

enum { GATHERED_KEYS = 4, OPENING_LINES = 4, SUMMED_TOKENS = FLOAT_TOKENS < 6 ? FLOAT_TOKENS : 6 };

/* A way through the upcoming entries, which inner loops prefetch as they go. */
typedef struct Fetcher {
    const uint8_t *const *next;
    size_t left, bytes, step;
    uintptr_t at, end;
} Fetcher;

/* Prefetches the first lines of each run of adjacent entries. A run is slowest to come at its
 * start, so those waits should overlap. */
INLINE void begin_runs(Entries upcoming)
{
    size_t bytes = min_size(upcoming.bytes, (size_t)OPENING_LINES * CACHE_LINE);
    for (size_t i = 0; i < upcoming.count; i++)
        if (i == 0 || upcoming.starts[i] != upcoming.starts[i - 1] + upcoming.bytes)
            for (size_t at = 0; at < bytes; at += CACHE_LINE)
                __builtin_prefetch(upcoming.starts[i] + at);
}

/* Spreads the prefetches over all `n_turns` of the inner loop. A line at every turn would be faster
 * than memory answers, and the loop would stall at first and leave memory idle afterwards. */
INLINE Fetcher begin_fetching(Entries upcoming, size_t n_turns)
{
    begin_runs(upcoming);
    size_t turns_each = max_size(n_turns / max_size(upcoming.count, 1), 1);
    return (Fetcher){upcoming.starts, upcoming.count, upcoming.bytes,
                     min_size(divide_up(upcoming.bytes, turns_each), CACHE_LINE)};
}

/* Tokens go in tiles of `widest`, and the rest in twos and a one. */
INLINE size_t count_tiles(size_t n_tokens, size_t widest)
{
    return n_tokens / widest + divide_up(n_tokens % widest, 2);
}

INLINE size_t entry_vectors(Entries entries, PanelFormat format)
{
    return entries.bytes / panel_bytes(format, 1) * PANEL_VECTORS;
}

INLINE void fetch_on(Fetcher *f)
{
    if (__builtin_expect(f->at >= f->end, 0)) {
        if (f->left == 0)
            return;
        f->left--;
        f->at = (uintptr_t)*f->next++;
        f->end = f->at + f->bytes;
    }
    __builtin_prefetch((const void *)f->at); /* NOLINT(performance-no-int-to-ptr) */
    f->at += f->step;
}

INLINE void score_tile(const Gathered *g, Fetcher *fetcher, PanelFormat format, size_t key,
                       size_t token, int tokens)
{
    Floats sums[WIDE_TOKENS][GATHERED_KEYS] = {{{0}}}, factors[WIDE_TOKENS];
    const uint8_t *keys[GATHERED_KEYS];
    UNROLL
    for (int j = 0; j < GATHERED_KEYS; j++)
        keys[j] = g->entries.starts[min_size(key + j, g->entries.count - 1)];
    const float *x = row_of(g->x, token);
    size_t stride = g->x.stride;
    size_t n_vectors = entry_vectors(g->entries, format);
    for (size_t i = 0; i < n_vectors; i++, x += LANES) {
        size_t column = panel_bytes(format, i / PANEL_VECTORS);
        fetch_on(fetcher);
        UNROLL
        for (int t = 0; t < tokens; t++)
            factors[t] = load(x + t * stride);
        UNROLL
        for (int j = 0; j < GATHERED_KEYS; j++) {
            Floats own = load_weights(format, keys[j] + column, (int)(i % PANEL_VECTORS));
            KEEP_IN_REGISTER(own);
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][j] = multiply_add(own, factors[t], sums[t][j]);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        sum_lanes_of_four(row_of(g->out, token + t) + key, sums[t]);
}

INLINE void score_gathered(const Gathered *g, PanelFormat format)
{
    size_t n_tiles =
        divide_up(g->entries.count, GATHERED_KEYS) * count_tiles(g->n_tokens, WIDE_TOKENS);
    Fetcher fetcher = begin_fetching(g->upcoming, n_tiles * entry_vectors(g->entries, format));
    for (size_t key = 0; key < g->entries.count; key += GATHERED_KEYS) {
        size_t token = 0;
        for (; token + WIDE_TOKENS <= g->n_tokens; token += WIDE_TOKENS)
            score_tile(g, &fetcher, format, key, token, WIDE_TOKENS);
        for (; token + 2 <= g->n_tokens; token += 2)
            score_tile(g, &fetcher, format, key, token, 2);
        if (token < g->n_tokens)
            score_tile(g, &fetcher, format, key, token, 1);
    }
}

INLINE void add_tile(const Gathered *g, Fetcher *fetcher, PanelFormat format, size_t column,
                     size_t token, int tokens)
{
    size_t at = panel_bytes(format, column);
    for (int first = 0; first < PANEL_VECTORS; first += FLOAT_VECTORS) {
        float *out = row_of(g->out, token) + column * PANEL_ROWS + first * LANES;
        Totals totals;
        UNROLL
        for (int i = 0; i < tokens * FLOAT_VECTORS; i++)
            totals[i / FLOAT_VECTORS][i % FLOAT_VECTORS] =
                load(out + i / FLOAT_VECTORS * g->out.stride + i % FLOAT_VECTORS * LANES);
        const uint8_t *const *value = g->entries.starts, *const *end = value + g->entries.count;
        for (const float *shares = row_of(g->x, token); value < end; value++, shares++) {
            fetch_on(fetcher);
            add_column(totals, format, *value + at, NULL, first, (const uint8_t *)shares,
                       PAGE_TOKENS * sizeof *shares, FLOAT_VECTORS, tokens);
        }
        UNROLL
        for (int i = 0; i < tokens * FLOAT_VECTORS; i++)
            store(out + i / FLOAT_VECTORS * g->out.stride + i % FLOAT_VECTORS * LANES,
                  totals[i / FLOAT_VECTORS][i % FLOAT_VECTORS]);
    }
}

INLINE void add_gathered(const Gathered *g, PanelFormat format)
{
    size_t n_tiles =
        entry_vectors(g->entries, format) / FLOAT_VECTORS * count_tiles(g->n_tokens, SUMMED_TOKENS);
    Fetcher fetcher = begin_fetching(g->upcoming, n_tiles * g->entries.count);
    for (size_t column = 0; panel_bytes(format, column) < g->entries.bytes; column++) {
        size_t token = 0;
        for (; token + SUMMED_TOKENS <= g->n_tokens; token += SUMMED_TOKENS)
            add_tile(g, &fetcher, format, column, token, SUMMED_TOKENS);
        for (; token + 2 <= g->n_tokens; token += 2)
            add_tile(g, &fetcher, format, column, token, 2);
        if (token < g->n_tokens)
            add_tile(g, &fetcher, format, column, token, 1);
    }
}

/* clang-format off */
#define DEFINE_GATHERED(format) \
    static void score_gathered_##format(const Gathered *g) { score_gathered(g, PANEL_##format); } \
    static void add_gathered_##format(const Gathered *g) { add_gathered(g, PANEL_##format); }
/* clang-format on */
