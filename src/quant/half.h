/* F16 and BF16 in portable C. Narrowing rounds to nearest, ties to even, as hardware does. */
#ifndef QUANT_HALF_H
#define QUANT_HALF_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define F16_MAX 65504.0f

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fffu;
    uint32_t subnormal = float_to_bits((float)(int32_t)rest * 0x1p-24f);
    uint32_t normal = (rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23);
    return float_from_bits(sign | (rest < 0x400 ? subnormal : normal));
}

static inline uint16_t f16_from_float(float value)
{
    uint32_t bits = float_to_bits(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest >= 143u << 23) /* Too large, or NaN. */
        return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (rest < 113u << 23) /* Adding a half leaves the subnormal's digits last in the mantissa. */
        return (uint16_t)(sign | (float_to_bits(float_from_bits(rest) + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

static inline float bf16_to_float(uint16_t half)
{
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline bool all_finite(const float *values, size_t count)
{
    enum { EXPONENT = 0x7f800000 };
    uint32_t found = 0;
    for (size_t i = 0; i < count; i++) /* With no early exit, so that it is vectorised. */
        found |= (float_to_bits(values[i]) & EXPONENT) == EXPONENT;
    return !found;
}

#endif
