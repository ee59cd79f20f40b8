/* Recurrences. A task is one head of one sequence, whose state stays in the L1 cache, and is
 * updated in place, through all of the sequence's tokens. */
#include "backend/cpu/program.h"

static Strided head_of(const CpuProgram *program, Value x, const Span *span, size_t first)
{
    return (Strided){cpu_floats(program, x, span->first_row) + first,
                     program->storage[x].float_stride};
}

static void run_wkv7(const CpuProgram *program, const Job *job, size_t task, uint8_t *scratch)
{
    const Op *op = job->op;
    const Span *span = &cpu_rows(program, op)->spans[task / op->heads];
    size_t size = plan_width(program->base.plan, op->out[0]) / op->heads;
    size_t first = task % op->heads * size;
    program->kernels->wkv7(&(Wkv7Head){
        .state = span->slot + op->slot + first * size,
        .size = size,
        .n_tokens = span->n_rows,
        .r = head_of(program, op->in[0], span, first),
        .log_decay = head_of(program, op->in[1], span, first),
        .k = head_of(program, op->in[2], span, first),
        .v = head_of(program, op->in[3], span, first),
        .erase_key = head_of(program, op->in[4], span, first),
        .a = head_of(program, op->in[5], span, first),
        .out = head_of(program, op->out[0], span, first),
        .scratch = (float *)scratch,
    });
}

Job wkv7_job(const CpuProgram *program, const Op *op)
{
    return (Job){run_wkv7, op, program->base.batch->n_spans * op->heads};
}

size_t wkv7_scratch(const Plan *plan, const Op *op)
{
    return 3 * plan_width(plan, op->out[0]) / op->heads * sizeof(float);
}
