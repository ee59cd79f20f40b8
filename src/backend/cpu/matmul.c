/* Matmuls. A task is some panels times some tokens: task_width rows of the matrix, task_rows
 * tokens.
 *
 * A few tokens are bound by memory, and read each panel straight through. Many are bound by
 * arithmetic: a piece of a panel is unpacked into the L1 cache once, and meets all of them there.
 * Both ways make the same sums in the same order. */
#include "backend/cpu/program.h"

#include <string.h>

enum {
    DIRECT_TOKENS = 8,            /* The most for which unpacking does not pay. */
    DIRECT_TASK_BYTES = 32 << 10, /* Enough to hide the cost of claiming a task. */
    /* These keep a task's sums and its piece of the activations in the L2 cache. */
    TASK_TOKENS = 128,
    TASK_WIDTH = 8 * PANEL_ROWS,
    SUMS_STRIDE = TASK_WIDTH + CACHE_LINE / sizeof(float),
    /* The columns that are unpacked at a time: 16 to 18 kB. */
    PIECE_FLOATS = 128,
    PIECE_CODES = 512,
    PIECE_BYTES = 20 << 10,
};

typedef struct Task {
    const uint8_t *panels;
    size_t n_panels, panel_stride, columns;
    PanelFormat format;
    bool integers;
    Tile tile; /* For the first panel, and all columns. */
} Task;

static void multiply_directly(const Kernels *kernels, const Task *task)
{
    Tile tile = task->tile;
    for (size_t i = 0; i < task->n_panels; i++) {
        kernels->multiply[task->format](&tile);
        tile.panel += task->panel_stride;
        tile.out += PANEL_ROWS;
    }
}

static void multiply_unpacked(const Kernels *kernels, const Task *task, uint8_t *piece)
{
    PanelFormat unpacked = !task->integers              ? PANEL_F32
                           : task->format == PANEL_Q4_0 ? PANEL_NIBBLES
                                                        : PANEL_BYTES;
    Unpack *unpack =
        (task->integers ? kernels->unpack_codes : kernels->unpack_floats)[task->format];
    size_t step = task->integers ? PIECE_CODES : PIECE_FLOATS;
    Tile tile = task->tile;
    tile.panel = piece;
    for (size_t column = 0; column < task->columns; column += step) {
        const uint8_t *first = task->panels + panel_bytes(task->format, column);
        tile.columns = min_size(step, task->columns - column);
        tile.accumulate = column > 0;
        tile.upcoming_bytes = panel_bytes(task->format, tile.columns);
        for (size_t i = 0; i < task->n_panels; i++) {
            const uint8_t *packed = first + i * task->panel_stride;
            tile.upcoming =
                i + 1 < task->n_panels ? packed + task->panel_stride : first + tile.upcoming_bytes;
            tile.out = task->tile.out + i * PANEL_ROWS;
            unpack(piece, packed, tile.columns);
            kernels->multiply[unpacked](&tile);
        }
        tile.x +=
            task->integers ? step / QUANT_BLOCK * sizeof(ActivationBlock) : step * sizeof(float);
    }
}

/* Bias, activation, residual and quantisation, for `n` sums of one token from column `first` on. */
static void finish(const CpuProgram *program, const Op *op, size_t row, size_t first, float *sums,
                   size_t n)
{
    const Kernels *kernels = program->kernels;
    const Storage *storage = &program->storage[op->out[0]];
    if (op->weight[1])
        kernels->add(sums, sums, (const float *)op->weight[1]->data + first, n);
    if (op->activation)
        kernels->activate(sums, sums, op->activation, n);
    if (op->in[1])
        kernels->add(sums, sums, cpu_floats(program, op->in[1], row) + first, n);
    if (storage->float_stride)
        memcpy(cpu_floats(program, op->out[0], row) + first, sums, n * sizeof *sums);
    if (storage->block_stride)
        kernels->quantize(cpu_blocks(program, op->out[0], row) + first / QUANT_BLOCK, sums, n);
}

static void run_matmul(const CpuProgram *program, const Job *job, size_t index, uint8_t *scratch)
{
    const Op *op = job->op;
    const Weight *matrix = op->weight[0];
    size_t n_rows = cpu_rows(program, op)->count, token_groups = divide_up(n_rows, job->task_rows);
    size_t first_row = index % token_groups * job->task_rows;
    size_t first = index / token_groups * job->task_width;
    size_t width = min_size(job->task_width, matrix->rows - first);

    Task task = {
        .n_panels = divide_up(width, PANEL_ROWS),
        .columns = matrix->columns,
        .format = panel_format(matrix->type),
        .integers = cpu_multiplies_integers(program->base.device, op),
    };
    task.panel_stride = panel_bytes(task.format, task.columns);
    task.panels = (const uint8_t *)matrix->data + first / PANEL_ROWS * task.panel_stride;
    const Storage *x = &program->storage[op->in[0]];
    task.tile = (Tile){
        .panel = task.panels,
        .columns = task.columns,
        .x = task.integers ? (const uint8_t *)cpu_blocks(program, op->in[0], first_row)
                           : (const uint8_t *)cpu_floats(program, op->in[0], first_row),
        .x_stride = task.integers ? x->block_stride : x->float_stride * sizeof(float),
        .n_tokens = min_size(job->task_rows, n_rows - first_row),
        .out = (float *)(scratch + PIECE_BYTES),
        .out_stride = SUMS_STRIDE,
    };
    if (task.tile.n_tokens <= DIRECT_TOKENS && (task.integers || panel_is_float(task.format)))
        multiply_directly(program->kernels, &task);
    else
        multiply_unpacked(program->kernels, &task, scratch);
    for (size_t t = 0; t < task.tile.n_tokens; t++)
        finish(program, op, first_row + t, first, task.tile.out + t * SUMS_STRIDE, width);
}

Job matmul_job(const CpuProgram *program, const Op *op)
{
    const Weight *matrix = op->weight[0];
    size_t n_rows = cpu_rows(program, op)->count, token_groups = divide_up(n_rows, TASK_TOKENS);
    size_t width = TASK_WIDTH;
    if (n_rows <= DIRECT_TOKENS) {
        size_t panel = panel_bytes(panel_format(matrix->type), matrix->columns);
        width = min_size(width, divide_up(DIRECT_TASK_BYTES, panel) * PANEL_ROWS);
    } else { /* Narrower, until the threads have enough tasks to finish together. */
        size_t enough = 8 * program->base.device->threads;
        while (width > PANEL_ROWS && token_groups * divide_up(matrix->rows, width) < enough)
            width /= 2;
    }
    size_t n_tasks = token_groups * divide_up(matrix->rows, width);
    return (Job){run_matmul, op, n_tasks, divide_up(n_rows, token_groups), width};
}

size_t matmul_scratch(void)
{
    return PIECE_BYTES + (size_t)TASK_TOKENS * SUMS_STRIDE * sizeof(float);
}
