/* Loading the fields of a panel, as vectors with a row in each lane. */

enum { E4M3_GAIN = 256 };

/* Moved into a half, the bits of an E4M3 number mean 256 times less. Only its NaN carries into the
 * top bit of the exponent. Two vectors are made at once, and the compiler shares the work. */
INLINE Floats load_e4m3_halves(const uint8_t *column, int v)
{
    int8_t __attribute__((vector_size(2 * LANES))) bytes;
    memcpy(&bytes, column + v / 2 * sizeof bytes, sizeof bytes);
    ShortBits halves = __builtin_convertvector(bytes, ShortBits) << 7 & 0xbf80;
    halves |= (halves + 0x80) & 0x4000;
    return load_f16((const uint16_t *)&halves + v % 2 * LANES);
}

/* The F16 numbers in the low bits of the lanes. */
INLINE Floats from_halves(Bits lanes)
{
    typedef uint16_t Narrow __attribute__((vector_size(2 * LANES)));
    Narrow halves = __builtin_convertvector(lanes, Narrow);
    return load_f16(&halves);
}

/* Vector `v` of a float panel's column. */
INLINE Floats load_weights(PanelFormat format, const uint8_t *column, int v)
{
    if (format == PANEL_F32)
        return load(column + v * sizeof(Floats));
    if (format == PANEL_F8_E4M3)
        return E4M3_GAIN * load_e4m3_halves(column, v);
    if (format == PANEL_SCALED_BYTES)
        return to_floats(load_bytes(column + v * LANES)) * *(const float *)(column + PANEL_ROWS);
    const uint8_t *halves = column + v * LANES * sizeof(uint16_t);
    return format == PANEL_F16 ? load_f16(halves) : load_bf16(halves);
}

/* 32 columns of a block, for the rows of one vector. */
typedef struct Group {
    const uint8_t *block, *quads; /* The second has moved on to the vector's lanes. */
    int index;                    /* Within a super-block. */
    int v;
    size_t ahead; /* If set, loads also prefetch from so many bytes further on. */
} Group;

/* The compiler must not see through the pointers. It would keep what groups share, or each field's
 * offset, in registers that it does not have. */
INLINE Group group_of(const uint8_t *block, int index, int v)
{
    const uint8_t *quads = block + v * sizeof(Ints);
    __asm__ volatile("" : "+r"(block), "+r"(quads));
    return (Group){block, quads, index, v};
}

INLINE Group vectors_on(Group g, int count)
{
    g.quads += count * sizeof(Ints);
    g.v += count;
    return g;
}

/* Moves a group's quads on, by a number of the file's bytes that depends on its index. If that is
 * not a constant, the compiler must not add it to each quad's offset instead. */
INLINE Group bytes_on(Group g, size_t count)
{
    g.quads += count * PANEL_ROWS;
    if (!__builtin_constant_p(count))
        __asm__("" : "+r"(g.quads));
    return g;
}

#define AT(type, field) offsetof(Block##type, field)

/* These take offsets within the file's block. */
INLINE Bits quad_at(Group g, size_t offset)
{
    prefetch(g.quads + offset * PANEL_ROWS, g.ahead,
             g.ahead && g.v * sizeof(Ints) % CACHE_LINE == 0);
    return (Bits)load_ints(g.quads + offset * PANEL_ROWS);
}

INLINE Floats half_at(Group g, size_t offset)
{
    prefetch(g.block + offset * PANEL_ROWS, g.ahead, g.ahead && g.v == 0);
    return load_weights(PANEL_F16, g.block + offset * PANEL_ROWS, g.v);
}

/* The quad that holds byte `index` of an array, shifted to put that byte lowest. */
INLINE Bits bytes_from(Group g, size_t array, int index)
{
    return quad_at(g, array + index / QUAD * QUAD) >> index % QUAD * 8;
}

/* `count` bits from bit `first` of byte `index` of an array. */
INLINE Ints bits_at(Group g, size_t array, int index, int first, int count)
{
    return (Ints)(quad_at(g, array + index / QUAD * QUAD) >> (index % QUAD * 8 + first) &
                  ((1u << count) - 1));
}

/* The same from four bytes in a row, which stay in their bytes and move to bit `to`. */
INLINE Bits planes_at(Group g, size_t offset, int first, int count, int to)
{
    Bits bytes = quad_at(g, offset);
    uint32_t mask = ((1u << count) - 1) * 0x01010101u;
    if (!__builtin_constant_p(first))
        return move_bits(bytes, first, to) & mask << to;
    return (first >= to ? bytes >> (first - to) : bytes << (to - first)) & mask << to;
}

INLINE Bits nibbles_at(Group g, size_t array, int quad)
{
    return planes_at(g, array + quad % (BLOCK_QUADS / 2) * QUAD, quad / (BLOCK_QUADS / 2) * 4, 4,
                     0);
}

/* Four neighbouring bits of each lane, from bit `first` up, as bit `to` of a byte each. The product
 * lays four copies of them seven bits apart. */
INLINE Bits spread_bits(Bits bits, int first, int to)
{
    return times(bits >> first & 15, 0x00204081u << to) & 0x01010101u << to;
}

INLINE Bits fifth_bits_at(Group g, size_t array, int quad)
{
    return spread_bits(quad_at(g, array), quad * QUAD, 4);
}

/* The K family's arrays of `count` bits to a code. */
INLINE Bits k_planes_at(Group g, size_t array, int quad, int count, int to)
{
    unsigned planes = 8 / count, index = g.index;
    return planes_at(bytes_on(g, index / planes * QUANT_BLOCK), array + quad * QUAD,
                     (int)(index % planes) * count, count, to);
}
