/* IQ1, IQ2 and IQ3, whose codes come from codebooks. Each lane looks up its own row's entry, and
 * the entry's levels and signs then choose unsigned codes from a table of sixteen. */
#include "quant/codebooks.h"

/* Eight columns of codes, which in most of these formats take one look-up. */
typedef struct Octet {
    Ints quads[2];
} Octet;

enum { GROUP_OCTETS = BLOCK_QUADS / 2, SIGN_BIT = 3 };

/* By level, and then the same with SIGN_BIT set. */
static const int8_t IQ2_SIGNED[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t IQ3_XXS_SIGNED[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
/* The odd numbers from -15 to 15 are 2 (code - 7.5), so they multiply as fast as any nibbles. */
static const int8_t IQ3_S_CODES[16] = {8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0};

/* A group's indices, in pairs: entries 0 and 2 of each row, then 1 and 3, 4 and 6, and 5 and 7. */
typedef struct Indices {
    _Alignas(Bits) uint16_t pairs[BLOCK_QUADS / 2][PANEL_ROWS][2];
} Indices;

/* Seven signs, which are all that `bits` holds, moved to the SIGN_BIT of an entry's nibbles. The
 * second product adds them up in the last nibble, whose sign makes their number even. */
INLINE Bits even_signs(Bits bits)
{
    Bits seven = times(bits, 0x00204081u << SIGN_BIT) & 0x11111111u << SIGN_BIT;
    return seven | (times(seven, 0x11111111) & 0x10000000u << SIGN_BIT);
}

INLINE Bits low_nibbles(Bits word, int shift)
{
    return word >> shift & 0x0f0f0f0f;
}

INLINE Octet signed_octet(const int8_t table[16], Bits nibbles)
{
    return (Octet){{look_up(table, CODES7_ZERO, low_nibbles(nibbles, 0)),
                    look_up(table, CODES7_ZERO, low_nibbles(nibbles, 4))}};
}

/* The 16 bits that IQ1_S has for a group, in the low bits of each lane. */
INLINE Bits iq1_s_group(Group g)
{
    return quad_at(g, AT(IQ1_S, groups) + g.index / 2 * QUAD) >> g.index % 2 * 16;
}

/* The word with a group's signs and factor, in IQ2_XXS and IQ3_XXS. */
INLINE Bits xxs_signs(PanelFormat format, Group g)
{
    return format == PANEL_IQ3_XXS ? quad_at(g, AT(IQ3_XXS, signs) + g.index * QUAD)
                                   : quad_at(g, AT(IQ2_XXS, groups) + (2 * g.index + 1) * QUAD);
}

/* Indices `i` and `i + 2` of four, whose low bits are the bytes of `low`. Each has `count` more
 * bits in `high`, where they are `stride` bits apart. */
INLINE Bits join_indices(Bits low, Bits high, int i, int count, int stride)
{
    uint32_t mask = (1u << count) - 1;
    Bits both = high >> i * stride & (mask | mask << 2 * stride);
    return (low >> 8 * i & 0x00ff00ff) |
           (times(both, 1u << 8 | 1u << (24 - 2 * stride)) & mask * 0x01000100);
}

INLINE Bits index_pair(PanelFormat format, Group g, int pair)
{
    size_t own = (size_t)g.index * GROUP_OCTETS; /* In arrays with a byte for each octet. */
    size_t own_quads = 2 * own + pair / 2 * QUAD;
    switch (format) {
    case PANEL_IQ1_S:
        return join_indices(quad_at(g, AT(IQ1_S, entries) + own), iq1_s_group(g), pair, 3, 3);
    case PANEL_IQ1_M:
        return join_indices(quad_at(g, AT(IQ1_M, entries) + own),
                            bytes_from(g, AT(IQ1_M, high), 2 * g.index), pair, 3, 4);
    case PANEL_IQ2_XXS:
        return quad_at(g, AT(IQ2_XXS, groups) + 2 * own) >> 8 * pair & 0x00ff00ff;
    case PANEL_IQ2_XS: /* Its pairs are neighbours: see entries_of(). */
        return quad_at(g, AT(IQ2_XS, octets) + 2 * own + pair * QUAD) & 0x01ff01ff;
    case PANEL_IQ2_S:
        return join_indices(quad_at(g, AT(IQ2_S, entries) + own),
                            bytes_from(g, AT(IQ2_S, high), g.index), pair, 2, 2);
    case PANEL_IQ3_XXS:
        return quad_at(g, AT(IQ3_XXS, entries) + own_quads) >> pair % 2 * 8 & 0x00ff00ff;
    default:
        return join_indices(quad_at(g, AT(IQ3_S, entries) + own_quads),
                            bytes_from(g, AT(IQ3_S, high), g.index) >> pair / 2 * 4, pair % 2, 1,
                            1);
    }
}

/* Works out a group's indices, for `vectors` of rows. They go through memory, from which a look-up
 * takes them faster than from a vector's lanes, provided that they were stored a while ago. */
INLINE void find_indices(Indices *indices, PanelFormat format, Group g, int vectors)
{
    int pairs = format == PANEL_IQ3_XXS || format == PANEL_IQ3_S ? 4 : 2;
    UNROLL
    for (int v = 0; v < vectors; v++) {
        UNROLL
        for (int pair = 0; pair < pairs; pair++)
            store(indices->pairs[pair][(g.v + v) * LANES],
                  (Floats)index_pair(format, vectors_on(g, v), pair));
    }
    __asm__("" : "+m"(*indices));
}

/* Entry `i` of a group, for each row. */
INLINE Bits entries_of(Codebook codebook, const Indices *indices, Group g, int i)
{
    bool neighbours = codebook == CODEBOOK_IQ2_XS;
    int pair = neighbours ? i / 2 : i / 4 * 2 + i % 2, half = neighbours ? i % 2 : i / 2 % 2;
    const uint16_t *at = (const uint16_t *)indices + (pair * PANEL_ROWS + g.v * LANES) * 2;
    return gather(codebook_words + codebook, at + half);
}

INLINE Ints iq3_s_quad(const Indices *indices, Group g, int quad)
{
    Bits signs = spread_bits(quad_at(g, AT(IQ3_S, signs) + g.index * QUAD), quad * QUAD, SIGN_BIT);
    return look_up(IQ3_S_CODES, 0, entries_of(CODEBOOK_IQ3_S, indices, g, quad) | signs);
}

INLINE Octet load_octet(PanelFormat format, const Indices *indices, Group g, int octet)
{
    switch (format) {
    case PANEL_IQ1_S: {
        Bits levels = entries_of(CODEBOOK_IQ1, indices, g, octet);
        return (Octet){{(Ints)low_nibbles(levels, 0), (Ints)low_nibbles(levels, 4)}};
    }
    case PANEL_IQ1_M: { /* Each octet has its own shift of 1/8, so codes count eighths. */
        Bits levels = entries_of(CODEBOOK_IQ1, indices, g, octet);
        Bits down = bytes_from(g, AT(IQ1_M, high), 2 * g.index) & 8u << 4 * octet;
        Bits up = (Bits)(down == 0) & 0x02020202;
        return (Octet){
            {(Ints)(low_nibbles(levels, 0) << 3 | up), (Ints)(low_nibbles(levels, 4) << 3 | up)}};
    }
    case PANEL_IQ2_XXS:
        return signed_octet(IQ2_SIGNED, entries_of(CODEBOOK_IQ2_XXS, indices, g, octet) |
                                            even_signs(xxs_signs(format, g) >> 7 * octet & 127));
    case PANEL_IQ2_XS: {
        Bits own = bytes_from(g, AT(IQ2_XS, octets) + 2 * GROUP_OCTETS * g.index, 2 * octet);
        return signed_octet(IQ2_SIGNED, entries_of(CODEBOOK_IQ2_XS, indices, g, octet) |
                                            even_signs(own >> 9 & 127));
    }
    case PANEL_IQ2_S: {
        Bits signs = quad_at(g, AT(IQ2_S, signs) + g.index * QUAD);
        return signed_octet(IQ2_SIGNED, entries_of(CODEBOOK_IQ2_S, indices, g, octet) |
                                            spread_bits(signs, 8 * octet, SIGN_BIT) |
                                            spread_bits(signs, 8 * octet + 4, SIGN_BIT + 4));
    }
    case PANEL_IQ3_XXS:
        return signed_octet(IQ3_XXS_SIGNED,
                            entries_of(CODEBOOK_IQ3_XXS, indices, g, 2 * octet) |
                                entries_of(CODEBOOK_IQ3_XXS, indices, g, 2 * octet + 1) << 4 |
                                even_signs(xxs_signs(format, g) >> 7 * octet & 127));
    default:
        return (Octet){{iq3_s_quad(indices, g, 2 * octet), iq3_s_quad(indices, g, 2 * octet + 1)}};
    }
}

/* IQ1_M's F16 scale is the top nibbles of four 16-bit fields. */
INLINE Floats iq1_m_scale(Group g)
{
    Bits nibbles = (quad_at(g, AT(IQ1_M, groups)) >> 12 & 0x000f000f) |
                   (quad_at(g, AT(IQ1_M, groups) + QUAD) >> 4 & 0x0f000f00);
    return from_halves(nibbles | nibbles >> 12);
}

/* A block's scale times 2 s + 1, where s has `count` bits and is lowest in `bits`. */
INLINE Floats odd_multiple(Floats scale, Bits bits, int count)
{
    return scale * to_floats((Ints)(bits << 1 | 1) & ((2 << count) - 1));
}

/* What one step of a code is worth, in part `part` of a group. */
INLINE Floats codebook_step(PanelFormat format, Group g, int part)
{
    switch (format) {
    case PANEL_IQ1_S:
        return odd_multiple(half_at(g, 0), iq1_s_group(g) >> 12, 3);
    case PANEL_IQ1_M: {
        Bits four = bytes_from(g, AT(IQ1_M, groups), g.index / 2 * 2);
        return odd_multiple(iq1_m_scale(g) / 8, four >> (g.index % 2 * 2 + part) * 3, 3);
    }
    case PANEL_IQ2_XXS:
        return odd_multiple(half_at(g, 0) / 8, xxs_signs(format, g) >> 28, 4);
    case PANEL_IQ2_XS:
    case PANEL_IQ2_S: {
        size_t groups = format == PANEL_IQ2_S ? AT(IQ2_S, groups) : AT(IQ2_XS, groups);
        return odd_multiple(half_at(g, 0) / 8, bytes_from(g, groups, g.index) >> 4 * part, 4);
    }
    case PANEL_IQ3_XXS:
        return odd_multiple(half_at(g, 0) / 4, xxs_signs(format, g) >> 28, 4);
    default:
        return odd_multiple(half_at(g, 0) * 2, quad_at(g, AT(IQ3_S, groups)) >> 4 * g.index, 4);
    }
}

INLINE Scaling codebook_scaling(PanelFormat format, Group g, int part)
{
    Floats step = codebook_step(format, g, part);
    if (!has_minimum(format))
        return (Scaling){step};
    if (format != PANEL_IQ1_S)
        return centered(format, step, format == PANEL_IQ1_M ? 9 : 7.5f);
    Floats zero = choose((iq1_s_group(g) & 0x8000) == 0, splat(0.875f), splat(1.125f));
    return (Scaling){step, step * zero / (float)middle_code(format)};
}

/* The exact sums of one token over part `part` of a group. */
INLINE Ints sum_entries(PanelFormat format, const Indices *indices, Group g, int part,
                        const ActivationBlock *x)
{
    PanelFormat kind = panel_traits[format].unpacked;
    int count = GROUP_OCTETS / group_parts(format);
    Ints running = {0};
    UNROLL
    for (int i = 0; i < count; i++) {
        int at = part * count + i;
        Octet octet = load_octet(format, indices, g, at);
        running = dot_quad(running, octet.quads[0], x, 2 * at, kind);
        running = dot_quad(running, octet.quads[1], x, 2 * at + 1, kind);
        KEEP_IN_REGISTER(running);
    }
    return dot_end(running, kind);
}

/* A panel times one token. */
INLINE void multiply_entries(const Tile *tile, PanelFormat format)
{
    Floats totals[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++)
        totals[v] = tile->accumulate ? load(tile->out + v * LANES) : splat(0);
    const ActivationBlock *x = token_block(tile->x, 0, 0);
    for (size_t column = 0; column < tile->columns; column += QUANT_BLOCK, x++) {
        Group g = group_at(format, tile->panel, column, 0);
        stream_group(format, (uintptr_t)g.block + tile->stream_offset, g.index);
        Indices indices;
        find_indices(&indices, format, g, PANEL_VECTORS);
        UNROLL
        for (int part = 0; part < 2; part++) {
            if (part == group_parts(format))
                break;
            Ints sums[PANEL_VECTORS];
            UNROLL_GROUPS
            for (int v = 0; v < PANEL_VECTORS; v++)
                sums[v] = sum_entries(format, &indices, vectors_on(g, v), part, x);
            UNROLL_GROUPS
            for (int v = 0; v < PANEL_VECTORS; v++)
                totals[v] = add_sum(totals[v], sums[v], format,
                                    codebook_scaling(format, vectors_on(g, v), part), part, x);
        }
    }
    memcpy(tile->out, totals, sizeof totals);
}

INLINE void unpack_entry_codes(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                               PanelFormat format)
{
    size_t group_bytes = panel_bytes(panel_traits[format].unpacked, QUANT_BLOCK);
    for (size_t column = first; column < end; column += QUANT_BLOCK, out += group_bytes) {
        Indices indices;
        find_indices(&indices, format, group_at(format, panel, column, 0), PANEL_VECTORS);
        ROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            Group g = group_at(format, panel, column, v);
            Scaling parts[2] = {codebook_scaling(format, g, 0),
                                codebook_scaling(format, g, group_parts(format) - 1)};
            Ints codes[BLOCK_QUADS];
            UNROLL
            for (int i = 0; i < GROUP_OCTETS; i++) {
                Octet octet = load_octet(format, &indices, g, i);
                codes[2 * i] = octet.quads[0];
                codes[2 * i + 1] = octet.quads[1];
            }
            store_group(out + v * sizeof(Floats), format, parts, codes);
        }
    }
}

INLINE void unpack_entry_floats(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                                PanelFormat format)
{
    for (size_t column = first; column < end; column += QUANT_BLOCK) {
        Indices indices;
        find_indices(&indices, format, group_at(format, panel, column, 0), PANEL_VECTORS);
        ROLLED
        for (int i = 0; i < GROUP_OCTETS; i++, out += panel_bytes(PANEL_F32, 2 * QUAD)) {
            ROLLED
            for (int v = 0; v < PANEL_VECTORS; v++) {
                Group g = group_at(format, panel, column, v);
                Octet octet = load_octet(format, &indices, g, i);
                Scaling s = codebook_scaling(format, g, i * group_parts(format) / GROUP_OCTETS);
                uint8_t *lanes = out + v * sizeof(Floats);
                store_quad_floats(lanes, format, octet.quads[0], s);
                store_quad_floats(lanes + panel_bytes(PANEL_F32, QUAD), format, octet.quads[1], s);
            }
        }
    }
}
