/* Ops that go through a sequence's tokens in order, updating its state in place. A task is one
 * head, or some channels, of one sequence. */
#include "backend/cpu/program.h"

enum { CONVOLUTION_CHANNELS = 512 };

static void run_scan(const CpuProgram *program, const Job *job, size_t task, uint8_t *scratch)
{
    const Op *op = job->op;
    const Plan *plan = program->base.plan;
    const Span *span = &cpu_rows(program, op)->spans[task / op->heads];
    size_t keys = plan_width(plan, op->in[2]) / op->key_heads;
    size_t values = plan_width(plan, op->out[0]) / op->heads;
    size_t head = task % op->heads, row = span->first_row;
    size_t key = head * op->key_heads / op->heads * keys,
           own = op->kind == OP_DELTA_RULE ? head : key;
    Scan scan = {
        .state = span->slot + op->slot + head * keys * values,
        .keys = keys,
        .values = values,
        .n_tokens = span->n_rows,
        .r = cpu_strided(program, op->in[0], row, key),
        .log_decay = cpu_strided(program, op->in[1], row, own),
        .k = cpu_strided(program, op->in[2], row, key),
        .v = cpu_strided(program, op->in[3], row, head * values),
        .rate = op->in[4] ? cpu_strided(program, op->in[4], row, own) : (Strided){0},
        .erase_key = op->in[5] ? cpu_strided(program, op->in[5], row, key) : (Strided){0},
        .out = cpu_strided(program, op->out[0], row, head * values),
        .scratch = (float *)scratch,
    };
    const Kernels *k = program->kernels;
    (op->kind == OP_WKV6 ? k->wkv6 : op->kind == OP_WKV7 ? k->wkv7 : k->delta_rule)(&scan);
}

void scan_jobs(CpuProgram *program, const Op *op)
{
    add_job(program, (Job){run_scan, op, program->base.batch->n_spans * op->heads});
}

size_t scan_scratch(const Plan *plan, const Op *op)
{
    size_t keys = plan_width(plan, op->in[2]) / op->key_heads;
    size_t values = plan_width(plan, op->out[0]) / op->heads;
    return ((2 * SCAN_TOKENS + WIDEST_STRIP) * keys + values) * sizeof(float);
}

static void run_convolution(const CpuProgram *program, const Job *job, size_t task,
                            uint8_t *scratch)
{
    (void)scratch;
    const Op *op = job->op;
    const Weight *taps = op->weight[0];
    size_t strips = divide_up(taps->columns, CONVOLUTION_CHANNELS);
    size_t first = task % strips * CONVOLUTION_CHANNELS;
    const Span *span = &cpu_rows(program, op)->spans[task / strips];
    program->kernels->convolve(&(Convolution){
        .width = min_size(CONVOLUTION_CHANNELS, taps->columns - first),
        .n_tokens = span->n_rows,
        .n_taps = taps->rows,
        .taps = {(float *)taps->data + first, taps->columns},
        .window = {span->slot + op->slot + first, taps->columns},
        .x = cpu_strided(program, op->in[0], span->first_row, first),
        .out = cpu_strided(program, op->out[0], span->first_row, first),
    });
}

void convolution_jobs(CpuProgram *program, const Op *op)
{
    size_t strips = divide_up(op->weight[0]->columns, CONVOLUTION_CHANNELS);
    add_job(program, (Job){run_convolution, op, program->base.batch->n_spans * strips});
}
