/* Products of 16-bit floats in 16-bit integers, of which x86 multiplies twice as many at once.
 *
 * Both sides are rounded as they are used, WORD_COLUMNS at a time. Each run of columns is scaled so
 * that its norm is just under 2^15. No dot product of two runs can then overflow, so the inner loop
 * is all integers, and the rounding is about as fine as F16's own. Rounding the weights costs more
 * than it saves for a few tokens, so this serves only a model that never decodes.
 *
 * The including file supplies square_root(), and add_word_dots(), which adds to each of
 * FLOAT_VECTORS sums the products of each lane's two words. */

enum {
    WORD_COLUMNS = 256,
    WORD_GROUP = 2 * LANES, /* Column i of a group shares a lane with column LANES + i. */
    TOKEN_STRIDE = WORD_COLUMNS / 2 + CACHE_LINE / sizeof(int32_t),
};

#define WORD_NORM 32700.0f /* It leaves room for rounding. */

/* All of it lies in a product's `room`. */
typedef struct Words {
    float weights[WORD_COLUMNS / 2][PANEL_ROWS];
    float weight_scales[PANEL_ROWS];
    float token_scales[MOST_TASK_TOKENS];
    float padded[LANES][WORD_COLUMNS]; /* Some tokens whose columns end within a group. */
    float tokens[MOST_TASK_TOKENS]
                [TOKEN_STRIDE]; /* Here and in `weights`, each float holds the bits of two words. */
} Words;

_Static_assert(sizeof(Words) <= ROUNDING_FLOATS * sizeof(float), "the words fit their room");

INLINE Ints splat_pair(const float *pair)
{
    int32_t words;
    memcpy(&words, pair, sizeof words);
    return splat_int(words);
}

/* Adding 1.5 times 2^23 leaves the nearest integer in a float's low bits. */
INLINE Floats pair_of_words(Floats low, Floats high, Floats factor)
{
    Floats shift = splat(0x1.8p23f);
    return (Floats)(((Bits)multiply_add(low, factor, shift) & 0xffff) |
                    (Bits)multiply_add(high, factor, shift) << 16);
}

/* What one unit of each run's words stands for. It is never 0, and a NaN or an infinity stays. */
INLINE Floats word_scales(Floats squares)
{
    return square_root(squares + 1e-30f) * (1 / WORD_NORM);
}

/* Rounds whole groups of columns, for up to LANES tokens, whose scales then share one vector. */
INLINE void round_tokens(Strided x, size_t count, size_t n, float *scales, Strided words)
{
    float factors[LANES] = {0};
    for (size_t t = 0; t < count; t++) {
        Floats squares[2] = {0};
        for (size_t i = 0; i < n; i += WORD_GROUP) {
            Floats low = load(row_of(x, t) + i), high = load(row_of(x, t) + i + LANES);
            squares[0] = multiply_add(low, low, squares[0]);
            squares[1] = multiply_add(high, high, squares[1]);
        }
        factors[t] = sum_lanes(squares[0] + squares[1]);
    }
    store(scales, word_scales(load(factors)));
    store(factors, 1.0f / load(scales));
    for (size_t t = 0; t < count; t++)
        for (size_t i = 0; i < n; i += WORD_GROUP)
            store(row_of(words, t) + i / 2,
                  pair_of_words(load(row_of(x, t) + i), load(row_of(x, t) + i + LANES),
                                splat(factors[t])));
}

/* Rounds `n` columns of every token. */
static void round_all_tokens(Words *w, const RoundedProduct *p, size_t first, size_t n)
{
    size_t whole = round_up(n, WORD_GROUP);
    for (size_t t = 0; t < p->n_tokens; t += LANES) {
        size_t count = min_size(LANES, p->n_tokens - t);
        Strided x = {row_of(p->x, t) + first, p->x.stride};
        for (size_t i = 0; n < whole && i < count; i++) {
            memcpy(w->padded[i], row_of(x, i), n * sizeof(float));
            memset(w->padded[i] + n, 0, (whole - n) * sizeof(float));
        }
        round_tokens(n < whole ? (Strided){w->padded[0], WORD_COLUMNS} : x, count, whole,
                     w->token_scales + t, (Strided){w->tokens[t], TOKEN_STRIDE});
    }
}

INLINE Floats column_vector(PanelFormat format, const uint8_t *panel, size_t column, size_t n,
                            int v)
{
    const uint8_t *at = panel + panel_bytes(format, column) + v * LANES * sizeof(uint16_t);
    return column >= n ? splat(0) : format == PANEL_F16 ? load_f16(at) : load_bf16(at);
}

INLINE void round_panel(Words *w, PanelFormat format, const uint8_t *panel, size_t n)
{
    Floats squares[PANEL_VECTORS] = {0}, factors[PANEL_VECTORS];
    for (size_t column = 0; column < n; column++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            Floats x = column_vector(format, panel, column, n, v);
            squares[v] = multiply_add(x, x, squares[v]);
        }
    }
    for (int v = 0; v < PANEL_VECTORS; v++) {
        store(w->weight_scales + v * LANES, word_scales(squares[v]));
        factors[v] = 1.0f / load(w->weight_scales + v * LANES);
    }
    for (size_t pair = 0; pair < round_up(n, WORD_GROUP) / 2; pair++) {
        size_t low = pair / LANES * WORD_GROUP + pair % LANES;
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            store(w->weights[pair] + v * LANES,
                  pair_of_words(column_vector(format, panel, low, n, v),
                                column_vector(format, panel, low + LANES, n, v), factors[v]));
    }
}

typedef struct WordTile {
    const Words *words;
    size_t n_pairs;
    Strided out;
    bool accumulate;
} WordTile;

/* FLOAT_VECTORS of the panel's rows from `row` on, times `count` tokens from `first` on. */
INLINE void multiply_word_tile(const WordTile *tile, size_t row, size_t first, int count)
{
    const Words *w = tile->words;
    const float *tokens = w->tokens[first], *panel = w->weights[0] + row;
    Ints sums[FLOAT_TOKENS][FLOAT_VECTORS] = {0};
    for (const float *end = tokens + tile->n_pairs; tokens < end; tokens++, panel += PANEL_ROWS) {
        Ints weights[FLOAT_VECTORS];
        UNROLL
        for (int v = 0; v < FLOAT_VECTORS; v++) {
            weights[v] = load_ints(panel + v * LANES);
            KEEP_IN_REGISTER(weights[v]);
        }
        UNROLL
        for (int t = 0; t < count; t++) {
            add_word_dots(sums[t], weights, splat_pair(tokens + t * TOKEN_STRIDE));
        }
    }
    UNROLL
    for (int t = 0; t < count; t++) {
        UNROLL
        for (int v = 0; v < FLOAT_VECTORS; v++) {
            float *out = row_of(tile->out, first + t) + row + v * LANES;
            Floats scale = load(w->weight_scales + row + v * LANES) * w->token_scales[first + t];
            store(out, multiply_add(to_floats(sums[t][v]), scale,
                                    tile->accumulate ? load(out) : splat(0)));
        }
    }
}

/* Meanwhile it prefetches the weights that will be rounded next. */
static __attribute__((noinline)) void multiply_word_panel(const WordTile *tile, size_t n_tokens,
                                                          const uint8_t *upcoming)
{
    enum { AHEAD = 16 * CACHE_LINE };
    size_t t = 0, fetched = 0;
    for (; t + FLOAT_TOKENS <= n_tokens; t += FLOAT_TOKENS, fetched += AHEAD) {
        if (fetched < tile->n_pairs * sizeof tile->words->weights[0])
            prefetch(upcoming, fetched, AHEAD);
        for (size_t row = 0; row < PANEL_ROWS; row += FLOAT_VECTORS * LANES)
            multiply_word_tile(tile, row, t, FLOAT_TOKENS);
    }
    for (; t < n_tokens; t++)
        for (size_t row = 0; row < PANEL_ROWS; row += FLOAT_VECTORS * LANES)
            multiply_word_tile(tile, row, t, 1);
}

/* It makes no product `across`, which only latent attention needs. */
INLINE void multiply_words(const RoundedProduct *p, PanelFormat format)
{
    Words *w = (Words *)p->room;
    for (size_t first = 0; first < p->columns; first += WORD_COLUMNS) {
        size_t n = min_size(WORD_COLUMNS, p->columns - first);
        WordTile tile = {w, round_up(n, WORD_GROUP) / 2, p->out, p->accumulate || first > 0};
        round_all_tokens(w, p, first, n);
        for (size_t i = 0; i < p->n_panels; i++, tile.out.data += PANEL_ROWS) {
            const uint8_t *panel = p->panels + i * p->panel_stride + panel_bytes(format, first);
            round_panel(w, format, panel, n);
            multiply_word_panel(&tile, p->n_tokens,
                                i + 1 < p->n_panels ? panel + p->panel_stride
                                : first + n < p->columns
                                    ? p->panels + panel_bytes(format, first + n)
                                    : panel + panel_bytes(format, n));
        }
    }
}

static void words_F16(const RoundedProduct *p)
{
    multiply_words(p, PANEL_F16);
}

static void words_BF16(const RoundedProduct *p)
{
    multiply_words(p, PANEL_BF16);
}
