#include "backend/cpu/panel.h"

#include <string.h>

PanelFormat panel_format(DataType type)
{
#define PANEL_OF_TYPE(type, ...) [TYPE_##type] = PANEL_##type,
    static const PanelFormat formats[TYPE_COUNT] = {[TYPE_F32] = PANEL_F32,
                                                    [TYPE_F16] = PANEL_F16,
                                                    [TYPE_BF16] = PANEL_BF16,
                                                    [TYPE_F8_E4M3] = PANEL_F8_E4M3,
                                                    BLOCK_PANELS(PANEL_OF_TYPE)};
    return formats[type];
}

size_t packed_bytes(const Weight *matrix)
{
    return round_up(matrix->rows, PANEL_ROWS) * type_bytes(matrix->type, matrix->columns);
}

static uint8_t *panel_of(const Weight *matrix, size_t row)
{
    size_t row_bytes = type_bytes(matrix->type, matrix->columns);
    return (uint8_t *)matrix->data + row / PANEL_ROWS * PANEL_ROWS * row_bytes;
}

/* Of the field at `offset` within a block. */
static size_t field_bytes(PanelFormat format, size_t offset)
{
    const PanelTraits *t = &panel_traits[format];
    size_t size = t->block_bytes / PANEL_ROWS;
    if (panel_is_float(format))
        return size;
    return offset >= t->before_quads && offset < size - t->after_quads ? QUAD : size % 2 ? 1 : 2;
}

typedef struct Packing {
    uint8_t *panel;
    const uint8_t *rows;
    size_t row_bytes, n_rows;
} Packing;

typedef uint32_t Quads __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef uint8_t Bytes __attribute__((vector_size(16)));

static inline Quads zip(Quads a, Quads b, size_t field, bool upper)
{
    if (field == QUAD)
        return upper ? __builtin_shufflevector(a, b, 2, 6, 3, 7)
                     : __builtin_shufflevector(a, b, 0, 4, 1, 5);
    if (field == 1) {
        Bytes x = (Bytes)a, y = (Bytes)b;
        return (Quads)(upper ? __builtin_shufflevector(x, y, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                                                       13, 29, 14, 30, 15, 31)
                             : __builtin_shufflevector(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5,
                                                       21, 6, 22, 7, 23));
    }
    Halves x = (Halves)a, y = (Halves)b;
    return (Quads)(upper ? __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15)
                         : __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11));
}

/* 16 bytes of all 32 rows. Zipping n vectors with each other log2(n) times transposes them. */
static inline __attribute__((always_inline)) void transpose(Packing p, size_t at, size_t field)
{
    size_t n = sizeof(Quads) / field;
    for (size_t row = 0; row < PANEL_ROWS; row += n) {
        Quads x[sizeof(Quads)], zipped[sizeof(Quads)];
        for (size_t i = 0; i < n; i++)
            memcpy(&x[i], p.rows + (row + i) * p.row_bytes + at, sizeof(Quads));
        for (size_t round = 1; round < n; round *= 2) {
            for (size_t i = 0; i < n; i++)
                zipped[i] = zip(x[i / 2], x[i / 2 + n / 2], field, i % 2);
            for (size_t i = 0; i < n; i++)
                x[i] = zipped[i];
        }
        for (size_t i = 0; i < n; i++)
            memcpy(p.panel + (at + i * field) * PANEL_ROWS + row * field, &x[i], sizeof(Quads));
    }
}

/* Bytes `at` to `end` of each row, which are fields of one size. */
static inline __attribute__((always_inline)) void pack_fields(Packing p, size_t at, size_t end,
                                                              size_t field)
{
    if (p.n_rows == PANEL_ROWS && end - at >= sizeof(Quads)) {
        for (; at < end; at += sizeof(Quads))
            transpose(p, min_size(at, end - sizeof(Quads)), field);
        return;
    }
    for (; at < end; at += field)
        for (size_t row = 0; row < p.n_rows; row++)
            memcpy(p.panel + at * PANEL_ROWS + row * field, p.rows + row * p.row_bytes + at, field);
}

void pack_panel(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    PanelFormat format = panel_format(matrix->type);
    Packing p = {panel_of(matrix, first_row), rows, type_bytes(matrix->type, matrix->columns),
                 n_rows};
    const PanelTraits *t = &panel_traits[format];
    size_t size = panel_is_float(format) ? p.row_bytes : t->block_bytes / PANEL_ROWS;
    size_t before = panel_is_float(format) && format != PANEL_F32 ? size : t->before_quads;
    for (size_t at = 0; at < p.row_bytes; at += size) {
        if (before % 2 || format == PANEL_F8_E4M3)
            pack_fields(p, at, at + before, 1);
        else
            pack_fields(p, at, at + before, 2);
        pack_fields(p, at + before, at + size - t->after_quads, QUAD);
        pack_fields(p, at + size - t->after_quads, at + size, 2);
    }
}

static void decode_row(float *out, const Weight *matrix, size_t row)
{
    const TypeInfo *info = type_info(matrix->type);
    if (matrix->mapped) {
        info->decode(out, (uint8_t *)matrix->data + row * type_bytes(matrix->type, matrix->columns),
                     matrix->columns);
        return;
    }
    PanelFormat format = panel_format(matrix->type);
    const uint8_t *panel = panel_of(matrix, row);
    uint8_t piece[LARGEST_BLOCK * sizeof(float)];
    for (size_t column = 0; column < matrix->columns; column += LARGEST_BLOCK) {
        size_t n = min_size(LARGEST_BLOCK, matrix->columns - column),
               size = type_bytes(matrix->type, n);
        for (size_t block = 0; block < size; block += info->block_bytes) {
            for (size_t at = block, field; at < block + info->block_bytes; at += field) {
                field = field_bytes(format, at - block);
                memcpy(piece + at, panel + at * PANEL_ROWS + row % PANEL_ROWS * field, field);
            }
        }
        info->decode(out + column, piece, n);
        panel += size * PANEL_ROWS;
    }
}

void unpack_row(float *out, const Weight *matrix, size_t row)
{
    decode_row(out, matrix, row);
    apply_row_scales(matrix, row, out);
}
