/* Decoding a reply, with drafts. Every token is drawn from the model's own logits, in order, just
 * as without a draft. A draft only supplies those logits early, for as long as it was right. */
#ifndef SCHEDULE_DECODE_H
#define SCHEDULE_DECODE_H

#include "schedule/inputs.h"

enum { MARK_REACH = LONGEST_DRAFT + 1 }; /* How many tokens the scheduler's marks cover. */

void decode_begin(Request *r); /* Once the state holds the whole prompt. */

/* Adds the request's input, unless it ends here. `n_decoding` requests share the step. */
void decode_plan(StepInputs *inputs, Request *r, size_t n_decoding, bool may_draft);

/* After the step: draws the next tokens, and rewinds the part of a draft that was wrong. */
void decode_finish(Request *r, const gander_input *input);

#endif
