/* One step of the running requests. Only the stepping thread uses this. */
#ifndef SCHEDULE_STEP_H
#define SCHEDULE_STEP_H

#include "schedule/running.h"

/* The caller has set `model`, opens the cache, and calls running_close() even after a failure. */
bool running_open(Running *running, gander_runner *runner, const gander_scheduler_options *options);
void running_close(Running *running);

/* Returns false if a GPU is too full for all of the requests, so that the newest must wait. */
bool running_step(Running *running);

/* Takes back the runner of a request that has ended, if it has one. */
void running_release(Running *running, Request *r);

#endif
