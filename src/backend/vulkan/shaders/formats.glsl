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
    return (low | TYPES_HIGH & ~(1 << TYPE_F8_E4M3 - 32)) != 0 && !is_float(type);
}

uint64_t matrix_row(GpuMatrix matrix, uint entry, uint row)
{
    return matrix.data + entry * matrix.entry_bytes + uint64_t(row) * matrix.row_bytes;
}

#define FUNCTION
#define Quad uvec4
#define float_from_bits uintBitsToFloat
#define half_from_bits(bits) unpackHalf2x16(bits).x
#include "backend/gpu/formats.inc"

/* Drivers inline every format before they drop the unused, which takes most of their time. */
#if !BLOCKS
Group no_group;
#define load_group(matrix, row, index) no_group
#endif

/* Weights 4 i to 4 i + 3 of a group. */
vec4 group_quad(Group g, uint i)
{
    return g.scale[i / 4] * unpack_bytes(g.codes[i]) + g.min[i / 4];
}

vec4 unpack_bfloats(uvec2 words)
{
    return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000);
}

vec4 unpack_e4m3(uint word)
{
    vec4 x;
    UNROLLED(i, 4) {
        uint byte = word >> 8 * i;
        uint magnitude = (byte & 0x7f) == 0x7f ? 0x7fc00000 : floatBitsToUint(e4m3_magnitude(byte));
        x[i] = uintBitsToFloat((byte & 0x80) << 24 | magnitude);
    }
    return x;
}

/* Weights 8 index to 8 index + 7 of a row of floats, which has the first of them. Its padding gives
 * 0 for those that it lacks. */
mat2x4 load_eight(GpuMatrix matrix, uint64_t row, uint index)
{
    uint type = matrix.type;
    if (is(type, TYPE_F8_E4M3)) {
        uvec2 bytes = WordPairs(row).at[index];
        float scale = row_scale(matrix, row, 8 * index);
        return mat2x4(scale * unpack_e4m3(bytes.x), scale * unpack_e4m3(bytes.y));
    }
    if (is(type, TYPE_F32)) {
        mat2x4 w = mat2x4(FloatQuads(row).at[2 * index], vec4(0));
        if (8 * index + 4 < matrix.columns)
            w[1] = FloatQuads(row).at[2 * index + 1];
        return w;
    }
    uvec4 pairs = WordQuads(row).at[index];
    return is(type, TYPE_F16) ? mat2x4(unpack_halves(pairs.xy), unpack_halves(pairs.zw))
                              : mat2x4(unpack_bfloats(pairs.xy), unpack_bfloats(pairs.zw));
}

/* A group of any type as floats, with 0 past the row's end. */
void load_weights(GpuMatrix matrix, uint64_t row, uint index, out vec4 w[GROUP / 4])
{
    if (is_block(matrix.type)) {
        Group g = load_group(matrix, row, index);
        UNROLLED(i, GROUP / 4)
            w[i] = group_quad(g, i);
        return;
    }
    UNROLLED(i, GROUP / 8) {
        uint at = GROUP / 8 * index + i;
        mat2x4 eight = mat2x4(0);
        if (8 * at < matrix.columns)
            eight = load_eight(matrix, row, at);
        w[2 * i] = eight[0];
        w[2 * i + 1] = eight[1];
    }
}

float load_weight(GpuMatrix matrix, uint64_t row, uint column)
{
    if (is_block(matrix.type))
        return group_quad(load_group(matrix, row, column / GROUP), column % GROUP / 4)[column % 4];
    return load_eight(matrix, row, column / 8)[column % 8 / 4][column % 4];
}
