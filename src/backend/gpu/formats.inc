/* Every block format, as the file has it (quant/blocks.h), for all GPU kernels: a format is one
 * case of load_group(). This is both GLSL and C++. Whoever includes it supplies
 *
 *     FUNCTION, UNROLLED(i, n)        what goes before a function; an unrolled loop over uint i < n
 *     is(type, wanted)                type == wanted, in a way that lets unused cases be dropped
 *     load_byte, load_short, load_word, load_half      at an address aligned to their size
 *     Quad load_quad(address, alignment)               sixteen bytes, as words [0] to [3]
 *     float_from_bits(uint), half_from_bits(uint)      the second reads the low 16 bits
 */

/* 32 weights. Half h of them is scale[h] code + min[h], with signed bytes for codes. */
struct Group {
    uint codes[8];
    float scale[2];
    float min[2];
};

#define EACH_BYTE 0x01010101u

/* A word at an even address. */
FUNCTION uint load_shorts(uint64_t address)
{
    return load_short(address) | (load_short(address + 2) << 16);
}

/* What a weight of a row is multiplied by, beyond any scale in its block. See GpuMatrix. */
FUNCTION float row_scale(GpuMatrix m, uint64_t row, uint column)
{
    if (m.scales_at == 0)
        return 1.0f;
    return float_from_bits(load_word(row + (m.scales_at + 4 * (column >> m.scale_shift))));
}

/* Four bits, each moved to the lowest bit of a byte. */
FUNCTION uint spread_bits(uint bits)
{
    return ((bits & 15) * 0x00204081u) & EACH_BYTE;
}

/* `bits` of each byte, from bit `from` up. */
FUNCTION uint byte_field(uint bytes, uint from, uint bits)
{
    return (bytes >> from) & (((1u << bits) - 1) * EACH_BYTE);
}

/* That field of 32 bytes, moved up by `shift` and added to the codes. */
FUNCTION Group with_field(Group g, uint64_t bytes, uint alignment, uint from, uint bits, uint shift)
{
    Quad low = load_quad(bytes, alignment), high = load_quad(bytes + 16, alignment);
    UNROLLED(i, 4) {
        g.codes[i] |= byte_field(low[i], from, bits) << shift;
        g.codes[4 + i] |= byte_field(high[i], from, bits) << shift;
    }
    return g;
}

FUNCTION Group with_nibbles(Group g, uint64_t bytes, uint alignment)
{
    Quad both = load_quad(bytes, alignment);
    UNROLLED(i, 4) {
        g.codes[i] = byte_field(both[i], 0, 4);
        g.codes[4 + i] = byte_field(both[i], 4, 4);
    }
    return g;
}

/* Bit i at `high` is the fifth bit of code i. */
FUNCTION Group with_fifth_bits(Group g, uint64_t high)
{
    uint bits = load_shorts(high);
    UNROLLED(i, 8)
        g.codes[i] |= spread_bits(bits >> (4 * i)) << 4;
    return g;
}

/* Replaces each code with that one of the sixteen bytes of a, b, c and d. */
FUNCTION Group looked_up(Group g, uint a, uint b, uint c, uint d)
{
    UNROLLED(i, 8) {
        uint levels = 0;
        UNROLLED(at, 4) {
            uint code = g.codes[i] >> (8 * at);
            uint low = (code & 4) != 0 ? b : a, high = (code & 4) != 0 ? d : c;
            levels |= ((((code & 8) != 0 ? high : low) >> (8 * (code & 3))) & 0xff) << (8 * at);
        }
        g.codes[i] = levels;
    }
    return g;
}

FUNCTION Group with_scale(Group g, float scale, float offset)
{
    UNROLLED(h, 2) {
        g.scale[h] = scale;
        g.min[h] = offset;
    }
    return g;
}

/* Q4_K and Q5_K begin alike: two halves, then six bits of scale and of min for each group. */
FUNCTION Group with_wide_scales(Group g, uint64_t block, uint j)
{
    Quad head = load_quad(block, 16);
    uint a = (head[1] >> (j % 4 * 8)) & 0xff, b = (head[2] >> (j % 4 * 8)) & 0xff;
    uint c = (head[3] >> (j % 4 * 8)) & 0xff;
    uint scale = j < 4 ? a & 63 : (c & 15) | (a >> 6 << 4);
    uint offset = j < 4 ? b & 63 : (c >> 4) | (b >> 6 << 4);
    return with_scale(g, load_half(block) * float(scale), -load_half(block + 2) * float(offset));
}

/* A byte of TQ1_0 is a fraction of 256. Multiplying it by a power of three drops its first digits
 * in base 3, and tripling what is left carries the next one out of the byte. */
FUNCTION uint ternary_digits(uint bytes, uint digit)
{
    uint power = digit == 4 ? 81 : (0x1b090301u >> (8 * digit)) & 0xff;
    uint even = ((bytes & 0x00ff00ffu) * power) & 0x00ff00ffu;
    uint odd = (((bytes >> 8) & 0x00ff00ffu) * power) & 0x00ff00ffu;
    return (((even * 3) >> 8) & 0x00030003u) | ((odd * 3) & 0x03000300u);
}

/* Group j of a TQ1_0 block. Its three arrays end after 5, 7.5 and 8 groups. */
FUNCTION Group with_ternary_digits(Group g, uint64_t block, uint j)
{
    UNROLLED(i, 8) {
        bool in_first = j < 5, in_third = j == 7 && i >= 4;
        uint at = in_first ? 4 * i : in_third ? 48 : 32 + i % 4 * 4;
        uint digit = in_first ? j : in_third ? i % 4 : 2 * j - 10 + i / 4;
        g.codes[i] = ternary_digits(load_shorts(block + at), digit);
    }
    return g;
}

/* The E4M3 number in the low seven bits, which are not its NaN. Subnormal halves would be simpler,
 * but a GPU may flush them. */
FUNCTION float e4m3_magnitude(uint bits)
{
    uint low = bits & 0x7f;
    return low < 8 ? float(low) / 512 : float_from_bits((low << 20) + (120u << 23));
}

/* ---- IQ1, IQ2 and IQ3, whose octets of weights are entries of quant/codebooks.h ---- */

/* A group's four octets, whichever format stored them. Byte i of a word is for octet i. */
struct Octets {
    uint codebook;
    uint low, high; /* The two parts of an entry's index. */
    uint second;    /* In IQ3, an entry has four weights. This is `low` for the other four. */
    uint signs;     /* A bit for each weight. In IQ1, one bit: the sign of the octet's 1/8. */
    uint s;         /* For each half of the group, a nibble that stands for 2 s + 1. */
    float scale;
};

/* Four fields of `bits` bits, which begin `stride` bits apart, each moved to a byte. */
FUNCTION uint spread_fields(uint word, uint stride, uint bits)
{
    uint bytes = 0;
    UNROLLED(i, 4)
        bytes |= ((word >> (stride * i)) & ((1u << bits) - 1)) << (8 * i);
    return bytes;
}

/* Bytes 0, 2, 4 and 6 of two words. */
FUNCTION uint even_bytes(uint a, uint b)
{
    return (a & 0xff) | ((a >> 8) & 0xff00) | ((b & 0xff) << 16) | ((b << 8) & 0xff000000u);
}

/* Gives each byte of seven signs the eighth, which makes the number of negative weights even. */
FUNCTION uint with_even_signs(uint signs)
{
    uint parity = signs ^ (signs >> 4);
    parity ^= parity >> 2;
    return signs | (((parity ^ (parity >> 1)) & EACH_BYTE) << 7);
}

FUNCTION bool is_iq1(uint type)
{
    return is(type, TYPE_IQ1_S) || is(type, TYPE_IQ1_M);
}

FUNCTION bool is_iq2(uint type)
{
    return is(type, TYPE_IQ2_XXS) || is(type, TYPE_IQ2_XS) || is(type, TYPE_IQ2_S);
}

FUNCTION bool is_iq3(uint type)
{
    return is(type, TYPE_IQ3_XXS) || is(type, TYPE_IQ3_S);
}

FUNCTION Octets iq1_octets(uint type, uint64_t row, uint wide, uint j)
{
    bool is_small = is(type, TYPE_IQ1_S);
    uint64_t block = row + wide * (is_small ? 50 : 56), entries = block + (is_small ? 2 : 0);
    uint high = load_short(entries + (32 + 2 * j));
    Octets o;
    o.codebook = CODEBOOK_IQ1;
    o.second = 0;
    o.low = load_shorts(entries + 4 * j);
    o.high = spread_fields(high, is_small ? 3 : 4, 3);
    if (is_small) {
        o.signs = (high >> 15) * EACH_BYTE;
        o.s = ((high >> 12) & 7) * 0x11;
        o.scale = load_half(block);
    } else {
        uint a = load_word(block + 48), b = load_word(block + 52);
        uint both = (j < 4 ? a : b) >> (j / 2 % 2 * 16 + j % 2 * 6);
        o.signs = spread_fields(high >> 3, 4, 1);
        o.s = (both & 7) | ((both << 1) & 0x70);
        o.scale = half_from_bits(((a >> 12) & 15) | ((a >> 24) & 0xf0) | ((b >> 4) & 0xf00) |
                                 ((b >> 16) & 0xf000));
    }
    o.scale /= 8;
    return o;
}

FUNCTION Octets iq2_octets(uint type, uint64_t row, uint wide, uint j)
{
    bool is_large = is(type, TYPE_IQ2_S);
    uint64_t block = row + wide * (is_large ? 82 : is(type, TYPE_IQ2_XS) ? 74 : 66);
    uint64_t first = block + (2 + j * (is_large ? 4 : 8));
    Octets o;
    o.low = load_shorts(first);
    o.second = 0;
    o.signs = load_shorts(first + (is_large ? 32 : 4));
    o.scale = load_half(block) / 8;
    if (is_large) {
        o.codebook = CODEBOOK_IQ2_S;
        o.high = spread_fields(load_byte(block + (66 + j)), 2, 2);
        o.s = load_byte(block + (74 + j));
        return o;
    }
    if (is(type, TYPE_IQ2_XS)) {
        uint upper = even_bytes(o.low >> 8, o.signs >> 8);
        o.codebook = CODEBOOK_IQ2_XS;
        o.low = even_bytes(o.low, o.signs);
        o.high = upper & EACH_BYTE;
        o.signs = byte_field(upper, 1, 7);
        o.s = load_byte(block + (66 + j));
    } else {
        o.codebook = CODEBOOK_IQ2_XXS;
        o.high = 0;
        o.s = (o.signs >> 28) * 0x11;
        o.signs = spread_fields(o.signs, 7, 7);
    }
    o.signs = with_even_signs(o.signs);
    return o;
}

/* Each byte of `high` gets two bits, one for each of the octet's entries. */
FUNCTION Octets iq3_octets(uint type, uint64_t row, uint wide, uint j)
{
    bool is_large = is(type, TYPE_IQ3_S);
    uint64_t block = row + wide * (is_large ? 110 : 98);
    uint a = load_shorts(block + (2 + 8 * j)), b = load_shorts(block + (6 + 8 * j));
    Octets o;
    o.low = even_bytes(a, b);
    o.second = even_bytes(a >> 8, b >> 8);
    o.signs = load_shorts(block + ((is_large ? 74 : 66) + 4 * j));
    o.scale = load_half(block);
    if (is_large) {
        o.codebook = CODEBOOK_IQ3_S;
        o.high = spread_fields(load_byte(block + (66 + j)), 2, 2);
        o.s = ((load_byte(block + (106 + j / 2)) >> (j % 2 * 4)) & 15) * 0x11;
    } else {
        o.codebook = CODEBOOK_IQ3_XXS;
        o.high = 0;
        o.s = (o.signs >> 28) * 0x11;
        o.signs = with_even_signs(spread_fields(o.signs, 7, 7));
        o.scale /= 4;
    }
    return o;
}

/* The magnitudes that four levels of IQ2 or IQ3 stand for: even steps, but for a longer last. */
FUNCTION uint magnitudes_of(uint type, uint levels)
{
    if (is_iq2(type))
        return 17 * levels + 8 * EACH_BYTE + ((levels >> 1) & EACH_BYTE);
    if (is(type, TYPE_IQ3_S))
        return 2 * levels + EACH_BYTE;
    return 8 * levels + 4 * EACH_BYTE + (((levels + EACH_BYTE) >> 2) & (2 * EACH_BYTE));
}

FUNCTION Group codebook_group(GpuMatrix m, uint64_t row, uint wide, uint j)
{
    uint type = m.type;
    Octets o = is_iq1(type)   ? iq1_octets(type, row, wide, j)
               : is_iq2(type) ? iq2_octets(type, row, wide, j)
                              : iq3_octets(type, row, wide, j);
    uint64_t entries = m.codebooks + 4 * o.codebook;
    Group g;
    UNROLLED(i, 4) {
        uint low = (o.low >> (8 * i)) & 0xff, high = (o.high >> (8 * i)) & 0xff;
        uint levels = load_word(entries + 4 * (low | ((is_iq3(type) ? high & 1 : high) << 8)));
        if (is_iq3(type))
            levels |= load_word(entries + 4 * (((o.second >> (8 * i)) & 0xff) | (high >> 1 << 8)))
                      << 4;
        UNROLLED(h, 2)
            g.codes[2 * i + h] = byte_field(levels, 4 * h, 4);
    }
    UNROLLED(i, 8) {
        if (is_iq1(type)) { /* In eighths, a weight is 8 level - 9, plus 2 unless its sign is set. */
            g.codes[i] = 8 * g.codes[i] + ((~o.signs >> (i / 2 * 8)) & 1) * (2 * EACH_BYTE);
        } else { /* No magnitude is 0, so negating one carries nothing into the next byte. */
            uint negative = spread_bits(o.signs >> (4 * i));
            g.codes[i] = (magnitudes_of(type, g.codes[i]) ^ (negative * 0xff)) + negative;
        }
    }
    UNROLLED(h, 2) {
        g.scale[h] = o.scale * float(2 * ((o.s >> (4 * h)) & 15) + 1);
        g.min[h] = is_iq1(type) ? -9 * g.scale[h] : 0.0f;
    }
    return g;
}

/* Weights 32 index to 32 index + 31 of a row. Rows start at multiples of 16 bytes, so a block's
 * size gives its alignment. */
FUNCTION Group load_group(GpuMatrix m, uint64_t row, uint index)
{
    uint type = m.type;
    Group g;
    UNROLLED(i, 8)
        g.codes[i] = 0;
    g = with_scale(g, 0.0f, 0.0f);
    uint wide = index / 8, j = index % 8; /* In blocks of 256. */
    if (is(type, TYPE_Q8_0)) {
        uint64_t block = row + index * 34;
        g = with_scale(with_field(g, block + 2, 2, 0, 8, 0), load_half(block), 0.0f);
    } else if (is(type, TYPE_Q4_0)) {
        uint64_t block = row + index * 18;
        g = with_scale(with_nibbles(g, block + 2, 2), load_half(block), -8 * load_half(block));
    } else if (is(type, TYPE_Q4_1)) {
        uint64_t block = row + index * 20;
        g = with_scale(with_nibbles(g, block + 4, 4), load_half(block), load_half(block + 2));
    } else if (is(type, TYPE_Q5_0)) {
        uint64_t block = row + index * 22;
        g = with_fifth_bits(with_nibbles(g, block + 6, 2), block + 2);
        g = with_scale(g, load_half(block), -16 * load_half(block));
    } else if (is(type, TYPE_Q5_1)) {
        uint64_t block = row + index * 24;
        g = with_fifth_bits(with_nibbles(g, block + 8, 4), block + 4);
        g = with_scale(g, load_half(block), load_half(block + 2));
    } else if (is(type, TYPE_Q2_K)) {
        uint64_t block = row + wide * 84;
        g = with_field(g, block + (16 + j / 4 * 32), 4, j % 4 * 2, 2, 0);
        UNROLLED(h, 2) {
            uint both = load_short(block + 2 * j) >> (8 * h);
            g.scale[h] = load_half(block + 80) * float(both & 15);
            g.min[h] = -load_half(block + 82) * float((both >> 4) & 15);
        }
    } else if (is(type, TYPE_Q3_K)) {
        uint64_t block = row + wide * 110;
        g = with_field(g, block + (32 + j / 4 * 32), 2, j % 4 * 2, 2, 0);
        g = with_field(g, block, 2, j, 1, 2);
        UNROLLED(h, 2) {
            uint low = (load_short(block + (96 + j % 4 * 2)) >> (8 * h + j / 4 * 4)) & 15;
            uint high = (load_short(block + (104 + j % 2 * 2)) >> (8 * h + j / 2 * 2)) & 3;
            g.scale[h] = load_half(block + 108) * (float(low | (high << 4)) - 32);
            g.min[h] = -4 * g.scale[h];
        }
    } else if (is(type, TYPE_Q4_K)) {
        uint64_t block = row + wide * 144;
        g = with_field(g, block + (16 + j / 2 * 32), 16, j % 2 * 4, 4, 0);
        g = with_wide_scales(g, block, j);
    } else if (is(type, TYPE_Q5_K)) {
        uint64_t block = row + wide * 176;
        g = with_field(g, block + (48 + j / 2 * 32), 16, j % 2 * 4, 4, 0);
        g = with_wide_scales(with_field(g, block + 16, 16, j, 1, 4), block, j);
    } else if (is(type, TYPE_Q6_K)) {
        uint64_t block = row + wide * 210;
        g = with_field(g, block + (j / 4 * 64 + j % 2 * 32), 2, j / 2 % 2 * 4, 4, 0);
        g = with_field(g, block + (128 + j / 4 * 32), 2, j % 4 * 2, 2, 4);
        UNROLLED(h, 2) {
            uint biased = ((load_short(block + (192 + 2 * j)) >> (8 * h)) & 0xff) ^ 128;
            g.scale[h] = load_half(block + 208) * (float(biased) - 128);
            g.min[h] = -32 * g.scale[h];
        }
    } else if (is(type, TYPE_IQ4_NL)) {
        uint64_t block = row + index * 18;
        g = with_scale(with_nibbles(g, block + 2, 2), load_half(block), 0.0f);
    } else if (is(type, TYPE_IQ4_XS)) {
        uint64_t block = row + wide * 136;
        uint low = (load_word(block + 4) >> (4 * j)) & 15;
        uint high = (load_short(block + 2) >> (2 * j)) & 3;
        g = with_nibbles(g, block + (8 + 16 * j), 4);
        g = with_scale(g, load_half(block) * (float(low | (high << 4)) - 32), 0.0f);
    } else if (is(type, TYPE_MXFP4)) {
        uint64_t block = row + index * 17;
        uint e = load_byte(block);
        g = with_nibbles(g, block + 1, 1);
        g = with_scale(g, float_from_bits(e < 2 ? 1u << (21 + e) : (e - 1) << 23), 0.0f);
    } else if (is(type, TYPE_NVFP4)) {
        uint64_t block = row + index / 2 * 36;
        Quad both = load_quad(block + (4 + index % 2 * 16), 4);
        UNROLLED(i, 8)
            g.codes[i] = byte_field(both[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4);
        UNROLLED(h, 2) {
            uint s = (load_word(block) >> (index % 2 * 16 + 8 * h)) & 0xff;
            g.scale[h] = s == 0x7f ? 0.0f : e4m3_magnitude(s) / 2;
        }
    } else if (is(type, TYPE_TQ1_0)) {
        uint64_t block = row + wide * 54;
        float scale = load_half(block + 52);
        g = with_scale(with_ternary_digits(g, block, j), scale, -scale);
    } else if (is(type, TYPE_TQ2_0)) {
        uint64_t block = row + wide * 66;
        float scale = load_half(block + 64);
        g = with_scale(with_field(g, block + j / 4 * 32, 2, j % 4 * 2, 2, 0), scale, -scale);
    } else if (is(type, TYPE_Q1_0)) { /* A code of 16 stands for 2. */
        uint64_t block = row + index / 4 * 18;
        float scale = load_half(block);
        g = with_scale(with_fifth_bits(g, block + (2 + index % 4 * 4)), scale / 8, -scale);
    } else if (is(type, TYPE_Q2_0)) {
        uint64_t block = row + index / 2 * 18;
        float scale = load_half(block);
        UNROLLED(i, 8)
            g.codes[i] = spread_fields(load_byte(block + (2 + index % 2 * 8 + i)), 2, 2);
        g = with_scale(g, scale, -scale);
    } else if (is_iq1(type) || is_iq2(type) || is_iq3(type)) {
        g = codebook_group(m, row, wide, j);
    }

    if (is(type, TYPE_IQ4_NL) || is(type, TYPE_IQ4_XS))
        g = looked_up(g, 0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
    if (is(type, TYPE_MXFP4) || is(type, TYPE_NVFP4)) /* Doubled levels, under halved scales. */
        g = looked_up(g, 0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
    float scale = row_scale(m, row, 0);
    UNROLLED(h, 2) {
        g.scale[h] *= scale;
        g.min[h] *= scale;
    }
    return g;
}
