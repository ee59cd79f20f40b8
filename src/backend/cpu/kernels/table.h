/* Compiles every kernel for the including file's ISA, into the table that it names KERNELS. */
#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/limits.h"
#include "backend/cpu/kernels/multiply.h"

#include "backend/cpu/kernels/direct.h"
#include "backend/cpu/kernels/rows.h"

#include "backend/cpu/kernels/across.h"
#include "backend/cpu/kernels/codebooks.h"
#include "backend/cpu/kernels/gathered.h"
#include "backend/cpu/kernels/mapped.h"
#include "backend/cpu/kernels/plain.h"
#include "backend/cpu/kernels/scan.h"
#include "backend/cpu/kernels/sparse.h"
#include "backend/cpu/kernels/state_space.h"
#ifdef HAS_WORD_DOTS
#include "backend/cpu/kernels/words.h"
#endif

/* clang-format off */
FLOAT_PANELS(DEFINE_MULTIPLY) DEFINE_BLOCK_MULTIPLIES UNPACKED_PANELS(DEFINE_MULTIPLY)
FLOAT_PANELS(DEFINE_FLOATS) DEFINE_BLOCK_FLOATS
DEFINE_BLOCK_CODES
#ifndef BOUND_BY_ARITHMETIC
FIELD_PANELS(DEFINE_MAPPED)
#endif
SPARSE_PANELS(DEFINE_SPARSE)
DEFINE_ACROSS(F32, ) DEFINE_ACROSS(F16, ) DEFINE_ACROSS(SCALED_BYTES, )
DEFINE_GATHERED(F32) DEFINE_GATHERED(F16) DEFINE_GATHERED(SCALED_BYTES)

#define MULTIPLY(format, ...) [PANEL_##format] = multiply_##format,
#define SPARSE(format, ...) [PANEL_##format] = sparse_##format,
#define FOR_CACHES(kernel) \
    {[PANEL_F32] = kernel##_F32, [PANEL_F16] = kernel##_F16, [PANEL_SCALED_BYTES] = kernel##_SCALED_BYTES}
#define FLOATS(format, ...) [PANEL_##format] = unpack_floats_##format,
#define MAPPED(format, ...) [PANEL_##format] = mapped_##format,
#define CODES(format, ...) [PANEL_##format] = unpack_codes_##format,

const Kernels KERNELS = {
    .multiply = {FLOAT_PANELS(MULTIPLY) BLOCK_PANELS(MULTIPLY) UNPACKED_PANELS(MULTIPLY)},
    .multiply_sparse = {SPARSE_PANELS(SPARSE)},
#ifndef BOUND_BY_ARITHMETIC
    .multiply_mapped = {FIELD_PANELS(MAPPED)},
#endif
#ifdef HAS_WORD_DOTS
    .multiply_words = {[PANEL_F16] = words_F16, [PANEL_BF16] = words_BF16},
#endif
    .multiply_across = FOR_CACHES(across),
    .score_gathered = FOR_CACHES(score_gathered),
    .add_gathered = FOR_CACHES(add_gathered),
    .unpack_floats = {FLOAT_PANELS(FLOATS) BLOCK_PANELS(FLOATS)},
    .unpack_codes = {BLOCK_PANELS(CODES)},
    .bytes_group_size = OWN_GROUP_BYTES,
    .scale_panel = scale_panel,
    .quantize = quantize,
    .quantize_entry = quantize,
    .task = {TASK_TOKENS, TASK_WIDTH, TASK_QUERIES},
    .add = add,
    .product = product,
    .scale = scale,
    .add_scaled = add_scaled,
    .sum = sum_row,
    .lerp = lerp,
    .activate = activate,
    .to_f16 = to_f16,
    .dot_rows = dot_rows,
    .add_rows = add_rows,
    .add_outer = add_outer,
    .softmax = softmax,
    .argmax = argmax,
    .norm = norm,
    .rope = rope,
    .rwkv7_keys = rwkv7_keys,
    .wkv_bonus = wkv_bonus,
    .wkv6 = wkv6,
    .wkv7 = wkv7,
    .delta_rule = delta_rule,
    .kda = kda,
    .mamba2 = mamba2,
    .convolve = convolve,
    .softmax_page = softmax_page,
    .spin = spin,
    .sweep = sweep,
    .instructions = instructions,
};
/* clang-format on */
