/* Matmuls, and those of experts. A task is task_width rows of a matrix, times some tokens. */
#include "backend/cpu/program.h"

#include <string.h>

typedef struct Scratch {
    float *piece, *sums, *gathered;
} Scratch;

static Scratch carve_scratch(Carving *from, const Op *op)
{
    Scratch s = {carve(from, piece_floats(op->matmul.matrix))};
    s.sums = carve(from, (size_t)TASK_TOKENS * SUMS_STRIDE);
    /* multiply_choices() pads each gathered row by less than two cache lines, or 32 floats. */
    s.gathered =
        carve(from, op->kind == OP_EXPERTS ? TASK_TOKENS * (op->matmul.matrix->columns + 32) : 0);
    return s;
}

size_t matmul_scratch(const Plan *plan, const Op *op)
{
    (void)plan;
    Carving counted = {.only_counts = true};
    carve_scratch(&counted, op);
    return counted.used;
}

/* Bias, activation, residual and quantisation, for `n` sums of one token from column `first` on. */
static void finish(const CpuProgram *program, const Op *op, size_t row, size_t first, float *sums,
                   size_t n)
{
    const Kernels *kernels = program->kernels;
    const Storage *storage = &program->storage[op->out[0]];
    if (op->matmul.bias)
        kernels->add(sums, sums, vector_floats(op->matmul.bias) + first, n);
    if (op->matmul.activation)
        kernels->activate(sums, sums, op->matmul.activation, n);
    if (op->matmul.residual)
        kernels->add(sums, sums, cpu_floats(program, op->matmul.residual, row) + first, n);
    if (storage->float_stride)
        memcpy(cpu_floats(program, op->out[0], row) + first, sums, n * sizeof *sums);
    if (op->kind == OP_MATMUL && storage->block_stride)
        kernels->quantize(cpu_blocks(program, op->out[0], row) + first / QUANT_BLOCK, sums, n);
}

/* Slice `slice` of a matrix, times the op's input from (`row`, `column`) on. */
static Product product_at(const CpuProgram *program, const TaskSet *set, const Weight *matrix,
                          size_t slice, size_t row, size_t column, float *sums)
{
    Value x = set->op->matmul.x;
    Product p = {matrix, slice * set->task_width, .out = {sums, SUMS_STRIDE}};
    p.width = min_size(set->task_width, matrix->rows - p.first);
    p.blocks = cpu_takes_blocks(program->base.device, matrix);
    if (p.blocks) {
        p.x = cpu_blocks(program, x, row) + column / QUANT_BLOCK;
        p.x_stride = program->storage[x].block_stride;
    } else {
        p.x = cpu_floats(program, x, row) + column;
        p.x_stride = program->storage[x].float_stride * sizeof(float);
    }
    return p;
}

static void run_matmul(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    const Op *op = set->op;
    Scratch s = carve_scratch(&(Carving){scratch}, op);
    size_t n_rows = cpu_rows(program, op)->count, token_groups = divide_up(n_rows, set->task_rows);
    size_t row = task % token_groups * set->task_rows;
    Product p = product_at(program, set, op->matmul.matrix, task / token_groups, row, 0, s.sums);
    p.n_tokens = min_size(set->task_rows, n_rows - row);
    p.nonzeros = set->nonzeros;
    multiply_product(program->kernels, &p, s.piece);
    for (size_t t = 0; t < p.n_tokens; t++)
        finish(program, op, row + t, p.first, s.sums + t * SUMS_STRIDE, p.width);
}

static bool skips_zeros(CpuProgram *program, const TaskSet *set)
{
    const Op *op = set->op;
    if (cpu_rows(program, op)->count > 1 || !program->storage[op->matmul.x].sparse)
        return false;
    for (size_t i = 0; i < program->n_sets; i++)
        if (program->sets[i].nonzeros)
            return false;
    Product p = product_at(program, set, op->matmul.matrix, 0, 0, 0, NULL);
    return find_nonzeros(program->kernels, &p, &program->nonzeros);
}

void matmul_tasks(CpuProgram *program, const Op *op)
{
    const Weight *matrix = op->matmul.matrix;
    size_t n_rows = cpu_rows(program, op)->count, token_groups = divide_up(n_rows, TASK_TOKENS);
    size_t width = task_width(matrix, n_rows, token_groups, program->base.device->threads);
    size_t n_tasks = token_groups * divide_up(matrix->rows, width);
    TaskSet set = {run_matmul, op, n_tasks, divide_up(n_rows, token_groups), width};
    set.nonzeros = skips_zeros(program, &set) ? &program->nonzeros : NULL;
    add_task_set(program, set);
}

/* A row, and which of its chosen experts. */
typedef struct Choice {
    uint32_t row, part;
} Choice;

static void multiply_choices(const CpuProgram *program, const TaskSet *set, size_t expert,
                             size_t slice, const Choice *choices, size_t count, const Scratch *s)
{
    const Op *op = set->op;
    Weight matrix = weight_entry(op->matmul.matrix, expert);
    size_t part_width =
        plan_width(program->base.plan, op->matmul.x) == matrix.columns ? 0 : matrix.columns;
    Product p = {0};
    for (size_t i = 0; i < count; i++) {
        p = product_at(program, set, &matrix, slice, choices[i].row, choices[i].part * part_width,
                       s->sums);
        if (count == 1)
            break;
        size_t size = p.blocks ? matrix.columns / QUANT_BLOCK * sizeof(ActivationBlock)
                               : matrix.columns * sizeof(float);
        p.x_stride = (divide_up(size, CACHE_LINE) | 1) * CACHE_LINE;
        memcpy((uint8_t *)s->gathered + i * p.x_stride, p.x, size);
        p.x = s->gathered;
    }
    p.n_tokens = count;
    multiply_product(program->kernels, &p, s->piece);
    for (size_t i = 0; i < count; i++)
        finish(program, op, choices[i].row, choices[i].part * matrix.rows + p.first,
               s->sums + i * SUMS_STRIDE, p.width);
}

/* A task takes a slice of one expert, and finds the rows that chose it. While choices are fewer
 * than experts, tasks are numbered by choice, and the first choice of an expert serves them all. */
__attribute__((nonnull)) static void run_experts(const CpuProgram *program, const TaskSet *set,
                                                 size_t task, uint8_t *scratch)
{
    const Op *op = set->op;
    Scratch s = carve_scratch(&(Carving){scratch}, op);
    size_t n_rows = cpu_rows(program, op)->count,
           n_parts = plan_width(program->base.plan, op->matmul.chosen);
    size_t slices = divide_up(op->matmul.matrix->rows, set->task_width), number = task / slices;
    Strided chosen = cpu_strided(program, op->matmul.chosen, 0, 0);
    bool by_choice = n_parts && n_rows * n_parts < op->matmul.matrix->count;
    float expert = by_choice ? chosen.data[number / n_parts * chosen.stride + number % n_parts]
                             : (float)number;
    Choice choices[TASK_TOKENS];
    size_t count = 0;
    for (uint32_t row = 0; row < n_rows; row++) {
        for (uint32_t part = 0; part < n_parts; part++) {
            if (chosen.data[row * chosen.stride + part] != expert)
                continue;
            if (by_choice && row * n_parts + part < number)
                return;
            if (count == TASK_TOKENS) {
                multiply_choices(program, set, (size_t)expert, task % slices, choices, count, &s);
                count = 0;
            }
            choices[count++] = (Choice){row, part};
        }
    }
    if (count)
        multiply_choices(program, set, (size_t)expert, task % slices, choices, count, &s);
}

void experts_tasks(CpuProgram *program, const Op *op)
{
    const Weight *stack = op->matmul.matrix;
    size_t n_rows = cpu_rows(program, op)->count;
    size_t n_groups =
        min_size(n_rows * plan_width(program->base.plan, op->matmul.chosen), stack->count);
    size_t width = task_width(stack, n_rows, n_groups, program->base.device->threads);
    add_task_set(program, (TaskSet){run_experts, op, n_groups * divide_up(stack->rows, width),
                                    .task_width = width});
}
