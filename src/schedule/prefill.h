/* Prefilling a prompt. It starts from the longest prefix that the cache has, and ends a step at
 * each point where the cache should get a snapshot. */
#ifndef SCHEDULE_PREFILL_H
#define SCHEDULE_PREFILL_H

#include "schedule/inputs.h"
#include "schedule/running.h"

/* The request stays waiting if another one is about to compute a prefix that the two share. */
void prefill_begin(Running *running, Request *r);

/* The tokens up to the next snapshot point, or else to the end of the prompt. */
size_t prefill_tokens_ahead(const Request *r);

/* Adds an input of at most `most` tokens, and returns how many it has. */
size_t prefill_plan(StepInputs *inputs, Request *r, size_t most);

/* After the step: scores its tokens, takes a snapshot if one is due, and at the end starts decode.
 */
void prefill_finish(Running *running, Request *r, const gander_input *input);

#endif
