/* Taking back the part of a draft that was wrong, wherever the state lives. */
#ifndef RUNTIME_DRAFT_REWIND_H
#define RUNTIME_DRAFT_REWIND_H

#include "runtime/runner.h"

/* A program for GPUs that runs only the ops that write the slot, on the inputs in a journal. A
 * zeroed one is compiled when it is first needed. */
typedef struct Replayer {
    Plan plan;
    Program *program;
    size_t *offsets; /* For each of the plan's values: where it lies in a row of the journal. */
} Replayer;

void replayer_free(Replayer *replayer);

/* gander_state_rewind(), after `runner` has stepped a state that may have a mark for a draft. */
gander_status rewind_draft(Replayer *replayer, gander_runner *runner, gander_state *state,
                           size_t position, gander_error *err);

#endif
