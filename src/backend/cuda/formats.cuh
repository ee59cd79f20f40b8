/* Reading weights as the file has them, 16 bytes to a load. */
#ifndef BACKEND_CUDA_FORMATS_CUH
#define BACKEND_CUDA_FORMATS_CUH

#include "backend/cuda/common.cuh"
#include "quant/codebooks.h"

constexpr uint32_t GROUP = 32; /* Numbers that a thread unpacks at a time. */

/* 0 for a block format. */
__host__ __device__ constexpr uint32_t float_bytes(uint32_t type)
{
    return type == TYPE_F32 ? 4 : type == TYPE_F16 || type == TYPE_BF16 ? 2 : type == TYPE_F8_E4M3;
}

/* Sixteen bytes. */
struct Quad {
    uint32_t words[4];

    __device__ uint32_t operator[](uint32_t i) const
    {
        return words[i];
    }
};

DEVICE Quad load_vector(const void *aligned)
{
    uint4 v = *static_cast<const uint4 *>(aligned);
    return {{v.x, v.y, v.z, v.w}};
}

/* What gpu/formats.inc asks for. The type is the same for a whole warp, so choosing at run time
 * costs little, and saves compiling every kernel for every format. */
namespace blocks
{

using uint = uint32_t;
#define FUNCTION DEVICE
#define UNROLLED(i, n) UNROLLED_FOR (uint i = 0; (i) < (n); (i)++)

DEVICE bool is(uint type, uint wanted)
{
    return type == wanted;
}

DEVICE uint load_byte(GpuAddress address)
{
    return *global<const uint8_t>(address);
}

DEVICE uint load_short(GpuAddress address)
{
    return *global<const uint16_t>(address);
}

DEVICE uint load_word(GpuAddress address)
{
    return *global<const uint32_t>(address);
}

DEVICE float load_half(GpuAddress address)
{
    return from_half(load_short(address));
}

/* Loads the two aligned vectors around the bytes, and shifts those into place. */
DEVICE Quad load_quad(GpuAddress address, uint alignment)
{
    if (alignment == 16)
        return load_vector(global<const uint4>(address));
    uint skew = address % 16;
    const uint4 *vectors = global<const uint4>(address - skew);
    uint4 a = vectors[0], b = vectors[1];
    uint window[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    UNROLLED (i, 6)
        window[i] = skew & 8 ? window[i + 2] : window[i];
    UNROLLED (i, 5)
        window[i] = skew & 4 ? window[i + 1] : window[i];
    Quad quad;
    UNROLLED (i, 4)
        quad.words[i] = __funnelshift_r(window[i], window[i + 1], alignment < 4 ? skew % 4 * 8 : 0);
    return quad;
}

DEVICE float float_from_bits(uint bits)
{
    return __uint_as_float(bits);
}

DEVICE float half_from_bits(uint bits)
{
    return from_half(bits);
}

#include "backend/gpu/formats.inc"

} // namespace blocks

using Codes = blocks::Group;

DEVICE Codes unpack(const GpuMatrix &m, const uint8_t *row, uint32_t group)
{
    return blocks::load_group(m, uintptr_t(row), group);
}

/* Integer conversions are slow, so each byte is set into the low bits of 2^23 instead. */
DEVICE float4 scale_bytes(uint32_t word, float scale, float offset)
{
    auto number = [=](uint32_t i) {
        float biased = __uint_as_float(__byte_perm(word ^ EACH_BYTE * 128, 0x4b000000, 0x7440 + i));
        return fmaf(scale, biased - (0x1p23f + 128), offset);
    };
    return {number(0), number(1), number(2), number(3)};
}

DEVICE float4 quad_of(const Codes &c, uint32_t quad)
{
    return scale_bytes(c.codes[quad], c.scale[quad / 4], c.min[quad / 4]);
}

/* Moved into a half, its bits mean 256 times less. */
DEVICE float from_e4m3(uint32_t byte)
{
    return (byte & 0x7f) == 0x7f ? NAN : 256 * from_half((byte & 0x80) << 8 | (byte & 0x7f) << 7);
}

/* What the numbers in a row's 16 bytes from byte `at` are multiplied by. Only FP8 has scales. */
template <uint32_t TYPE> DEVICE float scale_at(const GpuMatrix &m, const uint8_t *row, uint32_t at)
{
    return TYPE == TYPE_F8_E4M3 ? blocks::row_scale(m, uintptr_t(row), at) : 1;
}

/* Four of the numbers in 16 bytes of a float format. */
template <uint32_t TYPE> DEVICE float4 quad_of(const Quad &vector, uint32_t quad, float scale)
{
    auto number = [&](uint32_t i) {
        uint32_t byte = (4 * quad + i) * float_bytes(TYPE), bits = vector[byte / 4] >> byte % 4 * 8;
        return TYPE == TYPE_F32    ? __uint_as_float(bits)
               : TYPE == TYPE_F16  ? from_half(bits)
               : TYPE == TYPE_BF16 ? __uint_as_float(bits << 16)
                                   : from_e4m3(bits) * scale;
    };
    return {number(0), number(1), number(2), number(3)};
}

template <uint32_t TYPE>
DEVICE void decode_floats(float4 (&quads)[8], const GpuMatrix &m, const uint8_t *row,
                          uint32_t group)
{
    constexpr uint32_t QUADS = 4 / float_bytes(TYPE);
    UNROLLED_FOR (uint32_t i = 0; i < 8 / QUADS; i++) {
        uint32_t at = group * GROUP * float_bytes(TYPE) + 16 * i;
        bool present = at < m.columns * float_bytes(TYPE);
        Quad vector = present ? load_vector(row + at) : Quad{};
        float scale = scale_at<TYPE>(m, row, present ? at : 0);
        UNROLLED_FOR (uint32_t q = 0; q < QUADS; q++)
            quads[i * QUADS + q] = quad_of<TYPE>(vector, q, scale);
    }
}

DEVICE const uint8_t *matrix_row(const GpuMatrix &m, uint32_t entry, uint32_t row)
{
    return global<const uint8_t>(m.data) + entry * m.entry_bytes + size_t(row) * m.row_bytes;
}

/* A group of a row of any type, with zeros past the row's end. */
DEVICE void decode(float4 (&quads)[8], const GpuMatrix &m, const uint8_t *row, uint32_t group)
{
    if (m.type == TYPE_F32) {
        decode_floats<TYPE_F32>(quads, m, row, group);
    } else if (m.type == TYPE_F16) {
        decode_floats<TYPE_F16>(quads, m, row, group);
    } else if (m.type == TYPE_BF16) {
        decode_floats<TYPE_BF16>(quads, m, row, group);
    } else if (m.type == TYPE_F8_E4M3) {
        decode_floats<TYPE_F8_E4M3>(quads, m, row, group);
    } else {
        Codes c = group * GROUP < m.columns ? unpack(m, row, group) : Codes{};
        UNROLLED_FOR (uint32_t q = 0; q < 8; q++)
            quads[q] = quad_of(c, q);
    }
}

#endif
