/* Device memory, by address. Only whole words are read and written, which every device can do. */

/* A shader whose threads read what others of the workgroup wrote defines this as `coherent`. */
#ifndef SHARING
#define SHARING
#endif

#define ARRAY(Name, Type, alignment)                                                     \
    layout(buffer_reference, std430, buffer_reference_align = alignment) SHARING buffer \
        Name { Type at[]; };

ARRAY(Floats, float, 4)
ARRAY(Words, uint, 4)
ARRAY(WordPairs, uvec2, 8)
ARRAY(Addresses, uint64_t, 8)
ARRAY(FloatQuads, vec4, 16)
ARRAY(WordQuads, uvec4, 16)
ARRAY(Rows, GpuRow, 4)
ARRAY(Spans, GpuSpan, 8)
ARRAY(Tiles, GpuTile, 4)

/* Waits for the workgroup, and for what it wrote to device memory. */
void meet()
{
    groupMemoryBarrier();
    barrier();
}

/* Float `column` of row `row`. */
uint64_t place(uint64_t rows, uint row, uint width, uint column)
{
    return rows + 4 * (uint64_t(row) * width + column);
}

/* Floats 4 quad to 4 quad + 3 of a run of `size`, with 0 past its end. */
vec4 load_floats(uint64_t run, uint quad, uint size)
{
    vec4 x = vec4(0);
    if (RAGGED) {
        UNROLLED(i, 4)
            if (4 * quad + i < size)
                x[i] = Floats(run).at[4 * quad + i];
    } else if (4 * quad < size) {
        x = FloatQuads(run).at[quad];
    }
    return x;
}

void store_floats(uint64_t run, uint quad, uint size, vec4 x)
{
    if (RAGGED) {
        UNROLLED(i, 4)
            if (4 * quad + i < size)
                Floats(run).at[4 * quad + i] = x[i];
    } else if (4 * quad < size) {
        FloatQuads(run).at[quad] = x;
    }
}

uint load_word(uint64_t address)
{
    return Words(address).at[0];
}

uint load_byte(uint64_t address)
{
    return load_word(address & ~3ul) >> 8 * (uint(address) & 3) & 0xff;
}

/* At an even address. */
uint load_short(uint64_t address)
{
    return load_word(address & ~3ul) >> 8 * (uint(address) & 2) & 0xffff;
}

float load_half(uint64_t address)
{
    return unpackHalf2x16(load_short(address)).x;
}

/* Sixteen bytes at a multiple of `alignment`, which is a constant. It touches no word that holds
 * none of them. */
uvec4 load_quad(uint64_t address, uint alignment)
{
    if (alignment >= 16)
        return WordQuads(address).at[0];
    Words words = Words(address & ~3ul);
    uvec4 low = uvec4(words.at[0], words.at[1], words.at[2], words.at[3]);
    if (alignment >= 4)
        return low;
    uint shift = 8 * (uint(address) & 3);
    uvec4 high = uvec4(low.yzw, words.at[shift == 0 ? 3 : 4]);
    return low >> shift | high << 1 << 31 - shift; /* In two steps: 32 is too far for one. */
}

vec4 unpack_bytes(uint word)
{
    return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24);
}

/* Of whole numbers from -127 to 127. */
uint pack_bytes(vec4 x)
{
    uvec4 bytes = (uvec4(ivec4(x)) & 0xff) << uvec4(0, 8, 16, 24);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

vec4 unpack_halves(uvec2 words)
{
    return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

/* To nearest even, as f16_from_float() does. Some drivers' packHalf2x16() cuts towards zero. */
uvec2 pack_halves(vec4 x)
{
    uvec4 bits = floatBitsToUint(x), rest = bits & 0x7fffffff;
    uvec4 h = rest - (112u << 23) + 0xfff + (rest >> 13 & 1) >> 13;
    h = mix(h, uvec4(roundEven(abs(x) * 16777216.0)), lessThan(rest, uvec4(113u << 23)));
    h = mix(h, uvec4(0x7c00), greaterThanEqual(rest, uvec4(143u << 23)));
    h = mix(h, uvec4(0x7e00), greaterThan(rest, uvec4(0x7f800000)));
    h |= bits >> 16 & 0x8000;
    return h.xz | h.yw << 16;
}
