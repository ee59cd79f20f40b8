/* Activations in 8 bits, for caches and for integer products. */

/* Returns the scale. It is NaN if any of the values is, so that their products are too. */
float quantise(vec4 x[GROUP / 4], out uvec4 codes[2])
{
    uvec4 bits = uvec4(0);
    UNROLLED(i, GROUP / 4)
        bits = max(bits, floatBitsToUint(x[i]) & 0x7fffffff);
    float scale = uintBitsToFloat(max(max(bits.x, bits.y), max(bits.z, bits.w))) / 127;
    UNROLLED(i, GROUP / 4)
        codes[i / 4][i % 4] = scale > 1e-37 ? pack_bytes(roundEven(x[i] / scale)) : 0;
    return scale;
}

#if INT8_DOT
/* OpSDot, spelled out for compilers that lack GL_EXT_integer_dot_product. */
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019],
                  id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);

int dot_bytes(uvec4 a, uvec4 b)
{
    return signed_dot(a.x, b.x, 0) + signed_dot(a.y, b.y, 0) + signed_dot(a.z, b.z, 0) +
           signed_dot(a.w, b.w, 0);
}

/* PACKED_BYTES: two quads of codes, and then the scale and the sum of each half. */
struct Bytes {
    uvec4 codes[2];
    vec3 scale_and_sums;
};

Bytes to_bytes(vec4 x[GROUP / 4])
{
    Bytes b;
    float scale = quantise(x, b.codes);
    b.scale_and_sums = scale * vec3(1, dot_bytes(b.codes[0], uvec4(EACH_BYTE)),
                                    dot_bytes(b.codes[1], uvec4(EACH_BYTE)));
    return b;
}

/* A Group in three quads. */
struct WeightBytes {
    uvec4 codes[2];
    vec4 scales_and_mins;
};

WeightBytes to_bytes(Group g)
{
    WeightBytes w;
    UNROLLED(i, GROUP / 4)
        w.codes[i / 4][i % 4] = g.codes[i];
    w.scales_and_mins = vec4(g.scale[0], g.scale[1], g.min[0], g.min[1]);
    return w;
}

float dot_group(WeightBytes w, Bytes x)
{
    vec2 sums = vec2(dot_bytes(w.codes[0], x.codes[0]), dot_bytes(w.codes[1], x.codes[1]));
    return dot(w.scales_and_mins, vec4(x.scale_and_sums.x * sums, x.scale_and_sums.yz));
}
#endif
