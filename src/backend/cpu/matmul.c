/* Matmuls, and those of experts. A task is task_width rows of a matrix, times some tokens. */
#include "backend/cpu/program.h"

#include <string.h>

/* ---- Gates ----
 *
 * A gated feed-forward multiplies the results of two matrices. If one task computes the same rows
 * of both, neither result is stored, and their product needs no stage of its own. */

typedef struct Source {
    Op *op;
    size_t readers;
} Source;

static bool can_fuse(const Device *device, Source gate, Source up)
{
    const Op *a = gate.op, *b = up.op;
    if (gate.readers != 1 || up.readers != 1 || !op_traits(a)->multiplies || a->kind != b->kind)
        return false;
    const MatmulOp *x = &a->matmul, *y = &b->matmul;
    return a->stage == b->stage && x->x == y->x && x->chosen == y->chosen && !x->residual &&
           !y->residual && x->matrix->columns == y->matrix->columns &&
           cpu_takes_blocks(device, x->matrix) == cpu_takes_blocks(device, y->matrix);
}

gander_status fuse_gates(CpuProgram *program, Plan *plan, gander_error *err)
{
    Source *sources = mem_alloc(plan->n_values, sizeof *sources);
    if (!sources)
        return FAIL_MEMORY(err);
    sources[plan->logits].readers = 1;
    for (Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        FOR_EACH_INPUT (x, op)
            sources[*x].readers++;
        FOR_EACH_RESULT (x, op)
            sources[*x].op = op;
    }
    for (Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != OP_MULTIPLY)
            continue;
        Source gate = sources[op->binary.a], up = sources[op->binary.b];
        if (!can_fuse(program->base.device, gate, up))
            continue;
        multiplier_of(program, up.op)->gate = gate.op;
        up.op->out[0] = op->out[0];
        gate.op->out[0] = op->out[0] = op->binary.a = op->binary.b = NO_VALUE;
    }
    free(sources);
    return GANDER_OK;
}

/* ---- What every task does ---- */

typedef struct Scratch {
    float *piece;
    Strided sums, gate_sums;
    float *gathered;
} Scratch;

static Scratch carve_scratch(Carving *from, const Op *op, TaskShape task)
{
    size_t stride = task.width + CACHE_LINE / sizeof(float);
    Scratch s = {carve(from, PIECE_ROOM + MAPPED_FLOATS)};
    s.sums = (Strided){carve(from, task.tokens * stride), stride};
    s.gate_sums = (Strided){carve(from, task.tokens * stride), stride};
    /* multiply_choices() pads each gathered row by less than two cache lines, or 32 floats. */
    s.gathered =
        carve(from, op->kind == OP_EXPERTS ? TASK_TOKENS * (op->matmul.matrix->columns + 32) : 0);
    return s;
}

size_t matmul_scratch(const Plan *plan, const Op *op)
{
    (void)plan;
    Carving counted = {.only_counts = true};
    carve_scratch(&counted, op, (TaskShape){MOST_TASK_TOKENS, MOST_TASK_WIDTH});
    return counted.used;
}

/* Rows `first` on of the op's matrix, times its input from (`row`, `column`) on. */
static Product product_at(const CpuProgram *program, const Op *op, size_t first, size_t width,
                          size_t row, size_t column)
{
    Value x = op->matmul.x;
    const Weight *matrix = op->matmul.matrix;
    Product p = {matrix, first, min_size(width, matrix->rows - first)};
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

/* Computes a product with the op's matrix, or that of one of its experts, and applies its bias and
 * activation. */
static void multiply_op(const CpuProgram *program, const Op *op, size_t expert, Product p,
                        Strided out, float *piece)
{
    const Kernels *kernels = program->kernels;
    Weight matrix =
        op->kind == OP_EXPERTS ? weight_entry(op->matmul.matrix, expert) : *op->matmul.matrix;
    p.matrix = &matrix;
    p.out = out;
    multiply_product(kernels, &p, piece);
    for (size_t t = 0; t < p.n_tokens; t++) {
        float *sums = out.data + t * out.stride;
        if (op->matmul.bias)
            kernels->add(sums, sums, vector_floats(op->matmul.bias) + p.first, p.width);
        if (op->matmul.activation)
            kernels->activate(sums, sums, op->matmul.activation, p.width);
    }
}

static void multiply_with_gate(const CpuProgram *program, const Op *op, size_t expert,
                               const Product *p, const Scratch *s)
{
    if (gate_of(program, op))
        multiply_op(program, gate_of(program, op), expert, *p, s->gate_sums, s->piece);
    multiply_op(program, op, expert, *p, s->sums, s->piece);
}

/* Applies the gate or the residual to `n` sums of a task's token, and stores them in their row of
 * the result from column `first` on. */
static void finish(const CpuProgram *program, const Op *op, const Scratch *s, size_t token,
                   size_t row, size_t first, size_t n)
{
    const Kernels *kernels = program->kernels;
    const Storage *storage = &program->storage[op->out[0]];
    float *sums = s->sums.data + token * s->sums.stride;
    if (gate_of(program, op))
        kernels->product(sums, s->gate_sums.data + token * s->gate_sums.stride, sums, n);
    if (op->matmul.residual)
        kernels->add(sums, sums, cpu_floats(program, op->matmul.residual, row) + first, n);
    if (storage->float_stride)
        memcpy(cpu_floats(program, op->out[0], row) + first, sums, n * sizeof *sums);
    if (storage->block_stride && multiplier_quantizes(op))
        kernels->quantize(cpu_blocks(program, op->out[0], row) + first / QUANT_BLOCK, sums, n);
}

/* ---- Matmuls ---- */

static void run_matmul(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    const Op *op = set->op;
    Scratch s =
        carve_scratch(&(Carving){scratch}, op, (TaskShape){set->task_rows, set->task_width});
    size_t n_rows = cpu_rows(program, op)->count, token_groups = divide_up(n_rows, set->task_rows);
    size_t row = task % token_groups * set->task_rows;
    Product p =
        product_at(program, op, task / token_groups * set->task_width, set->task_width, row, 0);
    p.n_tokens = min_size(set->task_rows, n_rows - row);
    p.nonzeros = set->nonzeros;
    multiply_with_gate(program, op, 0, &p, &s);
    for (size_t t = 0; t < p.n_tokens; t++)
        finish(program, op, &s, t, row + t, p.first, p.width);
}

static bool skips_zeros(CpuProgram *program, const TaskSet *set)
{
    const Op *op = set->op;
    if (cpu_rows(program, op)->count > 1 || !program->storage[op->matmul.x].sparse ||
        gate_of(program, op))
        return false;
    for (size_t i = 0; i < program->n_sets; i++)
        if (program->sets[i].nonzeros)
            return false;
    Product p = product_at(program, op, 0, set->task_width, 0, 0);
    return find_nonzeros(program->kernels, &p, &program->nonzeros);
}

void matmul_tasks(CpuProgram *program, const Op *op)
{
    const Weight *matrix = op->matmul.matrix;
    size_t n_rows = cpu_rows(program, op)->count,
           token_groups = divide_up(n_rows, program->kernels->task.tokens);
    size_t width =
        task_width(program->kernels, matrix, n_rows, token_groups, program->base.device->threads);
    size_t n_tasks = token_groups * divide_up(matrix->rows, width);
    TaskSet set = {run_matmul, op, n_tasks, divide_up(n_rows, token_groups), width};
    set.nonzeros = skips_zeros(program, &set) ? &program->nonzeros : NULL;
    add_task_set(program, set);
}

/* ---- Experts ----
 *
 * The choices are sorted by expert, and each expert is cut into tasks to suit its own tokens. */

static void multiply_choices(const CpuProgram *program, const Op *op, const ExpertWork *work,
                             size_t first, const Choice *choices, size_t count, const Scratch *s)
{
    const Weight *stack = op->matmul.matrix;
    size_t part_width =
        plan_width(program->base.plan, op->matmul.x) == stack->columns ? 0 : stack->columns;
    Product p = {0};
    for (size_t i = 0; i < count; i++) {
        p = product_at(program, op, first, work->task_width, choices[i].row,
                       choices[i].part * part_width);
        if (count == 1)
            break;
        size_t size = p.blocks ? stack->columns / QUANT_BLOCK * sizeof(ActivationBlock)
                               : stack->columns * sizeof(float);
        p.x_stride = (divide_up(size, CACHE_LINE) | 1) * CACHE_LINE;
        memcpy((uint8_t *)s->gathered + i * p.x_stride, p.x, size);
        p.x = s->gathered;
    }
    p.n_tokens = count;
    multiply_with_gate(program, op, work->expert, &p, s);
    for (size_t i = 0; i < count; i++)
        finish(program, op, s, i, choices[i].row, choices[i].part * stack->rows + first, p.width);
}

static const ExpertWork *work_of_task(const Multiplier *m, size_t task)
{
    const ExpertWork *work = m->work;
    for (size_t n = m->n_work; n > 1; n -= n / 2)
        if (work[n / 2].first_task <= task)
            work += n / 2;
    return work;
}

static void run_experts(const CpuProgram *program, const TaskSet *set, size_t task,
                        uint8_t *scratch)
{
    const Op *op = set->op;
    const ExpertWork *work = work_of_task(multiplier_of(program, op), task);
    Scratch s = carve_scratch(&(Carving){scratch}, op, (TaskShape){TASK_TOKENS, work->task_width});
    const Choice *choices = cpu_choices(program, op->matmul.chosen) + work->first_choice;
    size_t first = (task - work->first_task) * work->task_width;
    size_t share = divide_up(work->n_choices, divide_up(work->n_choices, TASK_TOKENS));
    for (size_t done = 0; done < work->n_choices; done += share)
        multiply_choices(program, op, work, first, choices + done,
                         min_size(share, work->n_choices - done), &s);
}

/* A counting sort. It leaves in `work` the experts that were chosen, and returns their number. */
static size_t sort_choices(const CpuProgram *program, const Op *op, ExpertWork *work)
{
    Value chosen = op->matmul.chosen;
    size_t n_rows = cpu_rows(program, op)->count, n_parts = plan_width(program->base.plan, chosen);
    size_t n_experts = op->matmul.matrix->count, n_used = 0;
    memset(work, 0, n_experts * sizeof *work);
    for (size_t row = 0; row < n_rows; row++)
        for (size_t part = 0; part < n_parts; part++)
            work[(size_t)cpu_floats(program, chosen, row)[part]].n_choices++;
    for (size_t expert = 0, end = 0; expert < n_experts; expert++) {
        work[expert].expert = expert;
        work[expert].first_choice = end += work[expert].n_choices;
    }
    Choice *choices = cpu_choices(program, chosen);
    for (size_t row = n_rows; row-- > 0;)
        for (size_t part = 0; part < n_parts; part++)
            choices[--work[(size_t)cpu_floats(program, chosen, row)[part]].first_choice] =
                (Choice){(uint32_t)row, (uint32_t)part};
    for (size_t expert = 0; expert < n_experts; expert++)
        if (work[expert].n_choices)
            work[n_used++] = work[expert];
    return n_used;
}

void experts_tasks(CpuProgram *program, const Op *op)
{
    Multiplier *m = multiplier_of(program, op);
    m->n_work = sort_choices(program, op, m->work);
    read_experts_ahead(program, op, m->work, m->n_work);
    size_t n_tasks = 0;
    for (ExpertWork *work = m->work; work < m->work + m->n_work; work++) {
        work->first_task = n_tasks;
        work->task_width = task_width(program->kernels, op->matmul.matrix, work->n_choices,
                                      m->n_work, program->base.device->threads);
        n_tasks += divide_up(op->matmul.matrix->rows, work->task_width);
    }
    add_task_set(program, (TaskSet){run_experts, op, n_tasks});
}
