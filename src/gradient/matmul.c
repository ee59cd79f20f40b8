/* The adjoints of matmuls and experts: dx += W^T dy, on the weights as they are stored.
 *
 * A task takes some columns of W. It decodes them a piece at a time into F32 panels whose lanes are
 * columns, so the forward pass's own kernel makes the product. */
#include "gradient/backward.h"

enum {
    PIECE_ROWS = 128,
    PACKED_COLUMNS =
        64, /* A task's columns. Rows that are not packed decode only in whole blocks. */
    DENSE_COLUMNS = LARGEST_BLOCK,
    PANEL_FLOATS = PIECE_ROWS * PANEL_ROWS,
    PIECE_SIZE = PIECE_ROWS * DENSE_COLUMNS,
    DECODED_SIZE = PANEL_ROWS * DENSE_COLUMNS,
};

typedef struct Transposed {
    Weight matrix;
    bool is_packed;
    const float *dy; /* [n][matrix.rows] */
    size_t n;
    float *dx;            /* Dense rows of matrix.columns. */
    const size_t *places; /* The row of dx for each of dy, or NULL if they are in order. */
} Transposed;

typedef struct Piece {
    size_t row, n_rows, column, n_columns;
    float *panels; /* One for every PANEL_ROWS columns: [PIECE_ROWS][PANEL_ROWS] */
} Piece;

static float *in_piece(Piece p, size_t row, size_t column)
{
    return p.panels + column / PANEL_ROWS * PANEL_FLOATS + row * PANEL_ROWS + column % PANEL_ROWS;
}

static void decode_packed(const Kernels *kernels, const Weight *matrix, Piece p, float *decoded)
{
    PanelFormat format = panel_format(matrix->type);
    for (size_t row = 0; row < p.n_rows; row += PANEL_ROWS) {
        size_t panel = (p.row + row) / PANEL_ROWS * panel_bytes(format, matrix->columns);
        kernels->unpack_floats[format]((uint8_t *)decoded, (uint8_t *)matrix->data + panel,
                                       p.column, p.column + p.n_columns);
        for (size_t column = 0; column < p.n_columns; column += PANEL_ROWS) {
            Weight square = {PANEL_ROWS, PANEL_ROWS, TYPE_F32, .data = in_piece(p, row, column)};
            pack_piece(&square, min_size(PANEL_ROWS, p.n_columns - column),
                       (uint8_t *)(decoded + column * PANEL_ROWS), PANEL_ROWS * sizeof(float));
        }
    }
}

static void decode_dense(const Weight *matrix, Piece p, float *decoded)
{
    for (size_t row = 0; row < p.n_rows; row++) {
        size_t at = (p.row + row) * type_bytes(matrix->type, matrix->columns) +
                    type_bytes(matrix->type, p.column);
        type_info(matrix->type)->decode(decoded, (uint8_t *)matrix->data + at, p.n_columns);
        for (size_t column = 0; column < p.n_columns; column += PANEL_ROWS)
            memcpy(in_piece(p, row, column), decoded + column,
                   min_size(PANEL_ROWS, p.n_columns - column) * sizeof(float));
    }
}

static void apply_scales(const Weight *matrix, Piece p)
{
    for (size_t row = 0; row < p.n_rows; row++) {
        const float *scales = row_scales(matrix, p.row + row);
        for (size_t column = 0; column < p.n_columns; column++)
            *in_piece(p, row, column) *= scales[(p.column + column) / matrix->scales.columns];
    }
}

static size_t task_columns(const Transposed *t)
{
    return t->is_packed ? PACKED_COLUMNS : DENSE_COLUMNS;
}

static void multiply_columns(const Backward *b, const Op *op, const void *context, size_t task,
                             float *scratch)
{
    (void)op;
    const Transposed *t = context;
    const Weight *matrix = &t->matrix;
    size_t width = task_columns(t);
    Piece p = {.column = task * width, .panels = scratch};
    p.n_columns = min_size(width, matrix->columns - p.column);
    float *decoded = scratch + PIECE_SIZE, *sums = decoded + DECODED_SIZE;
    for (; p.row < matrix->rows; p.row += PIECE_ROWS) {
        p.n_rows = min_size(PIECE_ROWS, matrix->rows - p.row);
        if (t->is_packed)
            decode_packed(b->kernels, matrix, p, decoded);
        else
            decode_dense(matrix, p, decoded);
        if (matrix->scales.rows)
            apply_scales(matrix, p);
        for (size_t column = 0; column < p.n_columns; column += PANEL_ROWS)
            b->kernels->multiply[PANEL_F32](&(Tile){
                .panel = (uint8_t *)in_piece(p, 0, column),
                .columns = p.n_rows,
                .x = (const uint8_t *)(t->dy + p.row),
                .x_stride = matrix->rows * sizeof(float),
                .n_tokens = t->n,
                .out = sums + column,
                .out_stride = width,
                .accumulate = p.row > 0,
            });
    }
    for (size_t i = 0; i < t->n; i++) {
        float *dx = t->dx + (t->places ? t->places[i] : i) * matrix->columns + p.column;
        b->kernels->add(dx, dx, sums + i * width, p.n_columns);
    }
}

static void multiply_transposed(const Backward *b, const Op *op, Transposed t)
{
    t.is_packed = b->tape.device.backend == &cpu_backend && !t.matrix.mapped;
    if (t.n)
        run_adjoint_tasks(b, op, divide_up(t.matrix.columns, task_columns(&t)), multiply_columns,
                          &t);
}

static bool is_zero(const float *x, size_t n)
{
    while (n && x[n - 1] == 0)
        n--;
    return n == 0;
}

/* A metric often reads only the last logits, and then most rows of the largest matmul are zero. */
static void matmul(const Backward *b, const Op *op)
{
    size_t first = 0, n_rows = chunk_rows(b);
    while (first < n_rows && is_zero(gradient_row(b, op->out[0], first), op->matmul.matrix->rows))
        first++;
    multiply_transposed(b, op,
                        (Transposed){weight_entry(op->matmul.matrix, 0),
                                     .dy = gradient_row(b, op->out[0], first), n_rows - first,
                                     gradient_row(b, op->matmul.x, first)});
}

/* Each expert takes the rows that chose it, which it does at most once. */
static void experts(const Backward *b, const Op *op)
{
    const Weight *stack = op->matmul.matrix;
    size_t n_parts = width_of(b, op->matmul.chosen), n_choices = chunk_rows(b) * n_parts;
    bool shares_input = width_of(b, op->matmul.x) == stack->columns;
    const float *chosen = forward_row(b, op->matmul.chosen, 0);
    size_t *places = (size_t *)b->shared;
    float *dy = (float *)(places + b->tape.chunk);
    for (size_t expert = 0; expert < stack->count; expert++) {
        size_t n = 0;
        for (size_t i = 0; i < n_choices; i++) {
            if (chosen[i] != (float)expert)
                continue;
            memcpy(dy + n * stack->rows, b->gradients[op->out[0]] + i * stack->rows,
                   stack->rows * sizeof *dy);
            places[n++] = shares_input ? i / n_parts : i;
        }
        multiply_transposed(b, op,
                            (Transposed){weight_entry(stack, expert), .dy = dy, n,
                                         b->gradients[op->matmul.x], places});
    }
}

static Scratch matmul_scratch(const Backward *b, const Op *op)
{
    size_t gathered = op->matmul.matrix->rows + sizeof(size_t) / sizeof(float);
    return (Scratch){op->kind == OP_EXPERTS ? b->tape.chunk * gathered : 0,
                     PIECE_SIZE + DECODED_SIZE + b->tape.chunk * DENSE_COLUMNS};
}

const Adjoint matmul_adjoint = {.whole = matmul, matmul_scratch};
const Adjoint experts_adjoint = {.whole = experts, matmul_scratch, READS_THIRD};
