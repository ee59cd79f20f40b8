#include "backend/cpu/product.h"

enum {
    DIRECT_TASK_BYTES = 32 << 10, /* Enough to hide the cost of claiming a task. */
    /* The columns that are unpacked at a time: 16 to 18 kB. */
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
        kernels->multiply[panel_format(p->matrix->type)](&tile);
        tile.panel += panel_stride(p->matrix);
        tile.out += PANEL_ROWS;
    }
}

static void multiply_unpacked(const Kernels *kernels, const Product *p, Tile tile, uint8_t *piece)
{
    PanelFormat format = panel_format(p->matrix->type);
    PanelFormat unpacked = !p->blocks             ? PANEL_F32
                           : format == PANEL_Q4_0 ? PANEL_NIBBLES
                                                  : PANEL_BYTES;
    Unpack *unpack = (p->blocks ? kernels->unpack_codes : kernels->unpack_floats)[format];
    size_t step = p->blocks ? CODE_COLUMNS : FLOAT_COLUMNS, stride = panel_stride(p->matrix);
    size_t n_panels = divide_up(p->width, PANEL_ROWS);
    const uint8_t *panels = tile.panel;
    tile.panel = piece;
    for (size_t column = 0; column < p->matrix->columns; column += step) {
        const uint8_t *first = panels + panel_bytes(format, column);
        tile.columns = min_size(step, p->matrix->columns - column);
        tile.accumulate = column > 0;
        tile.upcoming_bytes = panel_bytes(format, tile.columns);
        for (size_t i = 0; i < n_panels; i++) {
            const uint8_t *packed = first + i * stride;
            tile.upcoming = i + 1 < n_panels ? packed + stride : first + tile.upcoming_bytes;
            tile.out = p->out.data + i * PANEL_ROWS;
            unpack(piece, packed, tile.columns);
            kernels->multiply[unpacked](&tile);
        }
        tile.x += p->blocks ? step / QUANT_BLOCK * sizeof(ActivationBlock) : step * sizeof(float);
    }
}

void multiply_product(const Kernels *kernels, const Product *p, float *piece)
{
    Tile tile = {
        .panel = (uint8_t *)p->matrix->data + p->first / PANEL_ROWS * panel_stride(p->matrix),
        .columns = p->matrix->columns,
        .x = p->x,
        .x_stride = p->x_stride,
        .n_tokens = p->n_tokens,
        .out = p->out.data,
        .out_stride = p->out.stride,
    };
    if (p->n_tokens <= DIRECT_TOKENS &&
        (p->blocks || panel_is_float(panel_format(p->matrix->type))))
        multiply_directly(kernels, p, tile);
    else
        multiply_unpacked(kernels, p, tile, (uint8_t *)piece);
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
