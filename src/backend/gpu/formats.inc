/* Every block format, as the file has it (quant/blocks.h), for all GPU kernels: a format is one
 * case of load_group(). This is both GLSL and C++. Whoever includes it supplies
 *
 *     FUNCTION, UNROLLED(i, n)        what goes before a function; an unrolled loop over uint i < n
 *     is(type, wanted)                type == wanted, in a way that lets unused cases be dropped
 *     load_byte, load_short, load_word, load_half      at an address aligned to their size
 *     Quad load_quad(address, alignment)               sixteen bytes, as words [0] to [3]
 *     float_from_bits(uint)
 */

/* 32 weights. Half h of them is scale[h] code + min[h], with signed bytes for codes. */
struct Group {
    uint codes[8];
    float scale[2];
    float min[2];
};

#define EACH_BYTE 0x01010101u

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

/* Bit i at `high` is the fifth bit of code i. The product spreads four bits over four bytes. */
FUNCTION Group with_fifth_bits(Group g, uint64_t high)
{
    uint bits = load_short(high) | (load_short(high + 2) << 16);
    UNROLLED(i, 8)
        g.codes[i] |= ((((bits >> (4 * i)) & 15) * 0x00204081u) & EACH_BYTE) << 4;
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

FUNCTION Group with_iq4_levels(Group g)
{
    return looked_up(g, 0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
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

/* Weights 32 index to 32 index + 31 of a row. Rows start at multiples of 16 bytes, so a block's
 * size gives its alignment. */
FUNCTION Group load_group(uint type, uint64_t row, uint index)
{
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
        g = with_scale(with_iq4_levels(with_nibbles(g, block + 2, 2)), load_half(block), 0.0f);
    } else if (is(type, TYPE_IQ4_XS)) {
        uint64_t block = row + wide * 136;
        uint low = (load_word(block + 4) >> (4 * j)) & 15;
        uint high = (load_short(block + 2) >> (2 * j)) & 3;
        g = with_iq4_levels(with_nibbles(g, block + (8 + 16 * j), 4));
        g = with_scale(g, load_half(block) * (float(low | (high << 4)) - 32), 0.0f);
    } else if (is(type, TYPE_MXFP4)) {
        uint64_t block = row + index * 17;
        uint e = load_byte(block); /* The levels are doubled, so the scale is halved. */
        g = with_nibbles(g, block + 1, 1);
        g = looked_up(g, 0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
        g = with_scale(g, float_from_bits(e < 2 ? 1u << (21 + e) : (e - 1) << 23), 0.0f);
    }
    return g;
}
