/* Weights and cache entries of 16 bits or fewer, on AMX's tiles of BF16.
 *
 * An instruction adds 32 products to each sum. The sums go in such steps, counted from the first
 * term and padded with zeros, whatever the number of tokens.
 *
 * A step's weights are a square: 32 columns of a panel, which lie together in memory. */

enum {
    STEP_TERMS = TILE_ROW_BYTES / sizeof(uint16_t),
    PIECE_STEPS = 16,            /* Their weights take 32 kB of the L1 cache. */
    PASS_TOKENS = 2 * TILE_ROWS, /* That go through a piece together. */
    ROOM_TOKENS = MOST_TASK_TOKENS,
    /* A tile load waits for earlier stores to reach the cache, so weights are arranged early. */
    STEPS_AHEAD = 2,
};

/* Row k has terms 2 k and 2 k + 1 of each of 16 sums. */
typedef Bits WeightTile[TILE_ROWS];

typedef struct Room {
    WeightTile weights[PIECE_STEPS][PANEL_VECTORS];
    ShortBits tokens[ROOM_TOKENS * PIECE_STEPS]; /* [tokens / 16][steps][16] */
    float edge[PASS_TOKENS][PANEL_ROWS];         /* The sums of registers that are not full. */
} Room;

_Static_assert(sizeof(Room) <= ROUNDING_FLOATS * sizeof(float), "callers leave this much room");

/* To the nearest, with ties to even. Denormals become zero. */
INLINE ShortBits to_bf16(Floats first, Floats second)
{
    return (ShortBits)_mm512_cvtne2ps_pbh(second, first);
}

/* `terms` floats of each of `n_tokens` rows. */
static void round_tokens(Room *room, Strided x, size_t n_tokens, size_t terms)
{
    size_t steps = divide_up(terms, STEP_TERMS), tail = terms % STEP_TERMS;
    for (size_t t = 0; t < n_tokens; t++) {
        ShortBits *out = room->tokens + t / TILE_ROWS * steps * TILE_ROWS + t % TILE_ROWS;
        const float *row = row_of(x, t);
        for (size_t i = 0; i < terms / STEP_TERMS; i++, row += STEP_TERMS, out += TILE_ROWS)
            store(out, (Floats)to_bf16(load(row), load(row + LANES)));
        if (tail)
            store(out, (Floats)to_bf16(load_at(row, 0, tail),
                                       tail > LANES ? load_at(row, LANES, tail) : splat(0)));
    }
}

/* Column `index` of a square that has only `columns`. */
INLINE ShortBits load_column(PanelFormat format, const uint8_t *square, size_t index,
                             size_t columns)
{
    if (index >= columns)
        return (ShortBits){0};
    const uint8_t *column = square + panel_bytes(format, index);
    if (format == PANEL_BF16)
        return (ShortBits)load_ints(column);
    return to_bf16(load_weights(format, column, 0), load_weights(format, column, 1));
}

/* The indices that interleave two vectors of `n` elements, from element `i` of each. */
#define ZIP_2(i, n) (i), (i) + (n), (i) + 1, (i) + 1 + (n)
#define ZIP_8(i, n) ZIP_2(i, n), ZIP_2((i) + 2, n), ZIP_2((i) + 4, n), ZIP_2((i) + 6, n)
#define ZIP_16(i, n) ZIP_8(i, n), ZIP_8((i) + 8, n)

typedef void Arrange(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns,
                     bool streams);

/* For a sum in each row, whose terms are the columns. */
INLINE void pair_columns(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns,
                         bool streams, PanelFormat format)
{
    UNROLL
    for (size_t k = 0; k < TILE_ROWS; k++) {
        if (streams && k % 2 == 0)
            stream_ahead((uintptr_t)square + panel_bytes(format, 2 * k), panel_bytes(format, 4),
                         SHORT_STREAM);
        ShortBits a = load_column(format, square, 2 * k, columns);
        ShortBits b = load_column(format, square, 2 * k + 1, columns);
        store(&out[0][k], (Floats)__builtin_shufflevector(a, b, ZIP_16(0, 32)));
        store(&out[1][k], (Floats)__builtin_shufflevector(a, b, ZIP_16(16, 32)));
    }
}

/* For a sum in each column, whose terms are the rows. Those are in pairs already, so this
 * transposes the pairs, by zipping 16 vectors with each other four times. */
INLINE void pair_rows(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns,
                      bool streams, PanelFormat format)
{
    (void)streams;
    ROLLED
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        Bits x[LANES], zipped[LANES];
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            x[i] = (Bits)load_column(format, square, v * LANES + i, columns);
        UNROLL
        for (int round = 0; round < 4; round++) {
            UNROLL
            for (size_t i = 0; i < LANES / 2; i++) {
                zipped[2 * i] = __builtin_shufflevector(x[i], x[i + LANES / 2], ZIP_8(0, 16));
                zipped[2 * i + 1] = __builtin_shufflevector(x[i], x[i + LANES / 2], ZIP_8(8, 16));
            }
            UNROLL
            for (size_t i = 0; i < LANES; i++)
                x[i] = zipped[i];
        }
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            store(&out[v][i], (Floats)x[i]);
    }
}

/* Up to PIECE_STEPS squares, which all add to the same 32 sums of each token. */
typedef struct Piece {
    Room *room;
    Arrange *arrange;
    const uint8_t *squares;
    Prefetches *ahead; /* NULL for a few tokens, which stream their panel instead. */
    size_t steps, stride, square_bytes;
    size_t columns, last_columns; /* Of each square but the last, and of that. */
    bool accumulate;
} Piece;

static void arrange_step(const Piece *p, size_t step)
{
    if (step < p->steps)
        p->arrange(p->room->weights[step], p->squares + step * p->stride,
                   step + 1 < p->steps ? p->columns : p->last_columns, !p->ahead);
}

/* Starts the sums of the first or the second register of tokens. */
#define BEGIN_SUMS(half)                                                                     \
    do {                                                                                     \
        if (p->accumulate) {                                                                 \
            TILE_LOAD(SUMS + 2 * (half), row_of(out, (half)*TILE_ROWS), stride);             \
            TILE_LOAD(SUMS + 2 * (half) + 1, row_of(out, (half)*TILE_ROWS) + LANES, stride); \
        } else {                                                                             \
            TILE_ZERO(SUMS + 2 * (half));                                                    \
            TILE_ZERO(SUMS + 2 * (half) + 1);                                                \
        }                                                                                    \
    } while (0)

/* A piece times one or `two` registers of tokens. The first pass arranges the weights as it goes.
 */
static void multiply_pass(const Piece *p, size_t pass, bool two, Strided out)
{
    size_t steps = p->steps, stride = out.stride * sizeof(float);
    const ShortBits *tokens = p->room->tokens + pass * PASS_TOKENS * steps;
    BEGIN_SUMS(0);
    if (two)
        BEGIN_SUMS(1);
    for (size_t step = 0; pass == 0 && step < STEPS_AHEAD; step++)
        arrange_step(p, step);
    for (size_t step = 0; step < steps; step++, tokens += TILE_ROWS) {
        TILE_STREAM(TOKENS, tokens, TILE_ROW_BYTES);
        TILE_LOAD(WEIGHTS, p->room->weights[step][0], TILE_ROW_BYTES);
        TILE_DOT_BF16(SUMS, TOKENS, WEIGHTS);
        TILE_LOAD(WEIGHTS + 1, p->room->weights[step][1], TILE_ROW_BYTES);
        TILE_DOT_BF16(SUMS + 1, TOKENS, WEIGHTS + 1);
        if (two) {
            TILE_STREAM(TOKENS + 1, tokens + steps * TILE_ROWS, TILE_ROW_BYTES);
            TILE_DOT_BF16(SUMS + 2, TOKENS + 1, WEIGHTS);
            TILE_DOT_BF16(SUMS + 3, TOKENS + 1, WEIGHTS + 1);
        }
        if (p->ahead) {
            fetch_ahead(&p->ahead->weights);
            fetch_ahead(&p->ahead->tokens);
        }
        if (pass == 0)
            arrange_step(p, step + STEPS_AHEAD);
    }
    TILE_STORE(SUMS, out.data, stride);
    TILE_STORE(SUMS + 1, out.data + LANES, stride);
    if (two) {
        TILE_STORE(SUMS + 2, row_of(out, TILE_ROWS), stride);
        TILE_STORE(SUMS + 3, row_of(out, TILE_ROWS) + LANES, stride);
    }
}

static void copy_sums(Strided to, Strided from, size_t n_tokens)
{
    for (size_t t = 0; t < n_tokens; t++)
        memcpy(row_of(to, t), row_of(from, t), PANEL_ROWS * sizeof(float));
}

static void multiply_piece(const Piece *p, size_t n_tokens, Strided all)
{
    size_t passes = divide_up(n_tokens, PASS_TOKENS);
    for (size_t pass = 0; pass < passes; pass++) {
        size_t count = min_size(PASS_TOKENS, n_tokens - pass * PASS_TOKENS);
        Strided out = {row_of(all, pass * PASS_TOKENS), all.stride};
        /* A register that is not full would write past the last token's sums. */
        bool overhangs = n_tokens > TILE_ROWS && count % TILE_ROWS != 0;
        Strided edge = {(float *)p->room->edge, PANEL_ROWS};
        if (overhangs && p->accumulate)
            copy_sums(edge, out, count);
        multiply_pass(p, pass, count > TILE_ROWS, overhangs ? edge : out);
        if (overhangs)
            copy_sums(out, edge, count);
    }
}

/* Up to ROOM_TOKENS tokens. A piece of them is rounded once, and then meets every panel. */
static void multiply_tokens(const RoundedProduct *r, PanelFormat format, Arrange *arrange)
{
    Prefetches ahead;
    Piece p = {(Room *)r->room, arrange,
               .ahead = r->n_tokens <= DIRECT_TOKENS && !r->across ? NULL : &ahead,
               .square_bytes = panel_bytes(format, STEP_TERMS)};
    /* The squares form a grid, and the product across it exchanges its two directions. */
    size_t terms = r->across ? r->n_panels * PANEL_ROWS : r->columns;
    size_t n_outputs = r->across ? divide_up(r->columns, STEP_TERMS) : r->n_panels;
    size_t output_stride = r->across ? p.square_bytes : r->panel_stride;
    p.stride = r->across ? r->panel_stride : p.square_bytes;
    configure_tiles(min_size(r->n_tokens, TILE_ROWS), TILE_ROW_BYTES, TOKENS);
    for (size_t first = 0, n; first < terms; first += n) {
        n = min_size(terms - first, PIECE_STEPS * STEP_TERMS);
        round_tokens(p.room, (Strided){r->x.data + first, r->x.stride}, r->n_tokens, n);
        p.steps = divide_up(n, STEP_TERMS);
        p.accumulate = r->accumulate || first > 0;
        const uint8_t *squares = r->panels + first / STEP_TERMS * p.stride;
        /* After the last piece, the thread's next task most likely has the rows that follow. */
        uintptr_t after = first + n < terms ? (uintptr_t)squares + p.steps * p.stride
                                            : (uintptr_t)r->panels + n_outputs * output_stride;
        size_t n_calls = divide_up(r->n_tokens, PASS_TOKENS) * p.steps;
        size_t next_terms = min_size(terms - first - n, PIECE_STEPS * STEP_TERMS);
        ahead.tokens = plan_ahead((uintptr_t)(r->x.data + first + n), next_terms * sizeof(float),
                                  r->x.stride * sizeof(float), r->n_tokens, n_calls * n_outputs);
        for (size_t i = 0; i < n_outputs; i++) {
            p.squares = squares + i * output_stride;
            ahead.weights =
                plan_ahead(i + 1 < n_outputs ? (uintptr_t)p.squares + output_stride : after,
                           p.square_bytes, p.stride, p.steps, n_calls);
            p.columns = r->across ? min_size(r->columns - i * STEP_TERMS, STEP_TERMS) : STEP_TERMS;
            p.last_columns = r->across ? p.columns : n - (p.steps - 1) * STEP_TERMS;
            multiply_piece(&p, r->n_tokens, (Strided){r->out.data + i * PANEL_ROWS, r->out.stride});
        }
    }
}

/* For a few tokens, arranging the weights would take longer than memory does to deliver them. So
 * these use vectors, in the instruction's own order: a step's even terms make one sum and its odd
 * terms another, and the two are added to each other and then to the total. */
enum {
    VECTOR_TOKENS = 4,
    VECTOR_COLUMNS = ROUNDING_FLOATS / VECTOR_TOKENS / STEP_TERMS * STEP_TERMS
};

/* The first sum has no room for an F16's last three bits, so it rounds as to_bf16() would. */
INLINE Floats load_rounded(PanelFormat format, const uint8_t *column, int v)
{
    Floats w = load_weights(format, column, v);
    return format == PANEL_BF16
               ? w
               : multiply_add(w, splat(-0x1p16f), multiply_add(w, splat(0x1p16f), w));
}

typedef Floats VectorSums[VECTOR_TOKENS][PANEL_VECTORS];

/* `x` has each step's terms for one token after another. */
INLINE void add_term(VectorSums sums, PanelFormat format, const uint8_t *column, const float *x,
                     int tokens)
{
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
        Floats w = load_rounded(format, column, v);
        UNROLL
        for (int t = 0; t < tokens; t++)
            sums[t][v] = multiply_add(w, splat(x[t * STEP_TERMS]), sums[t][v]);
    }
}

INLINE void stream_panel(const RoundedProduct *r, PanelFormat format, const uint8_t *column,
                         float *out, int tokens)
{
    for (int t = 0; t < tokens && !r->accumulate; t++)
        memset(out + t * r->out.stride, 0, PANEL_ROWS * sizeof *out);
    for (size_t first = 0; first < r->columns; first += STEP_TERMS) {
        size_t n = min_size(STEP_TERMS, r->columns - first);
        const float *x = r->room + first * tokens;
        VectorSums even = {0}, odd = {0};
        for (size_t pair = 0; pair < n / 2; pair++, x += 2, column += panel_bytes(format, 2)) {
            stream_ahead((uintptr_t)column, panel_bytes(format, 2), SHORT_STREAM);
            add_term(even, format, column, x, tokens);
            add_term(odd, format, column + panel_bytes(format, 1), x + 1, tokens);
        }
        if (n % 2)
            add_term(even, format, column, x, tokens);
        UNROLL
        for (int i = 0; i < tokens * PANEL_VECTORS; i++) {
            int t = i / PANEL_VECTORS, v = i % PANEL_VECTORS;
            float *total = out + t * r->out.stride + v * LANES;
            store(total, load(total) + (even[t][v] + odd[t][v]));
        }
    }
}

INLINE void multiply_few(const RoundedProduct *r, PanelFormat format)
{
    float *rounded = r->room;
    for (size_t first = 0; first < r->columns; first += STEP_TERMS) {
        for (size_t t = 0; t < r->n_tokens; t++, rounded += STEP_TERMS) {
            const float *x = row_of(r->x, t);
            ShortBits both = to_bf16(
                load_at(x, first, r->columns),
                first + LANES < r->columns ? load_at(x, first + LANES, r->columns) : splat(0));
            store(rounded, load_bf16(&both));
            store(rounded + LANES, load_bf16((const uint16_t *)&both + LANES));
        }
    }
    for (size_t i = 0; i < r->n_panels; i++) {
        const uint8_t *panel = r->panels + i * r->panel_stride;
        float *out = r->out.data + i * PANEL_ROWS;
        if (r->n_tokens == 1)
            stream_panel(r, format, panel, out, 1);
        else if (r->n_tokens == 2)
            stream_panel(r, format, panel, out, 2);
        else if (r->n_tokens == 3)
            stream_panel(r, format, panel, out, 3);
        else
            stream_panel(r, format, panel, out, 4);
    }
}

INLINE bool takes_vectors(const RoundedProduct *r, PanelFormat format)
{
    return format != PANEL_SCALED_BYTES && !r->across && r->n_tokens <= VECTOR_TOKENS &&
           r->columns <= VECTOR_COLUMNS;
}

static void multiply_rounded(RoundedProduct r, PanelFormat format, Arrange *arrange)
{
    size_t n_tokens = r.n_tokens;
    Strided x = r.x, out = r.out;
    for (size_t first = 0; first < n_tokens; first += ROOM_TOKENS) {
        r.n_tokens = min_size(n_tokens - first, ROOM_TOKENS);
        r.x.data = row_of(x, first);
        r.out.data = row_of(out, first);
        multiply_tokens(&r, format, arrange);
    }
}

/* clang-format off */
#define ROUNDED_PANELS(X) X(F16, ) X(BF16, ) X(SCALED_BYTES, )

/* A whole square gets code of its own, which tests no column. */
#define DEFINE_ARRANGE(pair, format) \
    static void pair##_##format(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns, bool streams) \
    { \
        if (columns == STEP_TERMS) \
            pair(out, square, STEP_TERMS, streams, PANEL_##format); \
        else \
            pair(out, square, columns, streams, PANEL_##format); \
    }
#define DEFINE_ROUNDED(format, ...) \
    DEFINE_ARRANGE(pair_columns, format) DEFINE_ARRANGE(pair_rows, format) \
    static void rounded_##format(const RoundedProduct *r) \
    { \
        if (takes_vectors(r, PANEL_##format)) \
            multiply_few(r, PANEL_##format); \
        else \
            multiply_rounded(*r, PANEL_##format, r->across ? pair_rows_##format : pair_columns_##format); \
    }

ROUNDED_PANELS(DEFINE_ROUNDED)
/* clang-format on */
