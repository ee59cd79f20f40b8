#include "backend/journal.h"

#include <string.h>

void journal_record(const Program *program, const Op *op, RowOf *row_of)
{
    const Plan *plan = program->plan;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++)
        for (size_t t = 0; t < span->n_journaled; t++)
            FOR_EACH_INPUT (x, op)
                memcpy(span->journal + t * plan->journal_floats + journal_offset(plan, op, *x),
                       row_of(program, *x, span->first_row + t),
                       plan_width(plan, *x) * sizeof(float));
}

static void slide_window(const Replay *r, const Op *op)
{
    size_t width = plan_width(r->plan, op->inputs[0]), length = window_rows(r->plan, op);
    for (size_t i = 0, from = r->n_tokens; i < length; i++, from++) {
        const float *row =
            from < length ? r->before + op->slot.first + from * width
                          : r->journal + (from - length) * r->plan->journal_floats + op->journal;
        memcpy(r->slot + op->slot.first + i * width, row, width * sizeof *row);
    }
}

void journal_replay(const Replay *replay, Recur *recur, void *scratch)
{
    const Plan *plan = replay->plan;
    memcpy(replay->slot, replay->before, plan->slot_floats * sizeof(float));
    for (const Op *op = plan->ops; replay->n_tokens && op < plan->ops + plan->n_ops; op++) {
        if (op_traits(op)->state == STATE_WINDOW)
            slide_window(replay, op);
        else if (op_traits(op)->state == STATE_MATRIX)
            recur(replay, op, scratch);
    }
}
