/* AVX-512 with AMX's tile registers, which multiply 16 tokens by 16 rows in one instruction.
 *
 * A row of a tile register is a token's, and does not depend on the others. Weights are packed as
 * for any other ISA, and are arranged for the registers a piece at a time. */
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tiles.h"

#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/quantize.h"

enum { TILE_ROWS = 16, TILE_ROW_BYTES = 64 };

/* The first register of each kind. BF16 has four for sums, and two for each operand. */
enum { SUMS = 0, TOKENS = 4, WEIGHTS = 6, TILE_REGISTERS = 8 };

typedef struct TileConfig {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

/* Shapes the registers for `tokens` tokens, and `depth` bytes of each.
 *
 * The shapes belong to the thread, and a hook or the caller may have changed them since the last
 * kernel, as PyTorch does. Loading them is slow, so each kernel first looks at what is there. */
static void configure_tiles(size_t tokens, size_t depth, int first_of_tokens)
{
    TileConfig wanted = {.palette = 1}, current;
    UNROLL
    for (int i = 0; i < TILE_REGISTERS; i++) {
        wanted.rows[i] = (uint8_t)(i < WEIGHTS ? tokens : depth / QUAD);
        wanted.row_bytes[i] =
            (uint16_t)(i >= first_of_tokens && i < WEIGHTS ? depth : TILE_ROW_BYTES);
    }
    TILE_STORE_CONFIG(current);
    if (memcmp(&current, &wanted, sizeof wanted) != 0)
        TILE_LOAD_CONFIG(wanted);
}

/* Rows of memory to bring into the L2 cache, a few lines at a time. The L1 cache is full of the
 * piece in use, and a burst of prefetches would stall the arithmetic until memory had answered. */
typedef struct Ahead {
    uintptr_t at, row_end;
    size_t row_bytes, stride, rows_left;
    size_t step; /* The bytes for each call of fetch_ahead(). */
} Ahead;

/* It takes up to `n_calls`, or one for each row if that is more. */
INLINE Ahead plan_ahead(uintptr_t first, size_t row_bytes, size_t stride, size_t rows,
                        size_t n_calls)
{
    if (stride == row_bytes || rows <= 1) {
        row_bytes *= rows;
        rows = 1;
    }
    size_t step = divide_up(row_bytes, max_size(n_calls / rows, 1));
    return (Ahead){first, first + row_bytes, row_bytes, stride, rows - 1, step};
}

/* It stops at the end of a row. */
INLINE void fetch_ahead(Ahead *a)
{
    uintptr_t at = a->at, end = min_size(at + a->step, a->row_end);
    for (; at < end; at += CACHE_LINE)
        __asm__ volatile("prefetcht1 (%0)" : : "r"(at));
    a->at = at;
    if (at >= a->row_end && a->rows_left) {
        a->rows_left--;
        a->row_end += a->stride;
        a->at = a->row_end - a->row_bytes;
    }
}

typedef struct Prefetches {
    Ahead weights, tokens;
} Prefetches;

#include "backend/cpu/x86/amx_codes.h"
#include "backend/cpu/x86/amx_floats.h"

static bool uses_vectors(PanelFormat format)
{
    return format == PANEL_F32 || format == PANEL_F8_E4M3;
}

#define SPIN_TILES(dot)                         \
    for (size_t i = 0; i < rounds; i += 4) {    \
        dot(SUMS, TOKENS, WEIGHTS);             \
        dot(SUMS + 1, TOKENS, WEIGHTS + 1);     \
        dot(SUMS + 2, TOKENS + 1, WEIGHTS);     \
        dot(SUMS + 3, TOKENS + 1, WEIGHTS + 1); \
    }

/* A round is one instruction, on whatever the registers hold. */
static size_t spin(PanelFormat format, size_t rounds)
{
    if (uses_vectors(format))
        return kernels_avx512.spin(format, rounds);
    configure_tiles(TILE_ROWS, TILE_ROW_BYTES, TOKENS);
    if (panel_is_float(format)) {
        SPIN_TILES(TILE_DOT_BF16)
        return rounds * TILE_ROWS * LANES * STEP_TERMS;
    }
    SPIN_TILES(TILE_DOT_BYTES)
    return rounds * TILE_ROWS * LANES * TILE_ROW_BYTES;
}

static const char *instructions(PanelFormat format)
{
    if (uses_vectors(format))
        return kernels_avx512.instructions(format);
    return panel_is_float(format) ? "AMX tdpbf16ps" : "AMX tdpbssd";
}

/* clang-format off */
/* No rounded product skips zeros. Without a sparse kernel, nobody spends time listing them. */
#define SET_ROUNDED(format, ...) \
    kernels->multiply_rounded[PANEL_##format] = rounded_##format; \
    kernels->multiply_sparse[PANEL_##format] = NULL;

void extend_amx(Kernels *kernels)
{
    *kernels = kernels_avx512;
    ROUNDED_PANELS(SET_ROUNDED)
    kernels->multiply_many = multiply_many;
    kernels->quantize = quantize;
    kernels->task = (TaskShape){TASK_TOKENS, MOST_TASK_WIDTH, MOST_QUERIES};
    kernels->spin = spin;
    kernels->instructions = instructions;
}
/* clang-format on */
