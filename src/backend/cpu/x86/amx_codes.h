/* Quantised weights on AMX's tiles of bytes.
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

/* While a core's other thread is busy, a tile load takes four times as long. So four registers hold
 * four parts of 16 tokens, and stay while every vector of a piece's rows meets them in a round.
 * That leaves two registers for weights and two for sums. */
enum { ROUND_PARTS = 4, CODE_SUMS = 0, CODE_TOKENS = 2, CODE_WEIGHTS = 6 };
enum { PIECE_GROUPS = 8, PIECE_PANELS = 2, ROOM_GROUPS = 256 };
enum { PIECE_PANEL_BYTES = PIECE_GROUPS * (4 + BLOCK_QUADS) * QUAD_BYTES };

/* A token's scale, that times -ROUNDER, and its offset for each part. */
typedef float Factors __attribute__((vector_size(16)));

/* One group of a register of tokens. */
typedef struct TokenGroup {
    int8_t codes[TILE_ROWS][QUANT_BLOCK];
    Factors factors[TILE_ROWS];
} TokenGroup;

typedef struct CodeRoom {
    Ints sums[ROUND_PARTS][TILE_ROWS];
    uint8_t piece[PIECE_PANELS][PIECE_PANEL_BYTES];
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
    bool has_new_tokens;
} Round;

#define START_PART(slot)                                                                         \
    case slot:                                                                                   \
        if (r.has_new_tokens)                                                                    \
            TILE_LOAD(CODE_TOKENS + (slot), codes, QUANT_BLOCK);                                 \
        TILE_LOAD(CODE_WEIGHTS + (slot) % 2, quads, QUAD_BYTES);                                 \
        TILE_STORE(CODE_SUMS + (slot) % 2, room->sums[(slot) ^ 2], sizeof(Ints));                \
        TILE_ZERO(CODE_SUMS + (slot) % 2);                                                       \
        TILE_DOT_BYTES(CODE_SUMS + (slot) % 2, CODE_TOKENS + (slot), CODE_WEIGHTS + (slot) % 2); \
        break;

/* Starts part `i` of a round, in the register that the sums of the part before last leave. Loads
 * come first, since they need not wait for those. */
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

/* Adds a round to the totals of the first `n_tokens` of its register. The tile instructions run a
 * round ahead of the scaling, to hide their delay. So `r` has been started already, and this starts
 * the `next`. */
INLINE void add_round(CodeRoom *room, PanelFormat format, Round r, Round next, size_t n_tokens,
                      Strided out)
{
    Floats totals[TILE_ROWS];
    const float *from = out.data;
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++, from += t < n_tokens ? out.stride : 0) {
        __asm__("" : "+r"(from)); /* Or the compiler would keep an address for each token. */
        totals[t] = load(from);
    }
    UNROLL
    for (int i = 0; i < ROUND_PARTS; i++) {
        start_part(room, next, i, format);
        scale_part(totals, n_tokens, room, r, i, format);
    }
    UNROLL
    for (size_t t = 0; t < TILE_ROWS; t++, out.data += t < n_tokens ? out.stride : 0) {
        __asm__("" : "+r"(out.data));
        if (t < n_tokens)
            store(out.data, totals[t]);
    }
}

INLINE const uint8_t *round_weights(const CodeRoom *room, PanelFormat format, size_t round,
                                    size_t v)
{
    return room->piece[v / PANEL_VECTORS] + v % PANEL_VECTORS * sizeof(Ints) +
           round * round_groups(format) * panel_traits[format].block_bytes;
}

/* Adds the products of the piece's first `n_vectors` to `out`. */
INLINE void multiply_code_piece(CodeRoom *room, Prefetches *ahead, PanelFormat format,
                                const TokenGroup *x, size_t n_rounds, size_t n_vectors,
                                size_t n_tokens, Strided out)
{
    Round r = {x, room->piece[0], true};
    UNROLL
    for (int i = 0; i < ROUND_PARTS; i++)
        start_part(room, r, i, format);
    for (size_t first = 0; first < n_tokens; first += TILE_ROWS) {
        size_t count = n_tokens - first;
        for (size_t round = 0; round < n_rounds; round++) {
            ROLLED
            for (size_t v = 0; v < n_vectors; v++) {
                Round next = r; /* The last is started again, and those sums are not used. */
                if (v + 1 < n_vectors)
                    next = (Round){r.x, round_weights(room, format, round, v + 1)};
                else if (round + 1 < n_rounds)
                    next = (Round){r.x + round_groups(format),
                                   round_weights(room, format, round + 1, 0), true};
                else if (count > TILE_ROWS)
                    next = (Round){r.x + round_groups(format), room->piece[0], true};
                Strided strip = {row_of(out, first) + v * LANES, out.stride};
                if (count >=
                    TILE_ROWS) /* With a constant, so that the loops have no tests of it. */
                    add_round(room, format, r, next, TILE_ROWS, strip);
                else
                    add_round(room, format, r, next, count, strip);
                fetch_ahead(&ahead->weights);
                r = next;
            }
            fetch_ahead(&ahead->tokens);
        }
    }
}

INLINE size_t block_bytes(size_t columns)
{
    return columns / QUANT_BLOCK * sizeof(ActivationBlock);
}

/* A span of the tokens' columns is gathered once, and then meets every panel. For many tokens that
 * is one piece. A few, which memory bounds, take as many as fit, and so read their panels straight
 * through. */
INLINE void multiply_codes(const BlockProduct *b, PanelFormat format)
{
    enum { COLUMNS = PIECE_GROUPS * QUANT_BLOCK };
    CodeRoom *room = (CodeRoom *)b->room;
    size_t n_registers = divide_up(b->n_tokens, TILE_ROWS);
    size_t span = (n_registers <= 2 ? ROOM_GROUPS / (n_registers * PIECE_GROUPS) : 1) * COLUMNS;
    size_t piece_bytes = panel_bytes(b->format, COLUMNS);
    configure_tiles(TILE_ROWS, QUANT_BLOCK / (size_t)group_parts(format), CODE_TOKENS);
    for (size_t t = 0; t < b->n_tokens && !b->accumulate; t++)
        memset(row_of(b->out, t), 0, b->n_panels * PANEL_ROWS * sizeof(float));
    for (size_t first = 0, end; first < b->columns; first = end) {
        end = min_size(first + span, b->columns);
        for (size_t column = first; column < end; column += COLUMNS)
            gather_tokens(room->tokens + (column - first) / QUANT_BLOCK * n_registers,
                          b->x + block_bytes(column), b->x_stride, b->n_tokens,
                          min_size(COLUMNS, end - column) / QUANT_BLOCK, format);
        size_t n_calls = divide_up(b->n_panels, PIECE_PANELS) * n_registers *
                         divide_up((end - first) / QUANT_BLOCK, round_groups(format));
        Prefetches ahead;
        ahead.tokens = plan_ahead((uintptr_t)b->x + block_bytes(end),
                                  block_bytes(min_size(span, b->columns - end)), b->x_stride,
                                  b->n_tokens, n_calls);
        size_t start = panel_bytes(b->format, first), size = panel_bytes(b->format, end) - start;
        for (size_t i = 0, count; i < b->n_panels; i += count) {
            count = min_size(PIECE_PANELS, b->n_panels - i);
            const uint8_t *panel = b->panels + i * b->panel_stride;
            uintptr_t below = (uintptr_t)panel + count * b->panel_stride;
            /* After the last piece, the thread's next task most likely has the rows that follow. */
            uintptr_t next = i + count < b->n_panels ? below + start
                             : end < b->columns      ? (uintptr_t)b->panels + start + size
                             : b->upcoming           ? (uintptr_t)b->upcoming
                                                     : below;
            for (size_t column = first, at = piece_bytes; column < end;
                 column += COLUMNS, at += piece_bytes) {
                size_t groups = min_size(COLUMNS, end - column) / QUANT_BLOCK;
                size_t n_rounds = divide_up(groups, round_groups(format)),
                       n_vectors = count * PANEL_VECTORS;
                ahead.weights =
                    plan_ahead(at < size ? (uintptr_t)panel + start + at : next, piece_bytes,
                               b->panel_stride, count, n_registers * n_rounds * n_vectors);
                for (size_t j = 0; j < count; j++) {
                    kernels_avx512.unpack_codes[b->format](room->piece[j],
                                                           panel + j * b->panel_stride, column,
                                                           column + groups * QUANT_BLOCK);
                    prepare_piece(room->piece[j], groups, format);
                }
                multiply_code_piece(room, &ahead, format,
                                    room->tokens + (column - first) / QUANT_BLOCK * n_registers,
                                    n_rounds, n_vectors, b->n_tokens,
                                    (Strided){b->out.data + i * PANEL_ROWS, b->out.stride});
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
