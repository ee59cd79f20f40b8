/* What a comparison of whole ops cannot show of AMX: that the integer kernels give the vectors'
 * bits, that the others lose nothing beyond the rounding of their operands, and that all stay
 * inside those. It also checks the emulation, on which the rest depends. */
#include "emulated/tiles.h"
#include "rig.h"

#include "base/machine.h"
#include "quant/half.h"

#include <math.h>
#include <setjmp.h>
#include <sys/mman.h>

enum { SPAN = 1 << 20, OPERANDS = 4 };

/* `size` bytes that end where operand `i`'s guard begins, which cannot be touched. */
static void *before_guard(uint8_t *memory, size_t i, size_t size)
{
    return memory + (2 * i + 1) * SPAN - size;
}

static float *random_floats(float *out, size_t n, uint64_t *seed)
{
    for (size_t i = 0; i < n; i++)
        out[i] = random_float(seed);
    return out;
}

static uint8_t random_byte(uint64_t *seed)
{
    return (uint8_t)(128 + 127.99f * random_float(seed));
}

/* ---- Integers ---- */

/* Random bytes are sound blocks, as long as their scales are finite and of a usual size. */
static void fill_panels(uint8_t *panels, DataType type, size_t rows, size_t columns, uint64_t *seed)
{
    const TypeInfo *info = type_info(type);
    size_t row_bytes = type_bytes(type, columns),
           block_bytes = type_bytes(type, info->block_values);
    uint8_t *dense = must_have(mem_alloc(rows, row_bytes));
    for (uint8_t *block = dense; block < dense + rows * row_bytes; block += block_bytes) {
        float values[LARGEST_BLOCK], largest;
        do {
            for (size_t i = 0; i < block_bytes; i++)
                block[i] = random_byte(seed);
            info->decode(values, block, info->block_values);
            largest = 0;
            for (size_t i = 0; i < info->block_values; i++)
                largest = fmaxf(largest, fabsf(values[i]));
        } while (!all_finite(values, info->block_values) || largest < 1e-9f || largest > 1e9f);
    }
    Weight matrix = {rows, columns, type, .data = panels};
    for (size_t row = 0; row < rows; row += PANEL_ROWS)
        pack_panel(&matrix, row, PANEL_ROWS, dense + row * row_bytes);
    free(dense);
}

/* Many tokens on the tiles, against each of them alone on the vectors. */
static void check_codes(Check *c, uint8_t *memory, DataType type, size_t groups, size_t n_tokens)
{
    enum { PANELS = 2, ROWS = PANELS * PANEL_ROWS };
    const Kernels *kernels = c->isa->kernels;
    uint64_t seed = n_tokens;
    size_t columns = round_up(groups * QUANT_BLOCK, type_info(type)->block_values);
    size_t n_blocks = columns / QUANT_BLOCK, out_bytes = n_tokens * ROWS * sizeof(float);
    BlockProduct p = {panel_format(type),   .n_panels = PANELS,
                      .columns = columns,   .x_stride = n_blocks * sizeof(ActivationBlock),
                      .n_tokens = n_tokens, .accumulate = n_tokens % 2};
    p.panel_stride = panel_bytes(p.format, columns);
    uint8_t *panels = before_guard(memory, 0, PANELS * p.panel_stride);
    fill_panels(panels, type, ROWS, columns, &seed);
    ActivationBlock *x = before_guard(memory, 1, n_tokens * p.x_stride);
    for (size_t i = 0; i < n_tokens * n_blocks; i++)
        kernels->quantize(x + i, random_floats((float[QUANT_BLOCK]){0}, QUANT_BLOCK, &seed),
                          QUANT_BLOCK);
    p.panels = panels;
    p.x = (uint8_t *)x;
    p.out = (Strided){before_guard(memory, 2, out_bytes), ROWS};
    p.room = before_guard(memory, 3, ROUNDING_FLOATS * sizeof(float));
    memset(p.room, 0xff, ROUNDING_FLOATS * sizeof(float)); /* NaNs, which must reach no sum. */
    float *want = must_have(mem_alloc(1, out_bytes));
    memcpy(want, random_floats(p.out.data, n_tokens * ROWS, &seed), out_bytes);
    kernels->multiply_many(&p);
    for (size_t i = 0; i < n_tokens * PANELS; i++)
        kernels->multiply[p.format](&(Tile){panels + i % PANELS * p.panel_stride, columns,
                                            p.x + i / PANELS * p.x_stride, 0, 1,
                                            want + i * PANEL_ROWS, .accumulate = p.accumulate});
    expect(c, memcmp((void *)p.out.data, (void *)want, out_bytes) == 0,
           "%s, %zu columns, %zu tokens: the tiles give other bits than the vectors",
           type_info(type)->name, columns, n_tokens);
    free(want);
}

/* ---- BF16 ---- */

static double rounded(float x)
{
    return bf16_to_float(bf16_from_float(x));
}

/* Fills a column of a panel, and gives what its weights round to. */
static void fill_column(uint8_t *column, PanelFormat format, double *weights, uint64_t *seed)
{
    float scale = random_float(seed);
    for (size_t row = 0; row < PANEL_ROWS; row++) {
        uint16_t *half = (uint16_t *)column + row;
        if (format == PANEL_F16)
            weights[row] = rounded(f16_to_float(*half = f16_from_float(random_float(seed))));
        else if (format == PANEL_BF16)
            weights[row] = bf16_to_float(*half = bf16_from_float(random_float(seed)));
        else
            weights[row] = rounded(scale * (float)(int8_t)(column[row] = random_byte(seed)));
    }
    if (format == PANEL_SCALED_BYTES)
        memcpy(column + PANEL_ROWS, &scale, sizeof scale);
}

/* `p` has its sizes. Each sum must be as close as F32 can make it. */
static void check_rounded(Check *c, uint8_t *memory, PanelFormat format, RoundedProduct p)
{
    uint64_t seed = p.n_tokens;
    size_t rows = p.n_panels * PANEL_ROWS;
    size_t terms = p.across ? rows : p.columns, n_sums = p.across ? p.columns : rows;
    p.panel_stride = panel_bytes(format, p.columns);
    uint8_t *panels = before_guard(memory, 0, p.n_panels * p.panel_stride);
    double *weights = must_have(mem_alloc(p.columns * rows, sizeof *weights));
    for (size_t i = 0; i < p.n_panels * p.columns; i++)
        fill_column(panels + panel_bytes(format, i), format,
                    weights + i % p.columns * rows + i / p.columns * PANEL_ROWS, &seed);
    p.panels = panels;
    p.x = (Strided){before_guard(memory, 1, p.n_tokens * terms * sizeof(float)), terms};
    random_floats(p.x.data, p.n_tokens * terms, &seed);
    p.out.stride = round_up(n_sums, PANEL_ROWS);
    p.out.data = before_guard(memory, 2, p.n_tokens * p.out.stride * sizeof(float));
    for (size_t i = 0; i < p.n_tokens * p.out.stride; i++)
        p.out.data[i] = p.accumulate ? (float)(i % 7) : NAN;
    p.room = before_guard(memory, 3, ROUNDING_FLOATS * sizeof(float));
    memset(p.room, 0xff, ROUNDING_FLOATS * sizeof(float)); /* NaNs, which must reach no sum. */
    c->isa->kernels->multiply_rounded[format](&p);

    size_t wrong = 0;
    for (size_t t = 0; t < p.n_tokens; t++) {
        for (size_t j = 0, at = t * p.out.stride; j < n_sums; j++, at++) {
            double want = p.accumulate ? (double)(at % 7) : 0, size = want;
            for (size_t k = 0; k < terms; k++) {
                double term = rounded(p.x.data[t * terms + k]) *
                              weights[p.across ? j * rows + k : k * rows + j];
                want += term;
                size += fabs(term);
            }
            wrong += !(fabs(p.out.data[at] - want) <= 5e-7 * size);
        }
    }
    expect(c, wrong == 0, "format %d, %zu rows, %zu columns, %zu tokens, across %d: %zu wrong sums",
           format, rows, p.columns, p.n_tokens, p.across, wrong);
    free(weights);

    /* The last token alone takes the vectors, where many took the tiles. */
    float *last = p.out.data + (p.n_tokens - 1) * p.out.stride;
    p.x.data += (p.n_tokens - 1) * terms;
    p.out.data = must_have(mem_alloc(p.out.stride, sizeof(float)));
    for (size_t j = 0; j < p.out.stride; j++)
        p.out.data[j] = (float)(((p.n_tokens - 1) * p.out.stride + j) % 7);
    p.n_tokens = 1;
    c->isa->kernels->multiply_rounded[format](&p);
    expect(c, memcmp((void *)p.out.data, (void *)last, n_sums * sizeof *last) == 0,
           "format %d, %zu columns, across %d: a token has other bits alone", format, p.columns,
           p.across);
    free(p.out.data);
}

/* A step takes 32 values at once, of which a query may see only the first few. */
static void check_later_nan(Check *c, DataType cache_type)
{
    enum { TOKENS = 40, NAN_TOKEN = 21, WIDTH = 32 };
    Rig rigs[2];
    const float *results[2];
    for (size_t i = 0; i < 2; i++) {
        Rig *rig = &rigs[i];
        rig_open(rig, c->isa, GANDER_PRECISION_FAST, 1, TOKENS);
        rig->device.cache_type = cache_type;
        rig->nan_token = i * NAN_TOKEN;
        Value x = rig_input(rig, WIDTH, 0, 1);
        rig_compile(rig, op_attention(&rig->plan, x, x, x, 1, 1, 0.25f));
        results[i] = rig_run(rig, (size_t[]){TOKENS, 0});
    }
    expect(c,
           memcmp((void *)results[0], (void *)results[1], NAN_TOKEN * WIDTH * sizeof(float)) == 0,
           "a NaN reaches earlier positions through cache type %d", cache_type);
    expect(c, !all_finite(results[1] + NAN_TOKEN * WIDTH, WIDTH), "cache type %d hides a NaN",
           cache_type);
    rig_close(&rigs[0]);
    rig_close(&rigs[1]);
}

/* ---- The emulation ---- */

static jmp_buf after_fault;

static void leave_instruction(const char *why)
{
    (void)why;
    longjmp(after_fault, 1);
}

/* Tiles 0, 1 and 2 make a product of 2 by 8 bytes and 2 by 12, once byte `at` is set to `value`. */
static void configure(size_t at, uint8_t value)
{
    uint8_t config[64] = {1, [16] = 12, [18] = 8, [20] = 12, [48] = 2, 2, 2};
    config[at] = value;
    emulated_ldtilecfg(config);
}

static bool faults(size_t at, uint8_t value, int last_tile)
{
    if (setjmp(after_fault))
        return true;
    configure(at, value);
    emulated_tdpbf16ps(0, 1, last_tile);
    return false;
}

static void check_faults(Check *c)
{
    static const struct {
        uint8_t at, value, last_tile;
        const char *fault;
    } cases[] = {
        {0, 0, 2, "no configuration"},     {0, 2, 2, "an unknown palette"},
        {9, 1, 2, "a reserved byte"},      {56, 1, 2, "a ninth tile"},
        {21, 1, 2, "a long row"},          {51, 1, 2, "rows without bytes"},
        {0, 1, 3, "an unconfigured tile"}, {0, 1, 0, "a tile twice"},
        {48, 1, 2, "unequal rows"},        {16, 8, 2, "unequal widths"},
        {50, 3, 2, "unequal depths"},      {18, 10, 2, "part of an element"},
    };
    void (*usual)(const char *) = on_tile_fault;
    on_tile_fault = leave_instruction;
    expect(c, !faults(0, 1, 2), "a sound product faults");
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect(c, faults(cases[i].at, cases[i].value, cases[i].last_tile), "no fault for %s",
               cases[i].fault);
    on_tile_fault = usual;
}

/* The first sum shows the order: 1 survives only if 2^30 and its negative meet first. The second
 * shows that a denormal counts as zero, and the third a tie that goes to the even side. */
static void check_bf16_order(Check *c)
{
    enum { ONE = 0x3f80, LARGE = 0x4e80, MINUS = 0x8000, DENORMAL = 1, HALF_ULP = 0x3380 };
    static const uint16_t a[2][4] = {{ONE, ONE, ONE, ONE}, {LARGE}};
    static const uint16_t b[2][6] = {{LARGE, ONE, DENORMAL, 0, ONE, HALF_ULP}, {LARGE | MINUS}};
    float sums[2][3];
    configure(0, 1);
    emulated_tileloadd(1, a, sizeof *a);
    emulated_tileloadd(2, b, sizeof *b);
    emulated_tdpbf16ps(0, 1, 2);
    emulated_tilestored(0, sums, sizeof *sums);
    expect(c, sums[0][0] == 1 && sums[1][1] == 0 && sums[0][2] == 1,
           "tdpbf16ps gives %a, %a and %a", sums[0][0], sums[1][1], sums[0][2]);
}

/* `gander bench` takes its peak from this count. A whole product has 16 by 16 sums. */
static void check_spin(Check *c)
{
    emulated_byte_products = emulated_bf16_products = 0;
    size_t bytes = c->isa->kernels->spin(PANEL_NIBBLES, 8),
           halves = c->isa->kernels->spin(PANEL_BF16, 8);
    expect(c,
           bytes == emulated_byte_products * 256 * 64 &&
               halves == emulated_bf16_products * 256 * 32,
           "spin() claims other work than it does");
}

void check_tiles(Check *c)
{
    uint8_t *memory = must_have(pages_alloc(2 * OPERANDS * SPAN));
    for (size_t i = 0; i < OPERANDS; i++)
        expect(c, mprotect(before_guard(memory, i, 0), SPAN, PROT_NONE) == 0, "no guard page");

    /* Each side of a register of tokens, of two, and of the room for them. */
    static const size_t tokens[] = {1, 2, 3, 4, 8, 9, 13, 16, 17, 25, 31, 32, 45, 48, 129, 285};
    static const size_t columns[] = {1, 16, 17, 32, 33, 64, 95, 530};
#define TYPE_OF_PANEL(type, ...) TYPE_##type,
    static const DataType quantised[] = {BLOCK_PANELS(TYPE_OF_PANEL)};
    static const PanelFormat floats[] = {PANEL_F16, PANEL_BF16, PANEL_SCALED_BYTES};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        for (size_t j = i % 2; j < COUNT_OF(quantised); j += 2)
            check_codes(c, memory, quantised[j], 1 + (i + j) % 11,
                        min_size(tokens[i], MOST_TASK_TOKENS));
        for (size_t j = 0; j < COUNT_OF(columns); j++) {
            RoundedProduct p = {.n_panels = 1 + j % 2,
                                .columns = columns[j],
                                .n_tokens = tokens[i],
                                .accumulate = (i + j / 2) % 2};
            check_rounded(c, memory, floats[(i + j) % 3], p);
            p.across = true;
            p.n_panels = j == 2 ? 18 : p.n_panels;
            check_rounded(c, memory, floats[(i + j) % 3], p);
        }
    }
    pages_free(memory, 2 * OPERANDS * SPAN);
    check_later_nan(c, TYPE_F16);
    check_later_nan(c, TYPE_Q8_0);

    if (c->isa->ask_permission == emulated_ask_for_amx) {
        check_faults(c);
        check_bf16_order(c);
        check_spin(c);
    }
}
