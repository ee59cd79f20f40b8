/* What each panel format means: a vector of codes, and the scale and minimum that go with it. This
 * is all that the multiply kernels know of a format, and a constant format leaves only its case. */

/* Vector `v` of a float panel's column. */
INLINE Floats load_weights(PanelFormat format, const uint8_t *column, int v)
{
    if (format == PANEL_F32)
        return load(column + v * sizeof(Floats));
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
    return (Group){g.block, g.quads + count * sizeof(Ints), g.index, g.v + count, g.ahead};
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
    return (first > to ? bytes >> (first - to) : bytes << (to - first)) &
           ((1u << count) - 1) * (0x01010101u << to);
}

INLINE Bits nibbles_at(Group g, size_t array, int quad)
{
    return planes_at(g, array + quad % (BLOCK_QUADS / 2) * QUAD, quad / (BLOCK_QUADS / 2) * 4, 4,
                     0);
}

/* The product copies four neighbouring bits into bit 4 of a byte each. */
INLINE Bits fifth_bits_at(Group g, size_t array, int quad)
{
    return (quad_at(g, array) >> quad * QUAD & 15) * 0x02040810u & 0x10101010u;
}

/* The K family's arrays of `count` bits to a code. */
INLINE Bits k_planes_at(Group g, size_t array, int quad, int count, int to)
{
    int planes = 8 / count;
    return planes_at(g, array + g.index / planes * QUANT_BLOCK + quad * QUAD,
                     g.index % planes * count, count, to);
}

enum { FP4_OFFSET = 12 }; /* Makes its levels unsigned. */

/* Four columns, a byte to a code. */
INLINE Ints load_codes(PanelFormat format, Group g, int quad)
{
    switch (format) {
    case PANEL_Q8_0:
        return (Ints)quad_at(g, AT(Q8_0, codes) + quad * QUAD);
    case PANEL_Q4_0:
        return (Ints)nibbles_at(g, AT(Q4_0, codes), quad);
    case PANEL_Q4_1:
        return (Ints)nibbles_at(g, AT(Q4_1, codes), quad);
    case PANEL_Q5_0:
        return (Ints)(nibbles_at(g, AT(Q5_0, codes), quad) |
                      fifth_bits_at(g, AT(Q5_0, high), quad));
    case PANEL_Q5_1:
        return (Ints)(nibbles_at(g, AT(Q5_1, codes), quad) |
                      fifth_bits_at(g, AT(Q5_1, high), quad));
    case PANEL_Q2_K:
        return (Ints)k_planes_at(g, AT(Q2_K, codes), quad, 2, 0);
    case PANEL_Q3_K:
        return (Ints)(k_planes_at(g, AT(Q3_K, codes), quad, 2, 0) |
                      k_planes_at(g, AT(Q3_K, high), quad, 1, 2));
    case PANEL_Q4_K:
        return (Ints)k_planes_at(g, AT(Q4_K, codes), quad, 4, 0);
    case PANEL_Q5_K:
        return (Ints)(k_planes_at(g, AT(Q5_K, codes), quad, 4, 0) |
                      k_planes_at(g, AT(Q5_K, high), quad, 1, 4));
    case PANEL_Q6_K: {
        size_t low = AT(Q6_K, codes) + (g.index / 4 * 2 + g.index % 2) * QUANT_BLOCK + quad * QUAD;
        return (Ints)(planes_at(g, low, g.index / 2 % 2 * 4, 4, 0) |
                      k_planes_at(g, AT(Q6_K, high), quad, 2, 4));
    }
    case PANEL_IQ4_NL:
        return look_up(IQ4_LEVELS, 0, nibbles_at(g, AT(IQ4_NL, codes), quad));
    case PANEL_IQ4_XS:
        return look_up(IQ4_LEVELS, 0,
                       nibbles_at(g, AT(IQ4_XS, codes) + g.index * QUANT_BLOCK / 2, quad));
    case PANEL_MXFP4:
        return look_up(FP4_DOUBLED, FP4_OFFSET, nibbles_at(g, AT(MXFP4, codes), quad));
    default:
        return (Ints)quad_at(g, panel_traits[format].block_bytes / PANEL_ROWS - QUANT_BLOCK +
                                    quad * QUAD);
    }
}

/* The same, as dot_quad() takes it. */
INLINE Ints load_quad(PanelFormat format, Group g, int quad)
{
    Ints codes = load_codes(format, g, quad);
    bool offset =
        BYTES_OFFSET != 0 && panel_traits[format].unpacked == PANEL_BYTES && format != PANEL_BYTES;
    return offset ? (Ints)((Bits)codes ^ 0x80808080) : codes;
}

typedef struct Scaling {
    Floats scale;
    Floats min; /* If it has one: in units of -middle_code(), so that it multiplies a block's
                   offset. */
} Scaling;

INLINE bool has_minimum(PanelFormat format)
{
    return panel_traits[format].unpacked >= PANEL_CODES3;
}

/* How many scalings a group has. */
INLINE int group_parts(PanelFormat format)
{
    PanelFormat kind = panel_traits[format].unpacked;
    return kind == PANEL_CODES6 || kind == PANEL_CODES3 ? 2 : 1;
}

/* The code that an ActivationBlock's offset takes to zero. */
INLINE int middle_code(PanelFormat format)
{
    return group_parts(format) == 1 ? 8 : 32;
}

INLINE Scaling centered(PanelFormat format, Floats scale, float zero_code)
{
    return (Scaling){scale, scale * (zero_code / (float)middle_code(format))};
}

/* Six bits of s, or with `of_min` of m. */
INLINE Floats k_group_factor(Group g, int of_min)
{
    size_t at = AT(Q4_K, groups);
    int own = g.index % 4 + 4 * of_min;
    return to_floats(g.index < 4 ? bits_at(g, at, own, 0, 6)
                                 : bits_at(g, at, g.index + 4, 4 * of_min, 4) |
                                       bits_at(g, at, own, 6, 2) << 4);
}

INLINE Scaling load_scaling(PanelFormat format, Group g, int part)
{
    int sixteenth = 2 * g.index + part;
    switch (format) {
    case PANEL_Q8_0:
    case PANEL_Q4_0:
    case PANEL_IQ4_NL:
        return (Scaling){half_at(g, 0)};
    case PANEL_Q4_1:
    case PANEL_Q5_1:
        return (Scaling){half_at(g, 0), half_at(g, AT(Q4_1, min)) / -8};
    case PANEL_Q5_0:
        return centered(format, half_at(g, 0), 16);
    case PANEL_Q2_K:
        return (Scaling){half_at(g, AT(Q2_K, scale)) *
                             to_floats(bits_at(g, AT(Q2_K, groups), sixteenth, 0, 4)),
                         half_at(g, AT(Q2_K, min_scale)) / 32 *
                             to_floats(bits_at(g, AT(Q2_K, groups), sixteenth, 4, 4))};
    case PANEL_Q3_K: {
        Ints low = bits_at(g, AT(Q3_K, groups), sixteenth % 8, sixteenth / 8 * 4, 4);
        Ints high = bits_at(g, AT(Q3_K, groups), 8 + sixteenth % 4, sixteenth / 4 * 2, 2);
        return centered(format, half_at(g, AT(Q3_K, scale)) * to_floats((low | high << 4) - 32), 4);
    }
    case PANEL_Q4_K:
    case PANEL_Q5_K:
        return (Scaling){half_at(g, 0) * k_group_factor(g, 0),
                         half_at(g, AT(Q4_K, min_scale)) / 8 * k_group_factor(g, 1)};
    case PANEL_Q6_K: {
        Bits four = quad_at(g, AT(Q6_K, groups) + sixteenth / QUAD * QUAD);
        Ints own = (Ints)(four << (24 - sixteenth % QUAD * 8)) >> 24;
        return (Scaling){half_at(g, AT(Q6_K, scale)) * to_floats(own)};
    }
    case PANEL_IQ4_XS: {
        Bits highs =
            (Bits)load_weights(PANEL_BF16, g.block + AT(IQ4_XS, groups_high) * PANEL_ROWS, g.v);
        Ints low = bits_at(g, AT(IQ4_XS, groups), g.index / 2, g.index % 2 * 4, 4);
        return (Scaling){half_at(g, 0) *
                         to_floats((low | (Ints)(highs >> (12 + 2 * g.index) & 48)) - 32)};
    }
    case PANEL_MXFP4: { /* The two subnormal scales would be flushed anyway. */
        Ints exponent = load_bytes(g.block + g.v * LANES) & 255;
        return centered(format, (Floats)(max_ints(exponent - 1, splat_int(0)) << 23), FP4_OFFSET);
    }
    default:
        if (!has_minimum(format))
            return (Scaling){(Floats)quad_at(g, part * QUAD)};
        return (Scaling){(Floats)quad_at(g, 2 * part * QUAD),
                         (Floats)quad_at(g, (2 * part + 1) * QUAD)};
    }
}

/* Unpacking: columns `first` to `end` of a panel, which are whole groups unless it is float. */

INLINE Group group_at(PanelFormat format, const uint8_t *panel, size_t column, int v)
{
    int index = (int)(column % panel_traits[format].block_values / QUANT_BLOCK);
    return group_of(panel + panel_bytes(format, column), index, v);
}

INLINE void unpack_group_floats(uint8_t *out, PanelFormat format, Group g)
{
    int middle = has_minimum(format) || panel_traits[format].unpacked == PANEL_BYTES
                     ? 0
                     : middle_code(format);
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        Scaling s = load_scaling(format, g, quad * group_parts(format) / BLOCK_QUADS);
        Bits codes = (Bits)load_codes(format, g, quad);
        UNROLL
        for (int byte = 0; byte < QUAD; byte++, out += panel_bytes(PANEL_F32, 1)) {
            Ints code = ((Ints)(codes << (24 - 8 * byte)) >> 24) - middle;
            Floats scaled = to_floats(code) * s.scale;
            store(out + g.v * sizeof(Floats),
                  has_minimum(format) ? scaled - s.min * (float)middle_code(format) : scaled);
        }
    }
}

INLINE void unpack_floats(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                          PanelFormat format)
{
    size_t step = panel_is_float(format) ? 1 : QUANT_BLOCK;
    for (size_t column = first; column < end; column += step, out += panel_bytes(PANEL_F32, step)) {
        for (int v = 0; v < PANEL_VECTORS; v++) {
            if (panel_is_float(format))
                store(out + v * sizeof(Floats),
                      load_weights(format, panel + panel_bytes(format, column), v));
            else
                unpack_group_floats(out, format, group_at(format, panel, column, v));
        }
    }
}

INLINE void unpack_group_codes(uint8_t *out, PanelFormat format, Group g)
{
    out += g.v * sizeof(Floats);
    UNROLL
    for (int part = 0; part < 2; part++) {
        if (part == group_parts(format))
            break;
        Scaling s = load_scaling(format, g, part);
        store(out, s.scale);
        out += QUAD_BYTES;
        if (has_minimum(format)) {
            store(out, s.min);
            out += QUAD_BYTES;
        }
    }
    Ints codes[BLOCK_QUADS]; /* All loads come first, as a store might change what they read. */
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad++)
        codes[quad] = load_quad(format, g, quad);
#ifdef ARRANGE_CODES /* An ISA with a GEMM of its own may want them otherwise. */
    ARRANGE_CODES(codes);
#endif
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad++)
        store(out + quad * QUAD_BYTES, (Floats)codes[quad]);
}

/* Here they are whole blocks. */
INLINE void unpack_blocks(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                          PanelFormat format)
{
    const PanelTraits *t = &panel_traits[format];
    size_t group_bytes = panel_bytes(t->unpacked, QUANT_BLOCK);
    int groups = (int)(t->block_values / QUANT_BLOCK);
    for (size_t column = first; column < end;
         column += t->block_values, out += groups * group_bytes) {
        for (int v = 0; v < PANEL_VECTORS; v++) {
            UNROLL_GROUPS
            for (int index = 0; index < groups; index++)
                unpack_group_codes(out + index * group_bytes, format,
                                   group_of(panel + panel_bytes(format, column), index, v));
        }
    }
}
