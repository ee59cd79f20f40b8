/* F32, F16, BF16 and FP8: one value to a block. */
#include "quant/codecs.h"
#include "quant/half.h"

static uint16_t read_half(const void *halves, size_t i)
{
    uint16_t half;
    memcpy(&half, (const uint8_t *)halves + i * sizeof half, sizeof half);
    return half;
}

static void write_half(void *halves, size_t i, uint16_t half)
{
    memcpy((uint8_t *)halves + i * sizeof half, &half, sizeof half);
}

void f32_decode(float *out, const void *blocks, size_t n)
{
    memcpy(out, blocks, n * sizeof *out);
}

void f32_encode(void *blocks, const float *values, size_t n)
{
    memcpy(blocks, values, n * sizeof *values);
}

void f16_decode(float *out, const void *blocks, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = f16_to_float(read_half(blocks, i));
}

void f16_encode(void *blocks, const float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        write_half(blocks, i, f16_from_float(values[i]));
}

void bf16_decode(float *out, const void *blocks, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = bf16_to_float(read_half(blocks, i));
}

void bf16_encode(void *blocks, const float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        write_half(blocks, i, bf16_from_float(values[i]));
}

/* Moved into a half, its bits mean 256 times less, subnormals included. It has no infinity. */
void e4m3_decode(float *out, const void *blocks, size_t n)
{
    const uint8_t *bytes = blocks;
    for (size_t i = 0; i < n; i++) {
        uint16_t magnitude =
            (bytes[i] & 0x7f) == 0x7f ? 0x7e00 : (uint16_t)((bytes[i] & 0x7f) << 7);
        out[i] = 256 * f16_to_float((uint16_t)((bytes[i] & 0x80) << 8 | magnitude));
    }
}
