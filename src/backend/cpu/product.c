#include "backend/cpu/product.h"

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

static void multiply_directly(const Kernels *kernels, const Product *p, Tile tile)
{
    for (size_t row = 0; row < p->width; row += PANEL_ROWS) {
        if (p->nonzeros)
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

static void multiply_unpacked(const Kernels *kernels, const Product *p, Tile tile, uint8_t *piece)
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
            kernels->multiply[unpacked](&tile);
        }
        tile.x += p->blocks ? step / QUANT_BLOCK * sizeof(ActivationBlock) : step * sizeof(float);
    }
}

static void multiply_packed(const Kernels *kernels, const Product *p, float *piece)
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
    if (p->n_tokens <= direct_tokens(format) && (p->blocks || panel_is_float(format)))
        multiply_directly(kernels, p, tile);
    else
        multiply_unpacked(kernels, p, tile, (uint8_t *)piece);
}

size_t piece_floats(const Weight *matrix)
{
    return PIECE_FLOATS + (matrix->mapped ? panel_stride(matrix) / sizeof(float) : 0);
}

/* A matrix that stays in its file is packed a panel at a time, and so gives the same bits. */
static void multiply_mapped(const Kernels *kernels, const Product *p, float *piece)
{
    Weight panel = {PANEL_ROWS, p->matrix->columns, p->matrix->type, .data = piece + PIECE_FLOATS};
    Product part = *p;
    part.matrix = &panel;
    part.first = 0;
    const uint8_t *rows = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * panel_stride(&panel);
    for (size_t row = 0; row < p->width; row += PANEL_ROWS, rows += panel_stride(&panel)) {
        part.width = min_size(PANEL_ROWS, p->width - row);
        part.out.data = p->out.data + row;
        pack_panel(&panel, 0, part.width, rows);
        multiply_packed(kernels, &part, piece);
    }
}

void multiply_product(const Kernels *kernels, const Product *p, float *piece)
{
    (p->matrix->mapped ? multiply_mapped : multiply_packed)(kernels, p, piece);
    for (size_t token = 0; p->matrix->scales && token < p->n_tokens; token++) {
        float *sums = p->out.data + token * p->out.stride;
        kernels->scale(sums, sums, weight_scale(p->matrix), p->width);
    }
}

size_t task_width(const Weight *matrix, size_t n_tokens, size_t n_groups, size_t threads)
{
    if (n_tokens <= DIRECT_TOKENS)
        return min_size(TASK_WIDTH,
                        divide_up(DIRECT_TASK_BYTES, panel_stride(matrix)) * PANEL_ROWS);
    size_t width =
        TASK_WIDTH; /* Narrower, until the threads have enough tasks to finish together. */
    while (width > PANEL_ROWS && n_groups * divide_up(matrix->rows, width) < 8 * threads)
        width /= 2;
    return width;
}
