/* Reading weights. The block formats themselves are in gpu/formats.inc. */

/* A pipeline holds only the formats that its launch meets: a bit for each DataType. */
layout(constant_id = CONSTANT_TYPES_LOW) const uint TYPES_LOW = 0;
layout(constant_id = CONSTANT_TYPES_HIGH) const uint TYPES_HIGH = 0;

bool is(uint type, uint wanted)
{
    return ((wanted < 32 ? TYPES_LOW : TYPES_HIGH) >> wanted % 32 & 1) != 0 && type == wanted;
}

bool is_float(uint type)
{
    return is(type, TYPE_F32) || is(type, TYPE_F16) || is(type, TYPE_BF16) ||
           is(type, TYPE_F8_E4M3);
}

bool is_block(uint type)
{
    uint low = TYPES_LOW & ~(1 << TYPE_F32 | 1 << TYPE_F16 | 1 << TYPE_BF16);
    uint high = TYPES_HIGH & ~(1 << TYPE_F8_E4M3 - 32);
    return (low | high) != 0 && !is_float(type);
}

uint64_t matrix_row(GpuMatrix matrix, uint entry, uint row)
{
    return matrix.data + entry * matrix.entry_bytes + uint64_t(row) * matrix.row_bytes;
}

#define FUNCTION
#define Quad uvec4
#define float_from_bits uintBitsToFloat
#include "backend/gpu/formats.inc"

/* Weights 4 i to 4 i + 3 of a group. */
vec4 group_quad(Group g, uint i)
{
    return g.scale[i / 4] * unpack_bytes(g.codes[i]) + g.min[i / 4];
}

vec4 unpack_bfloats(uvec2 words)
{
    return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000);
}

/* Moved into a half, its bits mean 256 times less. */
vec4 unpack_e4m3(uint word)
{
    uvec4 bytes = uvec4(word) >> uvec4(0, 8, 16, 24), rest = bytes & 0x7f;
    uvec4 h = (bytes & 0x80) << 8 | mix(rest << 7, uvec4(0x7e00), equal(rest, uvec4(0x7f)));
    return 256 * unpack_halves(h.xz | h.yw << 16);
}

/* Weights 8 index to 8 index + 7 of a row of floats, which has the first of them. Its padding gives
 * 0 for those that it lacks. */
mat2x4 load_eight(uint type, uint64_t row, uint index, uint columns)
{
    if (is(type, TYPE_F32)) {
        mat2x4 w = mat2x4(FloatQuads(row).at[2 * index], vec4(0));
        if (8 * index + 4 < columns)
            w[1] = FloatQuads(row).at[2 * index + 1];
        return w;
    }
    if (is(type, TYPE_F8_E4M3)) {
        uvec2 bytes = WordPairs(row).at[index];
        return mat2x4(unpack_e4m3(bytes.x), unpack_e4m3(bytes.y));
    }
    uvec4 pairs = WordQuads(row).at[index];
    return is(type, TYPE_F16) ? mat2x4(unpack_halves(pairs.xy), unpack_halves(pairs.zw))
                              : mat2x4(unpack_bfloats(pairs.xy), unpack_bfloats(pairs.zw));
}

/* A group of any type as floats, with 0 past the row's end. */
void load_weights(uint type, uint64_t row, uint index, uint columns, out vec4 w[GROUP / 4])
{
    if (is_block(type)) {
        Group g = load_group(type, row, index);
        UNROLLED(i, GROUP / 4)
            w[i] = group_quad(g, i);
        return;
    }
    UNROLLED(i, GROUP / 8) {
        uint at = GROUP / 8 * index + i;
        mat2x4 eight = mat2x4(0);
        if (8 * at < columns)
            eight = load_eight(type, row, at, columns);
        w[2 * i] = eight[0];
        w[2 * i + 1] = eight[1];
    }
}
