/* What each panel format means: a vector of codes, and the scale and minimum that go with it. This
 * is all that the multiply kernels know of a format, and a constant format leaves only its case.
 * The formats with a codebook are in codebooks.h. */
#include "backend/cpu/kernels/fields.h"

enum { FP4_OFFSET = 12 }; /* Makes its levels unsigned. */

/* A byte of TQ1_0 is a fraction of 256. Multiplying it by a power of three drops its first digits
 * in base 3, and tripling what is left carries the next one out of the byte. */
INLINE Bits ternary_digits(Group g, int quad)
{
    static const uint16_t powers[] = {1, 3, 9, 27, 81};
    int at = g.index * BLOCK_QUADS + quad; /* The three arrays end at quads 40, 60 and 64. */
    size_t offset = at < 40   ? AT(TQ1_0, first) + quad * QUAD
                    : at < 60 ? AT(TQ1_0, second) + quad % 4 * QUAD
                              : AT(TQ1_0, third);
    uint16_t power = powers[at < 40 ? g.index : at < 60 ? (at - 40) / 4 : quad % 4];
    ShortBits bytes = (ShortBits)quad_at(g, offset);
    ShortBits even = bytes * power & 255, odd = (bytes >> 8) * power & 255;
    return (Bits)(even * 3 >> 8 | (odd * 3 & 0x300));
}

/* The four pairs of bits in the lowest byte of each lane, each in a byte of its own. */
INLINE Bits spread_pairs(Bits bits)
{
    Bits twice = (bits & 255) | (bits & 255) << 12;
    return (twice | twice << 6) & 0x03030303;
}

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
        Group low = bytes_on(g, ((g.index & 4) / 2 + (g.index & 1)) * QUANT_BLOCK);
        return (Ints)(planes_at(low, AT(Q6_K, codes) + quad * QUAD, (g.index & 2) * 2, 4, 0) |
                      k_planes_at(g, AT(Q6_K, high), quad, 2, 4));
    }
    case PANEL_IQ4_NL:
        return look_up(IQ4_LEVELS, 0, nibbles_at(g, AT(IQ4_NL, codes), quad));
    case PANEL_IQ4_XS:
        return look_up(
            IQ4_LEVELS, 0,
            nibbles_at(bytes_on(g, g.index * (QUANT_BLOCK / 2)), AT(IQ4_XS, codes), quad));
    case PANEL_MXFP4:
        return look_up(FP4_DOUBLED, FP4_OFFSET, nibbles_at(g, AT(MXFP4, codes), quad));
    case PANEL_NVFP4: {
        size_t at = AT(NVFP4, codes) + (quad / 4 * 2 + quad % 2) * QUAD;
        g = bytes_on(g, g.index * (QUANT_BLOCK / 2));
        return look_up(FP4_DOUBLED, FP4_OFFSET, planes_at(g, at, quad / 2 % 2 * 4, 4, 0));
    }
    case PANEL_Q1_0:
        return (Ints)spread_bits(quad_at(g, AT(Q1_0, codes) + g.index * QUAD), quad * QUAD, 0);
    case PANEL_Q2_0:
        return (Ints)spread_pairs(
            bytes_from(bytes_on(g, g.index * BLOCK_QUADS), AT(Q2_0, codes), quad));
    case PANEL_TQ1_0:
        return (Ints)ternary_digits(g, quad);
    case PANEL_TQ2_0:
        return (Ints)k_planes_at(g, AT(TQ2_0, codes), quad, 2, 0);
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
    return panel_traits[format].unpacked >= PANEL_NARROW5;
}

/* How many scalings a group has. */
INLINE int group_parts(PanelFormat format)
{
    PanelFormat kind = panel_traits[format].unpacked;
    return kind >= PANEL_CODES6 && kind <= PANEL_NARROW5 ? 2 : 1;
}

/* The code that an ActivationBlock's offset takes to zero. */
INLINE int middle_code(PanelFormat format)
{
    return group_parts(format) == 1 ? 8 : 32;
}

enum { CODES7_ZERO = 64 };

/* The code of a weight of zero, in a format without a minimum. */
INLINE int zero_code(PanelFormat format)
{
    PanelFormat kind = panel_traits[format].unpacked;
    return kind == PANEL_BYTES ? 0 : kind == PANEL_CODES7 ? CODES7_ZERO : middle_code(format);
}

INLINE Scaling centered(PanelFormat format, Floats scale, float zero)
{
    return (Scaling){scale, scale * (zero / (float)middle_code(format))};
}

/* Six bits of s, or with `of_min` of m. The last four groups' bits lie in two places. They are put
 * together for all four at once, so that the compiler can share that work. */
INLINE Floats k_group_factor(Group g, int of_min)
{
    size_t own = AT(Q4_K, groups) + of_min * QUAD;
    if (g.index < 4)
        return to_floats(bits_at(g, own, g.index, 0, 6));
    Bits four =
        planes_at(g, AT(Q4_K, groups) + 2 * QUAD, 4 * of_min, 4, 0) | planes_at(g, own, 6, 2, 4);
    return to_floats((Ints)(four >> g.index % 4 * 8 & 255));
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
    case PANEL_NVFP4: {
        Ints s = bits_at(g, AT(NVFP4, groups), sixteenth, 0, 8);
        return centered(format, 128 * from_halves((Bits)(s & (s != 0x7f) & 0x7f) << 7), FP4_OFFSET);
    }
    case PANEL_Q1_0:
        return centered(format, 2 * half_at(g, 0), 0.5f);
    case PANEL_Q2_0:
        return centered(format, half_at(g, 0), 1);
    case PANEL_TQ1_0:
        return centered(format, half_at(g, AT(TQ1_0, scale)), 1);
    case PANEL_TQ2_0:
        return centered(format, half_at(g, AT(TQ2_0, scale)), 1);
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

/* Writes one vector of rows of four columns. */
INLINE void store_quad_floats(uint8_t *out, PanelFormat format, Ints codes, Scaling s)
{
    int zero = has_minimum(format) ? 0 : zero_code(format);
    UNROLL
    for (int byte = 0; byte < QUAD; byte++, out += panel_bytes(PANEL_F32, 1)) {
        Floats scaled = to_floats(((Ints)((Bits)codes << (24 - 8 * byte)) >> 24) - zero) * s.scale;
        store(out, has_minimum(format) ? scaled - s.min * (float)middle_code(format) : scaled);
    }
}

INLINE void unpack_group_floats(uint8_t *out, PanelFormat format, Group g)
{
    for (int quad = 0; quad < BLOCK_QUADS; quad++)
        store_quad_floats(out + panel_bytes(PANEL_F32, quad * QUAD) + g.v * sizeof(Floats), format,
                          load_codes(format, g, quad),
                          load_scaling(format, g, quad * group_parts(format) / BLOCK_QUADS));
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

/* Writes one vector of rows of a group, as its unpacked kind. */
INLINE void store_group(uint8_t *out, PanelFormat format, const Scaling parts[2],
                        Ints codes[BLOCK_QUADS])
{
    UNROLL
    for (int part = 0; part < 2; part++) {
        if (part == group_parts(format))
            break;
        store(out, parts[part].scale);
        out += QUAD_BYTES;
        if (has_minimum(format)) {
            store(out, parts[part].min);
            out += QUAD_BYTES;
        }
    }
#ifdef ARRANGE_CODES /* An ISA with a GEMM of its own may want them otherwise. */
    ARRANGE_CODES(codes);
#endif
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad++)
        store(out + quad * QUAD_BYTES, (Floats)codes[quad]);
}

/* All loads come first, as a store might change what they read. */
INLINE void unpack_group_codes(uint8_t *out, PanelFormat format, Group g)
{
    Scaling parts[2];
    Ints codes[BLOCK_QUADS];
    UNROLL
    for (int part = 0; part < 2; part++)
        parts[part] = load_scaling(format, g, part % group_parts(format));
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad++)
        codes[quad] = load_quad(format, g, quad);
    store_group(out + g.v * sizeof(Floats), format, parts, codes);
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
