/* AVX-512 with AMX's tile registers, which multiply 16 tokens by 16 rows in one instruction.
 *
 * A row of a tile register is a token's, and does not depend on the others. Weights are packed as
 * for any other ISA, and are arranged for the registers a piece at a time. */
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tiles.h"

#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/quantize.h"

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

/* Rows of memory to bring into the L2 cache, a few lines at a time. The L1 cache is full of the
 * piece in use, and a burst of prefetches would stall the arithmetic until memory had answered. */
typedef struct Ahead {
    uintptr_t at, row_end;
    size_t row_bytes, stride, rows_left;
    size_t step; /* The bytes for each call of fetch_ahead(). */
} Ahead;

/* It takes up to `n_calls`, or one for each row if that is more. */
INLINE Ahead plan_ahead(uintptr_t first, size_t row_bytes, size_t stride, size_t rows,
                        size_t n_calls)
{
    if (stride == row_bytes || rows <= 1) {
        row_bytes *= rows;
        rows = 1;
    }
    size_t step = divide_up(row_bytes, max_size(n_calls / rows, 1));
    return (Ahead){first, first + row_bytes, row_bytes, stride, rows - 1, step};
}

/* It stops at the end of a row. */
INLINE void fetch_ahead(Ahead *a)
{
    uintptr_t at = a->at, end = min_size(at + a->step, a->row_end);
    for (; at < end; at += CACHE_LINE)
        __asm__ volatile("prefetcht1 (%0)" : : "r"(at));
    a->at = at;
    if (at >= a->row_end && a->rows_left) {
        a->rows_left--;
        a->row_end += a->stride;
        a->at = a->row_end - a->row_bytes;
    }
}

typedef struct Prefetches {
    Ahead weights, tokens;
    bool is_urgent; /* With few tokens the weights are used up quickly, so they are fetched more
                       often. */
} Prefetches;

/* ---- Quantised weights ----
 *
 * The quads of an unpacked piece are already laid out as a tile register wants them. Each scale
 * covers one part of a group, so the sums must leave their register after every instruction, and be
 * scaled with vectors. That is what bounds the speed: while the tiles work, a core makes only one
 * floating-point vector operation in a cycle, though integer ones still come free. So a sum becomes
 * a float by an integer addition, and two multiply-adds do the rest.
 *
 * A few tokens go through AVX-512's kernels, whose add_sum() multiplies in another order. Both give
 * the same bits because this ISA's activations have scales of only seven bits. A sum or a weight's
 * scale has at most 17, so their products with such a scale are exact. */

/* A round is four parts, one for each register of sums. */
enum { PIECE_GROUPS = 8, ROUND_PARTS = 4, ROOM_GROUPS = 320 };

/* A token's scale, that times -ROUNDER, and its offset for each part. */
typedef float Factors __attribute__((vector_size(16)));

/* One group of a register of tokens. */
typedef struct TokenGroup {
    int8_t codes[TILE_ROWS][QUANT_BLOCK];
    Factors factors[TILE_ROWS];
} TokenGroup;

typedef struct CodeRoom {
    Ints sums[ROUND_PARTS][TILE_ROWS];
    uint8_t piece[PIECE_GROUPS * (4 + BLOCK_QUADS) * QUAD_BYTES];
    TokenGroup tokens[ROOM_GROUPS]; /* [pieces][registers][groups] */
} CodeRoom;

_Static_assert(sizeof(CodeRoom) <= ROUNDING_FLOATS * sizeof(float), "callers leave this much room");

static void quantize(ActivationBlock *out, const float *x, size_t n)
{
    quantize_blocks(out, x, n, true);
}

INLINE size_t round_groups(PanelFormat format)
{
    return ROUND_PARTS / (size_t)group_parts(format);
}

/* Takes `groups` of each token, and pads them with zeros to whole rounds. The rest of the last
 * register keeps whatever the room held, and its sums are not used. */
INLINE void gather_tokens(TokenGroup *out, const uint8_t *x, size_t x_stride, size_t n_tokens,
                          size_t groups, PanelFormat format)
{
    static const ActivationBlock zeros;
    size_t padded = round_up(groups, round_groups(format));
    for (size_t first = 0; first < n_tokens; first += TILE_ROWS, x += TILE_ROWS * x_stride) {
        size_t count = min_size(TILE_ROWS, n_tokens - first);
        for (size_t group = 0; group < padded; group++, out++) {
            const uint8_t *in = group < groups ? x + group * sizeof zeros : (const uint8_t *)&zeros;
            size_t stride = group < groups ? x_stride : 0;
            for (size_t t = 0; t < count; t++)
                memcpy(out->codes[t], ((const ActivationBlock *)(in + t * stride))->codes,
                       QUANT_BLOCK);
            for (size_t t = 0; t < count; t++) {
                Factors f;
                memcpy(&f, in + t * stride, sizeof f);
                f = group_parts(format) == 1 ? __builtin_shufflevector(f, f, 0, 0, 1, 1)
                                             : __builtin_shufflevector(f, f, 0, 0, 2, 3);
                out->factors[t] = f * (Factors){1, -ROUNDER, 1, 1};
            }
        }
    }
}

/* Makes the codes of a format without a minimum signed, so that its sums need no offset. Then pads
 * the piece to whole rounds. */
INLINE void prepare_piece(uint8_t *piece, size_t groups, PanelFormat format)
{
    typedef uint8_t Codes __attribute__((vector_size(sizeof(Ints))));
    uint8_t zero = (uint8_t)(format == PANEL_BYTES ? BYTES_OFFSET : zero_code(format));
    size_t size = panel_traits[format].block_bytes;
    for (size_t group = 1; !has_minimum(format) && group <= groups; group++) {
        uint8_t *codes = piece + group * size - BLOCK_QUADS * QUAD_BYTES;
        UNROLL
        for (size_t at = 0; at < BLOCK_QUADS * QUAD_BYTES; at += sizeof(Ints))
            store(codes + at, (Floats)((Codes)load_ints(codes + at) - zero));
    }
    if (groups % round_groups(format))
        memset(piece + groups * size, 0, (round_up(groups, round_groups(format)) - groups) * size);
}

/* Where a round's operands begin. It takes one vector of a piece's rows. */
typedef struct Round {
    const TokenGroup *x;
    const uint8_t *weights;
} Round;

#define START_PART(slot)                                                          \
    case slot:                                                                    \
        TILE_ZERO(SUMS + (slot));                                                 \
        TILE_LOAD(TOKENS + (slot) % 2, codes, QUANT_BLOCK);                       \
        TILE_LOAD(WEIGHTS + (slot) % 2, quads, QUAD_BYTES);                       \
        TILE_DOT_BYTES(SUMS + (slot), TOKENS + (slot) % 2, WEIGHTS + (slot) % 2); \
        TILE_STORE(SUMS + ((slot) ^ 2), room->sums[(slot) ^ 2], sizeof(Ints));    \
        break;

/* Starts part `i` of a round, and stores the sums of the part before last. */
INLINE void start_part(CodeRoom *room, Round r, int i, PanelFormat format)
{
    int parts = group_parts(format);
    size_t group = (size_t)(i / parts), column = (size_t)(i % parts * QUANT_BLOCK / parts);
    const int8_t *codes = r.x[group].codes[0] + column;
    const uint8_t *quads = r.weights + (group + 1) * panel_traits[format].block_bytes -
                           (QUANT_BLOCK - column) * PANEL_ROWS;
    switch (i) {
        START_PART(0) START_PART(1) START_PART(2) START_PART(3)
    }
}

INLINE void scale_part(Floats totals[TILE_ROWS], size_t n_tokens, const CodeRoom *room, Round r,
                       int i, PanelFormat format)
{
    int group = i / group_parts(format), part = i % group_parts(format);
    const uint8_t *scales = r.weights + group * panel_traits[format].block_bytes;
    Floats scale = load(scales + (has_minimum(format) ? 2 : 1) * part * QUAD_BYTES);
    Floats min = has_minimum(format) ? load(scales + (2 * part + 1) * QUAD_BYTES) : splat(0);
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++) {
        if (t >= n_tokens)
            continue;
        const float *f = (const float *)&r.x[group].factors[t];
        Floats raised = (Floats)(room->sums[i][t] + (Ints)splat(ROUNDER));
        totals[t] = multiply_add(multiply_add(raised, splat(f[0]), splat(f[1])), scale, totals[t]);
        if (has_minimum(format))
            totals[t] = multiply_add(min, splat(f[2 + part]), totals[t]);
        FINISH_HERE(totals[t]);
    }
}

/* One vector of a piece's rows times the first `n_tokens` of a register. The tile instructions run
 * a round ahead of the scaling, to hide their delay. So the first round has been started already,
 * and this starts the first of the `following` strip. */
INLINE void multiply_strip(CodeRoom *room, Prefetches *ahead, PanelFormat format, Round r,
                           size_t n_rounds, Round following, size_t n_tokens, Strided out,
                           bool accumulate)
{
    Floats totals[TILE_ROWS];
    const float *from = out.data;
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++, from += t < n_tokens ? out.stride : 0) {
        __asm__("" : "+r"(from)); /* Or the compiler would keep an address for each token. */
        totals[t] = accumulate ? load(from) : splat(0);
    }
    for (size_t left = n_rounds; left > 0; left--) {
        Round next = {r.x + round_groups(format),
                      r.weights + round_groups(format) * panel_traits[format].block_bytes};
        next = left > 1 ? next : following;
        UNROLL
        for (int i = 0; i < ROUND_PARTS; i++) {
            start_part(room, next, i, format);
            scale_part(totals, n_tokens, room, r, i, format);
        }
        if (ahead->is_urgent)
            fetch_ahead(&ahead->weights);
        r = next;
    }
    if (!ahead->is_urgent)
        fetch_ahead(&ahead->weights);
    fetch_ahead(&ahead->tokens);
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++, out.data += t < n_tokens ? out.stride : 0) {
        __asm__("" : "+r"(out.data));
        if (t < n_tokens)
            store(out.data, totals[t]);
    }
}

INLINE void multiply_code_piece(CodeRoom *room, Prefetches *ahead, PanelFormat format,
                                const TokenGroup *x, size_t n_rounds, size_t n_tokens, Strided out,
                                bool accumulate)
{
    Round r = {x, room->piece};
    UNROLL
    for (int i = 0; i < ROUND_PARTS; i++)
        start_part(room, r, i, format);
    for (size_t first = 0; first < n_tokens; first += TILE_ROWS) {
        size_t count = n_tokens - first;
        ROLLED
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            Strided strip = {row_of(out, first) + v * LANES, out.stride};
            Round following = {r.x, room->piece + (v + 1) % PANEL_VECTORS * sizeof(Ints)};
            if (v + 1 == PANEL_VECTORS && count > TILE_ROWS)
                following.x += n_rounds * round_groups(format);
            if (count >= TILE_ROWS) /* With a constant, so that this loop has no tests of it. */
                multiply_strip(room, ahead, format, r, n_rounds, following, TILE_ROWS, strip,
                               accumulate);
            else
                multiply_strip(room, ahead, format, r, n_rounds, following, count, strip,
                               accumulate);
            r = following;
        }
    }
}

INLINE size_t block_bytes(size_t columns)
{
    return columns / QUANT_BLOCK * sizeof(ActivationBlock);
}

/* A span of the tokens' columns is gathered once, and then meets every panel. For many tokens that
 * is one piece. A few, which memory bounds, take as many as fit, and so read a panel straight
 * through. */
INLINE void multiply_codes(const BlockProduct *b, PanelFormat format)
{
    enum { COLUMNS = PIECE_GROUPS * QUANT_BLOCK };
    CodeRoom *room = (CodeRoom *)b->room;
    size_t n_registers = divide_up(b->n_tokens, TILE_ROWS), n_strips = n_registers * PANEL_VECTORS;
    bool is_urgent = n_registers <= 2;
    size_t span = (is_urgent ? ROOM_GROUPS / (n_registers * PIECE_GROUPS) : 1) * COLUMNS;
    size_t piece_bytes = panel_bytes(b->format, COLUMNS),
           distance = (is_urgent ? 2 : 1) * piece_bytes;
    configure_tiles(TILE_ROWS, QUANT_BLOCK / (size_t)group_parts(format));
    for (size_t first = 0, end; first < b->columns; first = end) {
        end = min_size(first + span, b->columns);
        for (size_t column = first; column < end; column += COLUMNS)
            gather_tokens(room->tokens + (column - first) / QUANT_BLOCK * n_registers,
                          b->x + block_bytes(column), b->x_stride, b->n_tokens,
                          min_size(COLUMNS, end - column) / QUANT_BLOCK, format);
        size_t n_calls = b->n_panels * divide_up(end - first, COLUMNS) * n_strips;
        Prefetches ahead = {.is_urgent = is_urgent};
        ahead.tokens = plan_ahead((uintptr_t)b->x + block_bytes(end),
                                  block_bytes(min_size(span, b->columns - end)), b->x_stride,
                                  b->n_tokens, n_calls);
        size_t start = panel_bytes(b->format, first), size = panel_bytes(b->format, end) - start;
        for (size_t i = 0; i < b->n_panels; i++) {
            const uint8_t *panel = b->panels + i * b->panel_stride;
            /* After the last piece, the thread's next task most likely has the rows that follow. */
            uintptr_t next = i + 1 < b->n_panels ? (uintptr_t)panel + b->panel_stride + start
                             : end < b->columns  ? (uintptr_t)b->panels + start + size
                             : b->upcoming       ? (uintptr_t)b->upcoming
                                                 : (uintptr_t)panel + b->panel_stride;
            for (size_t column = first, at = distance; column < end;
                 column += COLUMNS, at += piece_bytes) {
                size_t groups = min_size(COLUMNS, end - column) / QUANT_BLOCK;
                size_t n_rounds = divide_up(groups, round_groups(format));
                ahead.weights =
                    plan_ahead(at < size ? (uintptr_t)panel + start + at : next + at - size,
                               piece_bytes, 0, 1, n_strips * (ahead.is_urgent ? n_rounds : 1));
                kernels_avx512.unpack_codes[b->format](room->piece, panel, column,
                                                       column + groups * QUANT_BLOCK);
                prepare_piece(room->piece, groups, format);
                multiply_code_piece(room, &ahead, format,
                                    room->tokens + (column - first) / QUANT_BLOCK * n_registers,
                                    n_rounds, b->n_tokens,
                                    (Strided){b->out.data + i * PANEL_ROWS, b->out.stride},
                                    b->accumulate || column > 0);
            }
        }
    }
}

/* clang-format off */
#define DEFINE_TILED(format, ...) \
    static void tiled_##format(const BlockProduct *b) { multiply_codes(b, PANEL_##format); }
#define TILED(format, ...) [PANEL_##format] = tiled_##format,
UNPACKED_PANELS(DEFINE_TILED)
static void (*const tiled[PANEL_FORMAT_COUNT])(const BlockProduct *) = {UNPACKED_PANELS(TILED)};
/* clang-format on */

static void multiply_many(const BlockProduct *b)
{
    tiled[panel_traits[b->format].unpacked](b);
}

/* ---- BF16 ----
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
        if (streams)
            stream_two_lines((uintptr_t)square + panel_bytes(format, 2 * k));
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
            stream_two_lines((uintptr_t)column);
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
    return panel_is_float(format) ? "AMX tdpbf16ps" : "AMX tdpbssd";
}

/* clang-format off */
/* No rounded product skips zeros. Without a sparse kernel, nobody spends time listing them. */
#define SET_ROUNDED(format, ...) \
    kernels->multiply_rounded[PANEL_##format] = rounded_##format; \
    kernels->multiply_sparse[PANEL_##format] = NULL;

void extend_amx(Kernels *kernels)
{
    *kernels = kernels_avx512;
    ROUNDED_PANELS(SET_ROUNDED)
    kernels->multiply_many = multiply_many;
    kernels->quantize = quantize;
    kernels->task = (TaskShape){TASK_TOKENS, MOST_TASK_WIDTH};
    kernels->spin = spin;
    kernels->instructions = instructions;
}
/* clang-format on */
