/* One token times 32 rows in their file's own layout. A block of some rows is transposed into a
 * panel's layout and multiplied at once, so the sums are those of a packed matrix, and the shuffles
 * hide behind the wait for memory. */

enum { MAPPED_ROWS = 16, MAPPED_VECTORS = MAPPED_ROWS / LANES };

#define BLOCK_MEMBER(type, ...) Block##type block_##type;
typedef union AnyFieldBlock {
    FIELD_PANELS(BLOCK_MEMBER)
} AnyFieldBlock;

typedef int32_t FourQuads __attribute__((vector_size(16)));

INLINE FourQuads load_four(const uint8_t *from)
{
    FourQuads x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* clang-format off */
#if LANES == 4
#define EACH_FOUR(indices) indices(0)
#elif LANES == 8
#define EACH_FOUR(indices) indices(0), indices(4)
#else
#define EACH_FOUR(indices) indices(0), indices(4), indices(8), indices(12)
#endif

#define IN_ORDER(i)    (i), (i) + 1, (i) + 2, (i) + 3
#define LOW_QUADS(i)   (i), (i) + LANES, (i) + 1, (i) + LANES + 1
#define HIGH_QUADS(i)  LOW_QUADS((i) + 2)
#define LOW_PAIRS(i)   (i), (i) + 1, (i) + LANES, (i) + LANES + 1
#define HIGH_PAIRS(i)  LOW_PAIRS((i) + 2)
#define ZIP(a, b, indices) __builtin_shufflevector(a, b, EACH_FOUR(indices))
#define JOIN(from, step) \
    __builtin_shufflevector(load_four(from), load_four((from) + (step)), IN_ORDER(0), IN_ORDER(4))
/* clang-format on */

/* A vector of four quads from each of several places, which are `step` bytes apart. */
INLINE Ints load_fours(const uint8_t *from, size_t step)
{
#if LANES == 4
    (void)step;
    return load_four(from);
#elif LANES == 8
    return JOIN(from, step);
#else
    return ZIP(JOIN(from, step), JOIN(from + 2 * step, step), IN_ORDER);
#endif
}

/* Transposes four quads of LANES rows. No quad leaves its 16 bytes, which keeps the shuffles cheap.
 */
INLINE void pack_four_quads(uint8_t *out, const uint8_t *rows, size_t stride)
{
    Ints x[QUAD];
    UNROLL
    for (int i = 0; i < QUAD; i++)
        x[i] = load_fours(rows + i * stride, QUAD * stride);
    Ints low = ZIP(x[0], x[1], LOW_QUADS), later_low = ZIP(x[2], x[3], LOW_QUADS);
    Ints high = ZIP(x[0], x[1], HIGH_QUADS), later_high = ZIP(x[2], x[3], HIGH_QUADS);
    store(out, (Floats)ZIP(low, later_low, LOW_PAIRS));
    store(out + QUAD_BYTES, (Floats)ZIP(low, later_low, HIGH_PAIRS));
    store(out + 2 * QUAD_BYTES, (Floats)ZIP(high, later_high, LOW_PAIRS));
    store(out + 3 * QUAD_BYTES, (Floats)ZIP(high, later_high, HIGH_PAIRS));
}

/* One field of LANES rows, stored as a whole, since a load that spans several stores has to wait.
 */
INLINE void pack_field(uint8_t *out, const uint8_t *rows, size_t stride, size_t field)
{
    uint8_t __attribute__((vector_size(LANES))) bytes = {0};
    uint16_t __attribute__((vector_size(2 * LANES))) halves = {0};
    Bits quads = {0};
    UNROLL
    for (int row = 0; row < LANES; row++) {
        uint16_t half = 0;
        uint32_t quad = 0;
        memcpy(field == QUAD ? (void *)&quad : &half, rows + row * stride, field);
        bytes[row] = rows[row * stride];
        halves[row] = half;
        quads[row] = quad;
    }
    memcpy(out,
           field == QUAD ? (void *)&quads
           : field == 2  ? (void *)&halves
                         : &bytes,
           LANES * field);
}

/* Bytes `at` to `end` of a block in the rows of vector `v`, which are fields of one size. */
INLINE void pack_fields(uint8_t *block, const uint8_t *rows, size_t stride, int v, size_t at,
                        size_t end, size_t field)
{
    block += v * LANES * field;
    rows += v * LANES * stride;
    if (field == QUAD && end - at >= sizeof(FourQuads)) {
        ROLLED
        for (; at < end; at += sizeof(FourQuads)) { /* The last may overlap the one before. */
            size_t first = min_size(at, end - sizeof(FourQuads));
            pack_four_quads(block + first * PANEL_ROWS, rows + first, stride);
        }
        return;
    }
    for (; at < end; at += field)
        pack_field(block + at * PANEL_ROWS, rows + at, stride, field);
}

INLINE void pack_block(uint8_t *block, const uint8_t *rows, size_t stride, PanelFormat format)
{
    const PanelTraits *t = &panel_traits[format];
    size_t size = t->block_bytes / PANEL_ROWS, quads_end = size - t->after_quads;
    UNROLL_GROUPS
    for (int v = 0; v < MAPPED_VECTORS; v++) {
        pack_fields(block, rows, stride, v, 0, t->before_quads, t->before_quads % 2 ? 1 : 2);
        pack_fields(block, rows, stride, v, t->before_quads, quads_end, QUAD);
        pack_fields(block, rows, stride, v, quads_end, size, 2);
    }
}

/* The rows are read side by side, so what is prefetched is the next ones, from front to back. */
INLINE void multiply_rows(float *out, const uint8_t *rows, size_t stride, const uint8_t *x,
                          PanelFormat format)
{
    _Alignas(CACHE_LINE) uint8_t block[PANEL_ROWS * sizeof(AnyFieldBlock)];
    GroupScalings scalings[SUPER_BLOCK / QUANT_BLOCK];
    Totals totals = {{{0}}};
    int groups = block_groups(format);
    size_t size = panel_traits[format].block_bytes / PANEL_ROWS,
           share = MAPPED_ROWS * size / groups;
    uintptr_t ahead = (uintptr_t)rows + MAPPED_ROWS * stride;
    for (const uint8_t *end = rows + stride; rows < end; rows += size) {
        pack_block(block, rows, stride, format);
        if (groups > 1)
            find_scalings(scalings, format, block, MAPPED_VECTORS);
        ROLLED
        for (int index = 0; index < groups; index++, x += sizeof(ActivationBlock)) {
            prefetch(NULL, ahead + PREFETCH_AHEAD, share);
            ahead += share;
            /* Unlike group_of(), this lets the compiler keep a small block in registers. */
            add_direct_strip(totals, format, (Group){block, block, index}, scalings, x, 0,
                             MAPPED_VECTORS, 1);
        }
    }
    UNROLL
    for (int v = 0; v < MAPPED_VECTORS; v++)
        store(out + v * LANES, totals[0][v]);
}

INLINE void multiply_mapped(float *out, const uint8_t *rows, size_t stride, const void *x,
                            PanelFormat format)
{
    ROLLED
    for (size_t row = 0; row < PANEL_ROWS; row += MAPPED_ROWS)
        multiply_rows(out + row, rows + row * stride, stride, x, format);
}
