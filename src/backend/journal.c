#include "backend/journal.h"

#include <string.h>

void journal_record(const Program *program, const Op *op, RowOf *row_of)
{
    const Plan *plan = program->plan;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++)
        for (size_t t = 0; t < span->n_journaled; t++)
            for (size_t i = 0; i < MAX_OPERANDS && op->in[i]; i++)
                memcpy(span->journal + t * plan->journal_floats + journal_offset(plan, op, i),
                       row_of(program, op->in[i], span->first_row + t),
                       plan_width(plan, op->in[i]) * sizeof(float));
}

/* A token shift and a convolution only remember their last inputs, oldest first. */
static void slide_window(const Replay *r, const Op *op, size_t length)
{
    size_t width = plan_width(r->plan, op->in[0]);
    for (size_t i = 0, from = r->n_tokens; i < length; i++, from++) {
        const float *row =
            from < length ? r->before + op->slot + from * width
                          : r->journal + (from - length) * r->plan->journal_floats + op->journal;
        memcpy(r->slot + op->slot + i * width, row, width * sizeof *row);
    }
}

void journal_replay(const Replay *replay, Recur *recur, void *scratch)
{
    const Plan *plan = replay->plan;
    memcpy(replay->slot, replay->before, plan->slot_floats * sizeof(float));
    for (const Op *op = plan->ops; replay->n_tokens && op < plan->ops + plan->n_ops; op++) {
        if (op->kind == OP_SHIFT_MIX)
            slide_window(replay, op, 1);
        else if (op->kind == OP_CONVOLVE)
            slide_window(replay, op, op->weight[0]->rows - 1);
        else if (op_traits(op->kind)->writes_slot)
            recur(replay, op, scratch);
    }
}
