/* AVX-512 with AMX's tile registers, which multiply 16 tokens by 16 rows in one instruction.
 *
 * A row of a tile register is a token's, and does not depend on the others. Weights are packed as
 * for any other ISA, and are arranged for the registers a piece at a time. */
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tiles.h"

#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/multiply.h"

enum { TILE_ROWS = 16, TILE_ROW_BYTES = 64 };

/* The first register of each kind. There are four for sums, and two for each operand. */
enum { SUMS = 0, TOKENS = 4, WEIGHTS = 6, TILE_REGISTERS = 8 };

typedef struct TileConfig {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

/* Shapes the registers for `tokens` tokens, and `depth` bytes of each.
 *
 * The shapes belong to the thread, and a hook or the caller may have changed them since the last
 * kernel, as PyTorch does. Loading them is slow, so each kernel first looks at what is there. */
static void configure_tiles(size_t tokens, size_t depth)
{
    TileConfig wanted = {.palette = 1}, current;
    UNROLL
    for (int i = 0; i < TILE_REGISTERS; i++) {
        wanted.rows[i] = (uint8_t)(i < WEIGHTS ? tokens : depth / QUAD);
        wanted.row_bytes[i] = (uint16_t)(i >= TOKENS && i < WEIGHTS ? depth : TILE_ROW_BYTES);
    }
    TILE_STORE_CONFIG(current);
    if (memcmp(&current, &wanted, sizeof wanted) != 0)
        TILE_LOAD_CONFIG(wanted);
}

/* The L1 cache is full of the piece in use, so the next one waits in L2. */
INLINE void prefetch_to_l2(uintptr_t address, size_t size)
{
    ROLLED
    for (uintptr_t end = address + size; address < end; address += CACHE_LINE)
        __asm__ volatile("prefetcht1 (%0)" : : "r"(address));
}

/* ---- Quantised weights ----
 *
 * The quads of an unpacked piece are already laid out as a tile register wants them. Its sums are
 * exact, and add_sum() scales them as it does those of vpdpbusd. So these kernels give the bits of
 * AVX-512's, which go on serving a few tokens.
 *
 * Each scale covers one part of a group, so the sums must leave their register after every
 * instruction. Two parts are always under way, to hide that delay. */

/* One vector of a panel's rows, times one register of tokens. */
typedef struct Strip {
    const uint8_t *panel, *x;
    size_t x_stride, n_parts;
    int vector;
    /* The register's first rows, which are not wanted, and the number of those that are. */
    size_t skipped, n_tokens;
} Strip;

INLINE size_t part_bytes(PanelFormat format)
{
    return QUANT_BLOCK / (size_t)group_parts(format);
}

#define MULTIPLY_PART(slot)                                               \
    do {                                                                  \
        TILE_ZERO(SUMS + (slot));                                         \
        TILE_LOAD(TOKENS + (slot), codes, s->x_stride);                   \
        TILE_LOAD(WEIGHTS + (slot), quads, QUAD_BYTES);                   \
        TILE_DOT_BYTES(SUMS + (slot), TOKENS + (slot), WEIGHTS + (slot)); \
    } while (0)

/* Even and odd parts have registers of their own. */
INLINE void start_part(const Strip *s, PanelFormat format, size_t part, bool odd)
{
    size_t group = part / (size_t)group_parts(format);
    size_t column = group_parts(format) == 2 && odd ? part_bytes(format) : 0;
    const int8_t *codes = ((const ActivationBlock *)s->x)[group].codes + column;
    const uint8_t *quads = s->panel + (group + 1) * panel_traits[format].block_bytes -
                           (QUANT_BLOCK - column) * PANEL_ROWS + s->vector * sizeof(Ints);
    if (odd)
        MULTIPLY_PART(1);
    else
        MULTIPLY_PART(0);
}

INLINE void scale_part(Floats totals[TILE_ROWS], const Ints *sums, const Strip *s,
                       PanelFormat format, size_t part, bool odd)
{
    size_t group = part / (size_t)group_parts(format);
    int half = group_parts(format) == 2 && odd;
    Scaling scaling =
        load_scaling(format, group_at(format, s->panel, group * QUANT_BLOCK, s->vector), half);
    const uint8_t *x = s->x + s->skipped * s->x_stride + group * sizeof(ActivationBlock);
    sums += s->skipped;
    /* The compiler must not see through the pointers. It would keep an address for each token, in
     * registers that it does not have. */
    __asm__("" : "+r"(sums));
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++) {
        if (t >= s->n_tokens)
            continue;
        x += t ? s->x_stride : 0;
        __asm__("" : "+r"(x));
        totals[t] = add_sum(totals[t], sums[t], format, scaling, half, (const ActivationBlock *)x);
    }
}

/* Gives the strip's sums to the tile, for the tokens from `first` on. */
INLINE void multiply_tile_strip(const Tile *tile, Trickle *trickle, PanelFormat format,
                                size_t first, Strip s)
{
    Strided out = {tile->out + first * tile->out_stride + s.vector * LANES, tile->out_stride};
    Floats totals[TILE_ROWS];
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++)
        totals[t] = tile->accumulate && t < s.n_tokens ? load(row_of(out, t)) : splat(0);

    Ints even[TILE_ROWS], odd[TILE_ROWS];
    start_part(&s, format, 0, false);
    if (s.n_parts > 1)
        start_part(&s, format, 1, true);
    TILE_STORE(SUMS, even, sizeof *even);
    for (size_t part = 0; part < s.n_parts; part += 2) {
        if (part + 2 < s.n_parts)
            start_part(&s, format, part + 2, false);
        if (part + 1 < s.n_parts)
            TILE_STORE(SUMS + 1, odd, sizeof *odd);
        scale_part(totals, even, &s, format, part, false);
        prefetch_to_l2((uintptr_t)tile->upcoming + trickle->fetched, trickle->step);
        trickle->fetched += trickle->step;
        if (part + 3 < s.n_parts)
            start_part(&s, format, part + 3, true);
        if (part + 2 < s.n_parts)
            TILE_STORE(SUMS, even, sizeof *even);
        if (part + 1 < s.n_parts)
            scale_part(totals, odd, &s, format, part + 1, true);
    }
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++)
        if (t < s.n_tokens)
            store(row_of(out, t), totals[t]);
}

/* A register costs about as much however few tokens it holds. With fewer than this, vpdpbusd
 * should be faster. */
INLINE size_t fewest_tile_tokens(PanelFormat format)
{
    return group_parts(format) == 1 ? 9 : 13;
}

INLINE void multiply_codes(const Tile *tile, PanelFormat format)
{
    size_t tail = tile->n_tokens % TILE_ROWS;
    size_t n_tokens = tile->n_tokens - (tail < fewest_tile_tokens(format) ? tail : 0);
    if (n_tokens < tile->n_tokens) {
        Tile rest = *tile;
        rest.x += n_tokens * rest.x_stride;
        rest.out += n_tokens * rest.out_stride;
        rest.n_tokens = tail;
        rest.upcoming_bytes = n_tokens ? 0 : rest.upcoming_bytes;
        kernels_avx512.multiply[format](&rest);
    }
    if (n_tokens == 0)
        return;

    size_t height = min_size(n_tokens, TILE_ROWS), n_parts = tile->columns / part_bytes(format);
    size_t rounds = divide_up(n_tokens, TILE_ROWS) * PANEL_VECTORS * divide_up(n_parts, 2);
    Trickle trickle = {0, divide_up(tile->upcoming_bytes, rounds)};
    configure_tiles(height, part_bytes(format));
    for (size_t first = 0; first < n_tokens; first += TILE_ROWS) {
        /* The last register takes some tokens again, rather than read past the end. */
        size_t count = min_size(n_tokens - first, TILE_ROWS), skipped = height - count;
        const uint8_t *x = tile->x + (first - skipped) * tile->x_stride;
        ROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            if (count == TILE_ROWS) /* With constants, so that this loop has no tests of them. */
                multiply_tile_strip(
                    tile, &trickle, format, first,
                    (Strip){tile->panel, x, tile->x_stride, n_parts, v, 0, TILE_ROWS});
            else
                multiply_tile_strip(
                    tile, &trickle, format, first,
                    (Strip){tile->panel, x, tile->x_stride, n_parts, v, skipped, count});
        }
    }
}

#define DEFINE_TILED(format, ...) DEFINE_PRODUCT(multiply_codes, format)
UNPACKED_PANELS(DEFINE_TILED)

/* Attention brings its 8-bit keys packed, however many queries it has. */
static void multiply_packed_bytes(const Tile *tile)
{
    enum { GROUPS = 8, COLUMNS = GROUPS * QUANT_BLOCK };
    if (tile->n_tokens < TILE_ROWS) {
        kernels_avx512.multiply[PANEL_Q8_0](tile);
        return;
    }
    _Alignas(CACHE_LINE) uint8_t piece[GROUPS * OWN_GROUP_BYTES];
    Tile part = *tile;
    part.panel = piece;
    for (size_t column = 0; column < tile->columns; column += COLUMNS) {
        part.columns = min_size(COLUMNS, tile->columns - column);
        part.x = tile->x + column / QUANT_BLOCK * sizeof(ActivationBlock);
        kernels_avx512.unpack_codes[PANEL_Q8_0](piece, tile->panel, column, column + part.columns);
        multiply_BYTES(&part);
        part.accumulate = true;
    }
}

/* ---- BF16 ----
 *
 * An instruction adds 32 products to each sum, and no vector instruction rounds as it does. So a
 * lone token takes the tile registers too. The sums go in steps of 32 terms, counted from the first
 * and padded with zeros, whatever the number of tokens.
 *
 * A step's weights are a square: 32 columns of a panel, which lie together in memory. */

enum {
    STEP_TERMS = TILE_ROW_BYTES / sizeof(uint16_t),
    PIECE_STEPS = 16,            /* Their weights take 32 kB of the L1 cache. */
    PASS_TOKENS = 2 * TILE_ROWS, /* That go through a piece together. */
    ROOM_TOKENS = 4 * PASS_TOKENS,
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

typedef void Arrange(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns);

/* For a sum in each row, whose terms are the columns. */
INLINE void pair_columns(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns,
                         PanelFormat format)
{
    UNROLL
    for (size_t k = 0; k < TILE_ROWS; k++) {
        ShortBits a = load_column(format, square, 2 * k, columns);
        ShortBits b = load_column(format, square, 2 * k + 1, columns);
        store(&out[0][k], (Floats)__builtin_shufflevector(a, b, ZIP_16(0, 32)));
        store(&out[1][k], (Floats)__builtin_shufflevector(a, b, ZIP_16(16, 32)));
    }
}

/* For a sum in each column, whose terms are the rows. Those are in pairs already, so this
 * transposes the pairs, by zipping 16 vectors with each other four times. */
INLINE void pair_rows(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns,
                      PanelFormat format)
{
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
    uintptr_t upcoming; /* Where the next piece's squares begin. */
    size_t steps, stride, square_bytes;
    size_t columns, last_columns; /* Of each square but the last, and of that. */
    bool accumulate;
} Piece;

static void arrange_step(const Piece *p, size_t step)
{
    if (step < p->steps)
        p->arrange(p->room->weights[step], p->squares + step * p->stride,
                   step + 1 < p->steps ? p->columns : p->last_columns);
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

/* A piece times one or `two` registers of tokens. The first pass arranges the weights as it goes,
 * and each pass fetches `share` bytes of every upcoming square. */
static void multiply_pass(const Piece *p, size_t pass, bool two, size_t share, Strided out)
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
        prefetch_to_l2(p->upcoming + step * p->stride + pass * share, share);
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
    size_t passes = divide_up(n_tokens, PASS_TOKENS), share = divide_up(p->square_bytes, passes);
    for (size_t pass = 0; pass < passes; pass++) {
        size_t count = min_size(PASS_TOKENS, n_tokens - pass * PASS_TOKENS);
        Strided out = {row_of(all, pass * PASS_TOKENS), all.stride};
        /* A register that is not full would write past the last token's sums. */
        bool overhangs = n_tokens > TILE_ROWS && count % TILE_ROWS != 0;
        Strided edge = {(float *)p->room->edge, PANEL_ROWS};
        if (overhangs && p->accumulate)
            copy_sums(edge, out, count);
        multiply_pass(p, pass, count > TILE_ROWS, share, overhangs ? edge : out);
        if (overhangs)
            copy_sums(out, edge, count);
    }
}

/* Up to ROOM_TOKENS tokens. A piece of them is rounded once, and then meets every panel. */
static void multiply_tokens(const RoundedProduct *r, PanelFormat format, Arrange *arrange)
{
    Piece p = {(Room *)r->room, arrange, .square_bytes = panel_bytes(format, STEP_TERMS)};
    /* The squares form a grid, and the product across it exchanges its two directions. */
    size_t terms = r->across ? r->n_panels * PANEL_ROWS : r->columns;
    size_t n_outputs = r->across ? divide_up(r->columns, STEP_TERMS) : r->n_panels;
    size_t output_stride = r->across ? p.square_bytes : r->panel_stride;
    p.stride = r->across ? r->panel_stride : p.square_bytes;
    configure_tiles(min_size(r->n_tokens, TILE_ROWS), TILE_ROW_BYTES);
    for (size_t first = 0, n; first < terms; first += n) {
        n = min_size(terms - first, PIECE_STEPS * STEP_TERMS);
        round_tokens(p.room, (Strided){r->x.data + first, r->x.stride}, r->n_tokens, n);
        p.steps = divide_up(n, STEP_TERMS);
        p.accumulate = r->accumulate || first > 0;
        const uint8_t *squares = r->panels + first / STEP_TERMS * p.stride;
        /* After the last piece, the thread's next task most likely has the rows that follow. */
        uintptr_t after = first + n < terms ? (uintptr_t)squares + p.steps * p.stride
                                            : (uintptr_t)r->panels + n_outputs * output_stride;
        for (size_t i = 0; i < n_outputs; i++) {
            p.squares = squares + i * output_stride;
            p.upcoming = i + 1 < n_outputs ? (uintptr_t)p.squares + output_stride : after;
            p.columns = r->across ? min_size(r->columns - i * STEP_TERMS, STEP_TERMS) : STEP_TERMS;
            p.last_columns = r->across ? p.columns : n - (p.steps - 1) * STEP_TERMS;
            multiply_piece(&p, r->n_tokens, (Strided){r->out.data + i * PANEL_ROWS, r->out.stride});
        }
    }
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
    static void pair##_##format(WeightTile out[PANEL_VECTORS], const uint8_t *square, size_t columns) \
    { \
        if (columns == STEP_TERMS) \
            pair(out, square, STEP_TERMS, PANEL_##format); \
        else \
            pair(out, square, columns, PANEL_##format); \
    }
#define DEFINE_ROUNDED(format, ...) \
    DEFINE_ARRANGE(pair_columns, format) DEFINE_ARRANGE(pair_rows, format) \
    static void rounded_##format(const RoundedProduct *r) \
    { multiply_rounded(*r, PANEL_##format, r->across ? pair_rows_##format : pair_columns_##format); }

ROUNDED_PANELS(DEFINE_ROUNDED)
/* clang-format on */

/* ---- The table ---- */

static bool uses_vectors(PanelFormat format)
{
    return format == PANEL_F32 || format == PANEL_F8_E4M3;
}

#define SPIN_TILES(dot)                         \
    for (size_t i = 0; i < rounds; i += 4) {    \
        dot(SUMS, TOKENS, WEIGHTS);             \
        dot(SUMS + 1, TOKENS, WEIGHTS + 1);     \
        dot(SUMS + 2, TOKENS + 1, WEIGHTS);     \
        dot(SUMS + 3, TOKENS + 1, WEIGHTS + 1); \
    }

/* A round is one instruction, on whatever the registers hold. */
static size_t spin(PanelFormat format, size_t rounds)
{
    if (uses_vectors(format))
        return kernels_avx512.spin(format, rounds);
    configure_tiles(TILE_ROWS, TILE_ROW_BYTES);
    if (panel_is_float(format)) {
        SPIN_TILES(TILE_DOT_BF16)
        return rounds * TILE_ROWS * LANES * STEP_TERMS;
    }
    SPIN_TILES(TILE_DOT_BYTES)
    return rounds * TILE_ROWS * LANES * TILE_ROW_BYTES;
}

static const char *instructions(PanelFormat format)
{
    if (uses_vectors(format))
        return kernels_avx512.instructions(format);
    return panel_is_float(format) ? "AMX tdpbf16ps" : "AMX tdpbsud";
}

/* clang-format off */
#define SET_MULTIPLY(format, ...) kernels->multiply[PANEL_##format] = multiply_##format;
/* No rounded product skips zeros. Without a sparse kernel, nobody spends time listing them. */
#define SET_ROUNDED(format, ...) \
    kernels->multiply_rounded[PANEL_##format] = rounded_##format; \
    kernels->multiply_sparse[PANEL_##format] = NULL;

void extend_amx(Kernels *kernels)
{
    *kernels = kernels_avx512;
    UNPACKED_PANELS(SET_MULTIPLY) ROUNDED_PANELS(SET_ROUNDED)
    kernels->multiply[PANEL_Q8_0] = multiply_packed_bytes;
    kernels->spin = spin;
    kernels->instructions = instructions;
}
/* clang-format on */
