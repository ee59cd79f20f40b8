/* Some rows of a matrix times some tokens, on one thread.
 *
 * A few tokens are bound by memory, and read each panel straight through. Many are bound by
 * arithmetic: a piece of a panel is unpacked into the L1 cache once, and meets all of them there.
 * Both ways make the same sums in the same order. */
#include "backend/cpu/program.h"

#include <string.h>

enum {
    DIRECT_TASK_BYTES = 32 << 10, /* Enough to hide the cost of claiming a task. */
    MAPPED_TOKENS = 2,            /* The most that go through mapped rows one by one. */
};

static size_t panel_stride(const Weight *matrix)
{
    return panel_bytes(panel_format(matrix->type), matrix->columns);
}

static size_t activation_bytes(const Product *p, size_t columns)
{
    return p->blocks ? columns / QUANT_BLOCK * sizeof(ActivationBlock) : columns * sizeof(float);
}

/* The rows of a product, in a matrix with a scale for each of its blocks; or else a NULL matrix.
 * Such scales multiply the weights, so the sums are those of the same values in F32. */
typedef struct ScaledRows {
    const Weight *matrix;
    size_t first, first_column;
} ScaledRows;

/* Gets the scales at `column` of the panel at `row`. Returns the column at which they end. */
static size_t gather_scales(float scales[PANEL_ROWS], ScaledRows s, size_t row, size_t column)
{
    const Weight *m = s.matrix;
    size_t block = (s.first_column + column) / m->scales.columns,
           last = m->rows - 1 - (s.first + row);
    size_t step = m->scales.rows == 1 ? scales_in_row(m) : 0;
    const float *first = row_scales(m, s.first + row) + block;
    for (size_t i = 0; i < PANEL_ROWS; i++)
        scales[i] = first[min_size(i, last) * step];
    return (block + 1) * m->scales.columns - s.first_column;
}

static void multiply_scaled(const Kernels *kernels, ScaledRows s, size_t row, Tile tile)
{
    float scales[PANEL_ROWS];
    tile.scales = scales;
    for (size_t column = 0, end = tile.columns; column < end; column += tile.columns) {
        tile.columns = min_size(gather_scales(scales, s, row, column), end) - column;
        tile.accumulate |= column > 0;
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

static void multiply_directly(const Kernels *kernels, const Product *p, ScaledRows s, Tile *tile)
{
    for (size_t row = 0; row < p->width; row += PANEL_ROWS) {
        if (s.matrix)
            multiply_scaled(kernels, s, row, *tile);
        else if (p->nonzeros)
            kernels->multiply_sparse[panel_format(p->matrix->type)](tile, p->nonzeros);
        else
            kernels->multiply[panel_format(p->matrix->type)](tile);
        tile->panel += panel_stride(p->matrix);
        tile->out += PANEL_ROWS;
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
        tile.accumulate |= column > 0;
        tile.upcoming_bytes = panel_bytes(format, tile.columns);
        /* The thread's next task most likely has the rows that follow. */
        const uint8_t *after = column + step < p->matrix->columns
                                   ? panels + panel_bytes(format, column + step)
                                   : panels + n_panels * stride;
        for (size_t i = 0; i < n_panels; i++) {
            const uint8_t *packed = first + i * stride;
            tile.upcoming = p->next_rows       ? p->next_rows + panel_bytes(format, column)
                            : i + 1 < n_panels ? packed + stride
                                               : after;
            tile.out = p->out.data + i * PANEL_ROWS;
            unpack(piece, panels + i * stride, column, column + tile.columns);
            if (s.matrix)
                scale_piece(kernels, s, i * PANEL_ROWS, column, column + tile.columns,
                            (float *)piece);
            kernels->multiply[unpacked](&tile);
        }
        tile.x += activation_bytes(p, step);
    }
}

static void multiply_packed(const Kernels *kernels, const Product *p, ScaledRows s, float *piece)
{
    Tile tile = {
        .panel = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * panel_stride(p->matrix),
        .columns = p->matrix->columns,
        .x = p->x,
        .x_stride = p->x_stride,
        .n_tokens = p->n_tokens,
        .out = p->out.data,
        .out_stride = p->out.stride,
        .accumulate = p->accumulate,
    };
    PanelFormat format = panel_format(p->matrix->type);
    tile.stream_offset = p->next_rows ? (uintptr_t)p->next_rows - (uintptr_t)tile.panel : 0;
    if (kernels->multiply_rounded[format])
        kernels->multiply_rounded[format](
            &(RoundedProduct){tile.panel,
                              divide_up(p->width, PANEL_ROWS),
                              panel_stride(p->matrix),
                              tile.columns,
                              {(float *)p->x, p->x_stride / sizeof(float)},
                              p->out,
                              p->n_tokens,
                              piece,
                              p->accumulate});
    else if (p->blocks && p->n_tokens >= MANY_TOKENS && kernels->multiply_many)
        kernels->multiply_many(&(BlockProduct){format, tile.panel, divide_up(p->width, PANEL_ROWS),
                                               panel_stride(p->matrix), tile.columns, p->x,
                                               p->x_stride, p->n_tokens, p->out, piece,
                                               p->accumulate, p->next_rows});
    else if (p->n_tokens <= direct_tokens(format) && (p->blocks || panel_is_float(format)))
        multiply_directly(kernels, p, s, &tile);
    else
        multiply_unpacked(kernels, p, s, tile, (uint8_t *)piece);
}

/* One panel's rows of a matrix that stays in its file, packed into the L1 cache a piece at a time.
 * While a kernel multiplies one piece, it prefetches as much of the next panel's rows. */
static void multiply_in_pieces(const Kernels *kernels, const Product *p, ScaledRows s,
                               const uint8_t *rows, float *piece)
{
    const Weight *matrix = p->matrix;
    PanelFormat format = panel_format(matrix->type);
    size_t step = panel_is_float(format) ? FLOAT_COLUMNS : CODE_COLUMNS,
           stride = panel_stride(matrix);
    Weight packed = {PANEL_ROWS, .type = matrix->type, .data = piece + PIECE_ROOM};
    Product part = *p;
    part.matrix = &packed;
    part.first = 0;
    for (; s.first_column < matrix->columns; s.first_column += step) {
        size_t passed = panel_bytes(format, s.first_column);
        packed.columns = min_size(step, matrix->columns - s.first_column);
        part.x = (const uint8_t *)p->x + activation_bytes(p, s.first_column);
        part.accumulate = s.first_column > 0;
        part.next_rows = rows + stride + passed;
        pack_piece(&packed, p->width, rows + passed / PANEL_ROWS, stride / PANEL_ROWS);
        multiply_packed(kernels, &part, s, piece);
    }
}

static void multiply_mapped(const Kernels *kernels, const Product *p, ScaledRows s, float *piece)
{
    PanelFormat format = panel_format(p->matrix->type);
    size_t stride = panel_stride(p->matrix);
    bool has_kernel = p->blocks && p->n_tokens <= MAPPED_TOKENS && kernels->multiply_mapped[format];
    const uint8_t *rows = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * stride;
    for (size_t row = 0; row < p->width; row += PANEL_ROWS, rows += stride) {
        if (has_kernel && row + PANEL_ROWS <= p->width) {
            for (size_t t = 0; t < p->n_tokens; t++)
                kernels->multiply_mapped[format](p->out.data + t * p->out.stride + row, rows,
                                                 stride / PANEL_ROWS,
                                                 (const uint8_t *)p->x + t * p->x_stride);
            continue;
        }
        Product panel = *p;
        panel.width = min_size(PANEL_ROWS, p->width - row);
        panel.out.data += row;
        multiply_in_pieces(kernels, &panel, (ScaledRows){s.matrix, s.first + row}, rows, piece);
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

size_t direct_task_width(const Weight *matrix)
{
    return min_size(TASK_WIDTH, divide_up(DIRECT_TASK_BYTES, panel_stride(matrix)) * PANEL_ROWS);
}

size_t task_width(const Kernels *kernels, const Weight *matrix, size_t n_tokens, size_t n_groups,
                  size_t threads)
{
    if (n_tokens <= DIRECT_TOKENS)
        return direct_task_width(matrix);
    /* It halves until there are enough tasks to balance the threads. */
    size_t width = kernels->task.width;
    while (width > PANEL_ROWS &&
           n_groups * divide_up(matrix->rows, width) < (width > TASK_WIDTH ? 2 : 8) * threads)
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
