/* Compiles every kernel for the including file's ISA, into the table that it names KERNELS. */
#include "backend/cpu/kernels/limits.h"
#include "backend/cpu/kernels/multiply.h"
#include "backend/cpu/kernels/rows.h"

#include "backend/cpu/kernels/across.h"
#include "backend/cpu/kernels/scan.h"

#define DEFINE_MULTIPLY(format)                     \
    static void multiply_##format(const Tile *tile) \
    {                                               \
        multiply(tile, PANEL_##format);             \
    }

#define DEFINE_UNPACK(unpack, format)                                                 \
    static void unpack##_##format(uint8_t *out, const uint8_t *panel, size_t columns) \
    {                                                                                 \
        unpack(out, panel, columns, PANEL_##format);                                  \
    }

DEFINE_MULTIPLY(F32)
DEFINE_MULTIPLY(F16)
DEFINE_MULTIPLY(BF16)
DEFINE_MULTIPLY(Q8_0)
DEFINE_MULTIPLY(Q4_0)
DEFINE_MULTIPLY(BYTES)
DEFINE_MULTIPLY(NIBBLES)
DEFINE_UNPACK(unpack_floats, F32)
DEFINE_UNPACK(unpack_floats, F16)
DEFINE_UNPACK(unpack_floats, BF16)
DEFINE_UNPACK(unpack_floats, Q8_0)
DEFINE_UNPACK(unpack_floats, Q4_0)
DEFINE_UNPACK(unpack_codes, Q8_0)
DEFINE_UNPACK(unpack_codes, Q4_0)

const Kernels KERNELS = {
    .multiply = {multiply_F32, multiply_F16, multiply_BF16, multiply_Q8_0, multiply_Q4_0,
                 multiply_BYTES, multiply_NIBBLES},
    .multiply_across = {multiply_across_F32, multiply_across_F16},
    .unpack_floats = {unpack_floats_F32, unpack_floats_F16, unpack_floats_BF16, unpack_floats_Q8_0,
                      unpack_floats_Q4_0},
    .unpack_codes = {[PANEL_Q8_0] = unpack_codes_Q8_0, [PANEL_Q4_0] = unpack_codes_Q4_0},
    .quantize = quantize,
    .add = add,
    .product = product,
    .scale = scale,
    .add_scaled = add_scaled,
    .lerp = lerp,
    .activate = activate,
    .to_f16 = to_f16,
    .softmax = softmax,
    .argmax = argmax,
    .norm = norm,
    .rope = rope,
    .rwkv7_keys = rwkv7_keys,
    .wkv_bonus = wkv_bonus,
    .wkv6 = wkv6,
    .wkv7 = wkv7,
    .delta_rule = delta_rule,
    .convolve = convolve,
    .softmax_page = softmax_page,
    .spin = spin,
    .sweep = sweep,
    .instructions = instructions,
};
