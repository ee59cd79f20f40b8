#include "tiles.h"

#include "base/machine.h"
#include "quant/half.h"

#include <stdatomic.h>
#include <stdio.h>

enum { REGISTERS = 8, MOST_ROWS = 16, MOST_BYTES = 64, ELEMENT = 4, ELEMENTS = 16 };

/* Offsets in a configuration. All other bytes are reserved. */
enum { PALETTE = 0, START_ROW = 1, ROW_BYTES = 16, ROWS = 48, CONFIG_BYTES = 64 };

typedef union Row {
    uint8_t bytes[MOST_BYTES];
    uint16_t halves[2 * ELEMENTS];
    uint32_t sums[ELEMENTS];
    float floats[ELEMENTS];
} Row;

static _Thread_local uint8_t config[CONFIG_BYTES];
static _Thread_local Row registers[REGISTERS][MOST_ROWS];
_Thread_local size_t emulated_byte_products, emulated_bf16_products;
static atomic_bool permitted;

static void abort_on_fault(const char *why)
{
    printf("FAIL: AMX would fault: %s\n", why);
    fflush(stdout);
    abort();
}

void (*on_tile_fault)(const char *why) = abort_on_fault;

static void require(bool holds, const char *why)
{
    if (!holds)
        on_tile_fault(why);
}

bool emulated_ask_for_amx(void)
{
    permitted = true;
    return true;
}

typedef struct TileShape {
    size_t rows, bytes;
} TileShape;

static TileShape shape_in(const uint8_t *from, int tile)
{
    const uint8_t *bytes = from + ROW_BYTES + 2 * tile;
    return (TileShape){from[ROWS + tile], bytes[0] + 256u * bytes[1]};
}

static void check_config(const uint8_t *given)
{
    require(given[PALETTE] == 1, "no such palette");
    /* The hardware would take it, and skip the first rows of the next load. */
    require(given[START_ROW] == 0, "a start row is set");
    for (int at = START_ROW + 1; at < CONFIG_BYTES; at++) {
        bool used = (at >= ROW_BYTES && at < ROW_BYTES + 2 * REGISTERS) ||
                    (at >= ROWS && at < ROWS + REGISTERS);
        require(used || given[at] == 0, "a reserved byte is set");
    }
    for (int tile = 0; tile < REGISTERS; tile++) {
        TileShape s = shape_in(given, tile);
        require(s.rows <= MOST_ROWS && s.bytes <= MOST_BYTES, "a tile is too large");
        require((s.rows == 0) == (s.bytes == 0), "a tile has only one of its sizes");
    }
}

void emulated_ldtilecfg(const void *given)
{
    if (((const uint8_t *)given)[PALETTE] == 0) {
        memset(config, 0, sizeof config);
    } else {
        check_config(given);
        memcpy(config, given, sizeof config);
    }
    memset(registers, 0, sizeof registers);
}

void emulated_sttilecfg(void *out)
{
    memcpy(out, config, sizeof config);
}

static TileShape usable_shape(int tile)
{
    require(permitted, "the process has no permission");
    require(tile >= 0 && tile < REGISTERS, "no such tile");
    TileShape s = shape_in(config, tile);
    require(s.rows > 0, "a tile is not configured");
    require(s.bytes % ELEMENT == 0, "a row is not whole elements");
    return s;
}

void emulated_tilezero(int tile)
{
    usable_shape(tile);
    memset(registers[tile], 0, sizeof registers[tile]);
}

void emulated_tileloadd(int tile, const void *from, size_t stride)
{
    TileShape s = usable_shape(tile);
    for (size_t row = 0; row < s.rows; row++)
        memcpy(&registers[tile][row], (const uint8_t *)from + row * stride, s.bytes);
}

void emulated_tilestored(int tile, void *to, size_t stride)
{
    TileShape s = usable_shape(tile);
    for (size_t row = 0; row < s.rows; row++)
        memcpy((uint8_t *)to + row * stride, &registers[tile][row], s.bytes);
}

/* Returns the shape of `a`. Bytes beyond a register's shape are always zero, so a product may run
 * over whole rows. */
static TileShape check_product(int sums, int a, int b)
{
    TileShape s = usable_shape(sums), left = usable_shape(a), right = usable_shape(b);
    require(sums != a && sums != b && a != b, "a product names a tile twice");
    require(s.rows == left.rows && s.bytes == right.bytes && left.bytes / ELEMENT == right.rows,
            "the shapes do not agree");
    return left;
}

void emulated_tdpbssd(int sums, int a, int b)
{
    TileShape left = check_product(sums, a, b);
    emulated_byte_products++;
    int16_t columns[ELEMENTS][MOST_BYTES], row[MOST_BYTES]; /* In this form the loop is quick. */
    for (size_t i = 0; i < MOST_BYTES; i++)
        for (size_t n = 0; n < ELEMENTS; n++)
            columns[n][i] =
                (int16_t)((registers[b][i / ELEMENT].bytes[n * ELEMENT + i % ELEMENT] ^ 128) - 128);
    for (size_t m = 0; m < left.rows; m++) {
        for (size_t i = 0; i < MOST_BYTES; i++)
            row[i] = (int16_t)((registers[a][m].bytes[i] ^ 128) - 128);
        for (size_t n = 0; n < ELEMENTS; n++) {
            int32_t sum = 0;
            for (size_t i = 0; i < MOST_BYTES; i++)
                sum += row[i] * columns[n][i];
            registers[sums][m].sums[n] += (uint32_t)sum;
        }
    }
}

/* The first terms of the pairs make one sum from zero, and the second terms another. Those two are
 * added to each other, and then to the register. Each step rounds to the nearest and flushes
 * denormals, whatever the thread's mode. A double holds a product exactly, as an FMA would. */
void emulated_tdpbf16ps(int sums, int a, int b)
{
    TileShape left = check_product(sums, a, b);
    size_t pairs = left.bytes / ELEMENT, width = usable_shape(sums).bytes / ELEMENT;
    emulated_bf16_products++;
    uint64_t mode = denormals_flush();
    double right[MOST_ROWS][2][ELEMENTS];
    for (size_t k = 0; k < pairs; k++)
        for (size_t n = 0; n < ELEMENTS; n++)
            for (size_t term = 0; term < 2; term++)
                right[k][term][n] = bf16_to_float(registers[b][k].halves[2 * n + term]);
    for (size_t m = 0; m < left.rows; m++) {
        float partial[2][ELEMENTS] = {{0}};
        for (size_t k = 0; k < pairs; k++) {
            for (size_t term = 0; term < 2; term++) {
                double factor = bf16_to_float(registers[a][m].halves[2 * k + term]);
                for (size_t n = 0; n < ELEMENTS; n++)
                    partial[term][n] = (float)(partial[term][n] + factor * right[k][term][n]);
            }
        }
        for (size_t n = 0; n < width; n++)
            registers[sums][m].floats[n] += partial[0][n] + partial[1][n];
    }
    denormals_restore(mode);
}
