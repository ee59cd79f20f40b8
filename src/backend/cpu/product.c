/* Some rows of a matrix times some tokens, on one thread.
 *
 * A few tokens are bound by memory, and read each panel straight through. Many are bound by
 * arithmetic: a piece of a panel is unpacked into the L1 cache once, and meets all of them there.
 * Both ways make the same sums in the same order. */
#include "backend/cpu/program.h"

#include <string.h>

enum {
    DIRECT_TASK_BYTES = 32 << 10, /* Enough to hide the cost of claiming a task. */
    /* The columns that are unpacked at a time: 12 to 20 kB. */
    FLOAT_COLUMNS = 128,
    CODE_COLUMNS = 512,
};

static size_t panel_stride(const Weight *matrix)
{
    return panel_bytes(panel_format(matrix->type), matrix->columns);
}

/* The rows of a product, in a matrix with a scale for each of its blocks; or else a NULL matrix.
 * Such scales multiply the weights, so the sums are those of the same values in F32. */
typedef struct ScaledRows {
    const Weight *matrix;
    size_t first;
} ScaledRows;

/* Gets the scales at `column` of the panel at `row`. Returns the column at which they end. */
static size_t gather_scales(float scales[PANEL_ROWS], ScaledRows s, size_t row, size_t column)
{
    const Weight *m = s.matrix;
    size_t block = column / m->scales.columns, last = m->rows - 1 - (s.first + row);
    size_t step = m->scales.rows == 1 ? scales_in_row(m) : 0;
    const float *first = row_scales(m, s.first + row) + block;
    for (size_t i = 0; i < PANEL_ROWS; i++)
        scales[i] = first[min_size(i, last) * step];
    return min_size((block + 1) * m->scales.columns, m->columns);
}

static void multiply_scaled(const Kernels *kernels, ScaledRows s, size_t row, Tile tile)
{
    float scales[PANEL_ROWS];
    tile.scales = scales;
    for (size_t column = 0; column < s.matrix->columns; column += tile.columns) {
        tile.columns = gather_scales(scales, s, row, column) - column;
        tile.accumulate = column > 0;
        kernels->multiply[PANEL_F8_E4M3](&tile);
        tile.panel += panel_bytes(PANEL_F8_E4M3, tile.columns);
        tile.x += tile.columns * sizeof(float);
    }
}

static void scale_piece(const Kernels *kernels, ScaledRows s, size_t row, size_t first_column,
                        size_t end, float *piece)
{
    for (size_t column = first_column, next; column < end; column = next) {
        float scales[PANEL_ROWS];
        next = min_size(gather_scales(scales, s, row, column), end);
        kernels->scale_panel(piece + (column - first_column) * PANEL_ROWS, scales, next - column);
    }
}

static void multiply_directly(const Kernels *kernels, const Product *p, ScaledRows s, Tile tile)
{
    for (size_t row = 0; row < p->width; row += PANEL_ROWS) {
        if (s.matrix)
            multiply_scaled(kernels, s, row, tile);
        else if (p->nonzeros)
            kernels->multiply_sparse[panel_format(p->matrix->type)](&tile, p->nonzeros);
        else
            kernels->multiply[panel_format(p->matrix->type)](&tile);
        tile.panel += panel_stride(p->matrix);
        tile.out += PANEL_ROWS;
    }
}

static size_t code_columns(const Kernels *kernels, PanelFormat unpacked)
{
    size_t group =
        unpacked == PANEL_BYTES ? kernels->bytes_group_size : panel_bytes(unpacked, QUANT_BLOCK);
    return group * (CODE_COLUMNS / QUANT_BLOCK) <= PIECE_FLOATS * sizeof(float) ? CODE_COLUMNS
                                                                                : CODE_COLUMNS / 2;
}

static void multiply_unpacked(const Kernels *kernels, const Product *p, ScaledRows s, Tile tile,
                              uint8_t *piece)
{
    PanelFormat format = panel_format(p->matrix->type);
    PanelFormat unpacked = p->blocks ? panel_traits[format].unpacked : PANEL_F32;
    Unpack *unpack = (p->blocks ? kernels->unpack_codes : kernels->unpack_floats)[format];
    size_t step = p->blocks ? code_columns(kernels, unpacked) : FLOAT_COLUMNS;
    size_t stride = panel_stride(p->matrix);
    size_t n_panels = divide_up(p->width, PANEL_ROWS);
    const uint8_t *panels = tile.panel;
    tile.panel = piece;
    for (size_t column = 0; column < p->matrix->columns; column += step) {
        const uint8_t *first = panels + panel_bytes(format, column);
        tile.columns = min_size(step, p->matrix->columns - column);
        tile.accumulate = column > 0;
        tile.upcoming_bytes = panel_bytes(format, tile.columns);
        /* The thread's next task most likely has the rows that follow. */
        const uint8_t *after = column + step < p->matrix->columns
                                   ? panels + panel_bytes(format, column + step)
                                   : panels + n_panels * stride;
        for (size_t i = 0; i < n_panels; i++) {
            const uint8_t *packed = first + i * stride;
            tile.upcoming = i + 1 < n_panels ? packed + stride : after;
            tile.out = p->out.data + i * PANEL_ROWS;
            unpack(piece, panels + i * stride, column, column + tile.columns);
            if (s.matrix)
                scale_piece(kernels, s, i * PANEL_ROWS, column, column + tile.columns,
                            (float *)piece);
            kernels->multiply[unpacked](&tile);
        }
        tile.x += p->blocks ? step / QUANT_BLOCK * sizeof(ActivationBlock) : step * sizeof(float);
    }
}

static void multiply_packed(const Kernels *kernels, const Product *p, ScaledRows s, float *piece)
{
    PanelFormat format = panel_format(p->matrix->type);
    Tile tile = {
        .panel = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * panel_stride(p->matrix),
        .columns = p->matrix->columns,
        .x = p->x,
        .x_stride = p->x_stride,
        .n_tokens = p->n_tokens,
        .out = p->out.data,
        .out_stride = p->out.stride,
    };
    if (kernels->multiply_rounded[format])
        kernels->multiply_rounded[format](
            &(RoundedProduct){tile.panel,
                              divide_up(p->width, PANEL_ROWS),
                              panel_stride(p->matrix),
                              tile.columns,
                              {(float *)p->x, p->x_stride / sizeof(float)},
                              p->out,
                              p->n_tokens,
                              piece});
    else if (p->n_tokens <= direct_tokens(format) && (p->blocks || panel_is_float(format)))
        multiply_directly(kernels, p, s, tile);
    else
        multiply_unpacked(kernels, p, s, tile, (uint8_t *)piece);
}

size_t piece_floats(const Weight *matrix)
{
    return PIECE_ROOM + (matrix->mapped ? panel_stride(matrix) / sizeof(float) : 0);
}

/* A matrix that stays in its file is packed a panel at a time, and so gives the same bits. */
static void multiply_mapped(const Kernels *kernels, const Product *p, ScaledRows s, float *piece)
{
    Weight panel = {PANEL_ROWS, p->matrix->columns, p->matrix->type, .data = piece + PIECE_ROOM};
    Product part = *p;
    part.matrix = &panel;
    part.first = 0;
    const uint8_t *rows = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * panel_stride(&panel);
    for (size_t row = 0; row < p->width; row += PANEL_ROWS, rows += panel_stride(&panel)) {
        part.width = min_size(PANEL_ROWS, p->width - row);
        part.out.data = p->out.data + row;
        pack_panel(&panel, 0, part.width, rows);
        multiply_packed(kernels, &part, (ScaledRows){s.matrix, s.first + row}, piece);
    }
}

void multiply_product(const Kernels *kernels, const Product *p, float *piece)
{
    size_t n_scales = scales_in_matrix(p->matrix);
    ScaledRows s = {n_scales > 1 ? p->matrix : NULL, p->first};
    (p->matrix->mapped ? multiply_mapped : multiply_packed)(kernels, p, s, piece);
    for (size_t token = 0; n_scales == 1 && token < p->n_tokens; token++) {
        float *sums = p->out.data + token * p->out.stride;
        kernels->scale(sums, sums, weight_scale(p->matrix), p->width);
    }
}

size_t task_width(const Weight *matrix, size_t n_tokens, size_t n_groups, size_t threads)
{
    if (n_tokens <= DIRECT_TOKENS)
        return min_size(TASK_WIDTH,
                        divide_up(DIRECT_TASK_BYTES, panel_stride(matrix)) * PANEL_ROWS);
    size_t width = TASK_WIDTH; /* It halves until there are enough tasks to balance the threads. */
    while (width > PANEL_ROWS && n_groups * divide_up(matrix->rows, width) < 8 * threads)
        width /= 2;
    return width;
}

/* ---- Sparse tokens ----
 *
 * Where most of a token is zero, listing the rest lets a kernel skip it. */

/* Skipping pays only up to this percentage of nonzeros. Scattered reads are slower, and quads share
 * cache lines. */
enum { MOST_COLUMNS = 40, MOST_BYTE_QUADS = 45, MOST_NIBBLE_QUADS = 25 };

static bool list_columns(Nonzeros *list, const float *x, size_t columns)
{
    for (size_t i = 0; i < columns; i++) {
        list->items[list->count] = (uint32_t)i;
        list->count += x[i] != 0;
    }
    return 100 * list->count <= MOST_COLUMNS * columns;
}

static bool list_quads(Nonzeros *list, const ActivationBlock *x, size_t columns, size_t most)
{
    size_t n_quads = 0;
    for (size_t block = 0; block < columns / QUANT_BLOCK; block++) {
        uint32_t quads[BLOCK_QUADS], item = (uint32_t)block << BLOCK_QUADS;
        memcpy(quads, x[block].codes, sizeof quads);
        for (size_t i = 0; i < BLOCK_QUADS; i++) {
            item |= (uint32_t)(quads[i] != 0) << i;
            n_quads += quads[i] != 0;
        }
        list->items[list->count] = item;
        list->count += x[block].scale != 0;
    }
    return 100 * n_quads * QUAD <= most * columns;
}

bool find_nonzeros(const Kernels *kernels, const Product *p, Nonzeros *list)
{
    PanelFormat format = panel_format(p->matrix->type);
    size_t columns = p->matrix->columns;
    if (!kernels->multiply_sparse[format] || p->matrix->mapped ||
        p->blocks == panel_is_float(format))
        return false;
    list->count = 0;
    list->ahead = panel_bytes(format, columns);
    if (!p->blocks)
        return list_columns(list, p->x, columns);
    return list_quads(list, p->x, columns,
                      format == PANEL_Q8_0 ? MOST_BYTE_QUADS : MOST_NIBBLE_QUADS);
}
