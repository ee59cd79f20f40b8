/* One step for all running requests: each reply gets a token, and prompts get what is left.
 * Requests with the same hooks form a group, and each group has its own pass through the weights,
 * so a hook never sees, slows or stops the pass of another request. */
#ifndef SCHEDULE_STEP_H
#define SCHEDULE_STEP_H

#include "schedule/inputs.h"
#include "schedule/running.h"

typedef struct Stepper {
    gander_runner *runner; /* The caller's, for the requests that have no hooks of their own. */
    gander_runner *spare;  /* The last group's, whose compiled plan may suit the next one. */
    StepInputs inputs;
} Stepper;

/* The caller calls stepper_close(), even after a failure. */
bool stepper_open(Stepper *stepper, gander_runner *runner, size_t most_logit_rows);
void stepper_close(Stepper *stepper);

bool stepper_reserve(Stepper *stepper, size_t n_requests);

/* Returns false if a GPU is too full for all of the requests, so that the newest must pause. */
bool stepper_run(Stepper *stepper, Running *running);

/* Takes back the runner of a request that has ended, if it has one. */
void stepper_release(Stepper *stepper, Request *r);

#endif
