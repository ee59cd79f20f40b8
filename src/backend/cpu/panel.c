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

/* Rows, and their lanes of a panel. Either is made from the other by the same transposition. */
typedef struct Packing {
    uint8_t *panel, *rows;
    size_t row_bytes, row_stride, n_rows;
} Packing;

typedef enum Direction { TO_PANEL, TO_ROWS } Direction;

#define ALWAYS_INLINE static inline __attribute__((always_inline))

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

/* Where one side keeps the field at byte `at` of a row. */
ALWAYS_INLINE uint8_t *in_panel(Packing p, size_t row, size_t at, size_t field)
{
    return p.panel + at * PANEL_ROWS + row * field;
}

ALWAYS_INLINE uint8_t *in_rows(Packing p, size_t row, size_t at)
{
    return p.rows + row * p.row_stride + at;
}

/* 16 bytes of as many rows as they hold fields. Zipping n vectors with each other log2(n) times
 * transposes them. */
ALWAYS_INLINE void transpose(Packing p, Direction direction, size_t row, size_t at, size_t field)
{
    size_t n = sizeof(Quads) / field;
    Quads x[sizeof(Quads)], zipped[sizeof(Quads)];
    for (size_t i = 0; i < n; i++)
        memcpy(&x[i],
               direction == TO_PANEL ? in_rows(p, row + i, at)
                                     : in_panel(p, row, at + i * field, field),
               sizeof(Quads));
    for (size_t round = 1; round < n; round *= 2) {
        for (size_t i = 0; i < n; i++)
            zipped[i] = zip(x[i / 2], x[i / 2 + n / 2], field, i % 2);
        for (size_t i = 0; i < n; i++)
            x[i] = zipped[i];
    }
    for (size_t i = 0; i < n; i++)
        memcpy(direction == TO_PANEL ? in_panel(p, row, at + i * field, field)
                                     : in_rows(p, row + i, at),
               &x[i], sizeof(Quads));
}

/* Bytes `at` to `end` of each row, which are fields of one size. */
ALWAYS_INLINE void copy_fields(Packing p, Direction direction, size_t first_lane, size_t at,
                               size_t end, size_t field)
{
    if (p.n_rows == PANEL_ROWS && end - at >= sizeof(Quads)) {
        /* Rows may lie a power of two apart, and then all 32 would not fit their set in the cache.
         */
        for (size_t row = 0; row < PANEL_ROWS; row += sizeof(Quads) / field)
            for (size_t from = at; from < end; from += sizeof(Quads))
                transpose(p, direction, row, min_size(from, end - sizeof(Quads)), field);
        return;
    }
    for (; at < end; at += field) {
        for (size_t row = 0; row < p.n_rows; row++) {
            uint8_t *packed = in_panel(p, first_lane + row, at, field),
                    *dense = in_rows(p, row, at);
            memcpy(direction == TO_PANEL ? packed : dense, direction == TO_PANEL ? dense : packed,
                   field);
        }
    }
}

ALWAYS_INLINE void copy_blocks(Packing p, Direction direction, PanelFormat format, size_t lane)
{
    const PanelTraits *t = &panel_traits[format];
    size_t size = panel_is_float(format) ? p.row_bytes : t->block_bytes / PANEL_ROWS;
    size_t before = panel_is_float(format) && format != PANEL_F32 ? size : t->before_quads;
    for (size_t at = 0; at < p.row_bytes; at += size) {
        if (before % 2 || format == PANEL_F8_E4M3)
            copy_fields(p, direction, lane, at, at + before, 1);
        else
            copy_fields(p, direction, lane, at, at + before, 2);
        copy_fields(p, direction, lane, at + before, at + size - t->after_quads, QUAD);
        copy_fields(p, direction, lane, at + size - t->after_quads, at + size, 2);
    }
}

void pack_piece(const Weight *piece, size_t n_rows, const uint8_t *rows, size_t row_stride)
{
    Packing p = {piece->data, (uint8_t *)rows, type_bytes(piece->type, piece->columns), row_stride,
                 n_rows};
    copy_blocks(p, TO_PANEL, panel_format(piece->type), 0);
}

void pack_panel(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    Weight panel = {PANEL_ROWS, matrix->columns, matrix->type, .data = panel_of(matrix, first_row)};
    pack_piece(&panel, n_rows, rows, type_bytes(matrix->type, matrix->columns));
}

/* The rows lie in one panel. */
static void decode_lanes(float *out, const Weight *matrix, size_t first_row, size_t n_rows)
{
    uint8_t pieces[PANEL_ROWS * LARGEST_BLOCK * sizeof(float)];
    Packing p = {panel_of(matrix, first_row), pieces, .n_rows = n_rows};
    for (size_t column = 0; column < matrix->columns; column += LARGEST_BLOCK) {
        size_t n = min_size(LARGEST_BLOCK, matrix->columns - column);
        p.row_bytes = p.row_stride = type_bytes(matrix->type, n);
        copy_blocks(p, TO_ROWS, panel_format(matrix->type), first_row % PANEL_ROWS);
        for (size_t row = 0; row < n_rows; row++)
            type_info(matrix->type)
                ->decode(out + row * matrix->columns + column, in_rows(p, row, 0), n);
        p.panel += p.row_bytes * PANEL_ROWS;
    }
}

void unpack_rows(float *out, const Weight *matrix, size_t first_row, size_t n_rows)
{
    size_t columns = matrix->columns;
    if (matrix->mapped)
        type_info(matrix->type)
            ->decode(out, (uint8_t *)matrix->data + first_row * type_bytes(matrix->type, columns),
                     n_rows * columns);
    for (size_t done = 0, n; !matrix->mapped && done < n_rows; done += n) {
        n = min_size(PANEL_ROWS - (first_row + done) % PANEL_ROWS, n_rows - done);
        decode_lanes(out + done * columns, matrix, first_row + done, n);
    }
    for (size_t row = 0; row < n_rows; row++)
        apply_row_scales(matrix, first_row + row, out + row * columns);
}
