/* A journal holds, for each token, the inputs of every op that writes the sequence's slot. With it
 * the slot can be brought from an earlier copy to any later token, without the weights. */
#ifndef BACKEND_JOURNAL_H
#define BACKEND_JOURNAL_H

#include "backend/backend.h"

/* Where `x`, which is an input of `op`, begins in a journal's row. For NO_VALUE, this is where the
 * op's inputs end. */
static inline size_t journal_offset(const Plan *plan, const Op *op, Value x)
{
    size_t offset = op->journal;
    FOR_EACH_INPUT (input, op) {
        if (*input == x)
            break;
        offset += plan_width(plan, *input);
    }
    return offset;
}

/* Notes the inputs of `op`, which `row_of` finds, for the spans that keep a journal. */
typedef const float *RowOf(const Program *program, Value x, size_t row);
void journal_record(const Program *program, const Op *op, RowOf *row_of);

typedef struct Replay {
    const Device *device;
    const Plan *plan;
    const float *before; /* The slot before the journal's first token. */
    const float *journal;
    size_t n_tokens;
    float *slot; /* The result. */
} Replay;

/* Runs a recurrence over the journal, with the same arithmetic as in a step. */
typedef void Recur(const Replay *replay, const Op *op, void *scratch);
void journal_replay(const Replay *replay, Recur *recur, void *scratch);

#endif
