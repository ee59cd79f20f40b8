#include "backend/cpu/panel.h"

#include <string.h>

PanelFormat panel_format(DataType type)
{
    switch (type) {
    case TYPE_F16:
        return PANEL_F16;
    case TYPE_BF16:
        return PANEL_BF16;
    case TYPE_Q8_0:
        return PANEL_Q8_0;
    case TYPE_Q4_0:
        return PANEL_Q4_0;
    default:
        return PANEL_F32;
    }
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

/* Packing is a transposition. A block is cut into fields (a 16-bit scale and then quads, or one
 * float), and the field at offset n of each row's block goes to offset 32 n, beside its fellows. */
static size_t first_field_bytes(const TypeInfo *info)
{
    return info->block_bytes % QUAD ? sizeof(uint16_t) : QUAD;
}

static inline void interleave(uint8_t *to, const uint8_t *from, size_t row_bytes, size_t n_rows,
                              size_t field_bytes)
{
    for (size_t row = 0; row < n_rows; row++)
        memcpy(to + row * field_bytes, from + row * row_bytes, field_bytes);
}

void pack_panel(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    const TypeInfo *info = type_info(matrix->type);
    size_t row_bytes = type_bytes(matrix->type, matrix->columns);
    uint8_t *panel = panel_of(matrix, first_row);
    bool starts_narrow = first_field_bytes(info) == sizeof(uint16_t);
    for (size_t at = 0; at < row_bytes;) {
        size_t end = at + info->block_bytes;
        if (starts_narrow) {
            interleave(panel + at * PANEL_ROWS, rows + at, row_bytes, n_rows, sizeof(uint16_t));
            at += sizeof(uint16_t);
        }
        for (; at < end; at += QUAD)
            interleave(panel + at * PANEL_ROWS, rows + at, row_bytes, n_rows, QUAD);
    }
}

void unpack_row(float *out, const Weight *matrix, size_t row)
{
    const TypeInfo *info = type_info(matrix->type);
    const uint8_t *panel = panel_of(matrix, row);
    uint8_t piece[QUANT_BLOCK * sizeof(float)];
    for (size_t column = 0; column < matrix->columns; column += QUANT_BLOCK) {
        size_t n = min_size(QUANT_BLOCK, matrix->columns - column);
        size_t size = type_bytes(matrix->type, n);
        for (size_t at = 0, block_end = 0, field; at < size; at += field) {
            field = at == block_end ? first_field_bytes(info) : QUAD;
            block_end += at == block_end ? info->block_bytes : 0;
            memcpy(piece + at, panel + at * PANEL_ROWS + row % PANEL_ROWS * field, field);
        }
        info->decode(out + column, piece, n);
        panel += size * PANEL_ROWS;
    }
}
