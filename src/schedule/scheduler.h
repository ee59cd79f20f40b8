/* The scheduler: its queues, which any thread may use, and which requests run. */
#ifndef SCHEDULE_SCHEDULER_H
#define SCHEDULE_SCHEDULER_H

#include "base/thread.h"
#include "runtime/runner.h"
#include "schedule/step.h"

struct gander_scheduler {
    gander_scheduler_options options;
    gander_state *origin; /* A copy of the caller's, which `options` points to; or NULL. */

    Mutex lock; /* It guards the fields up to the next blank line. */
    Condition has_work;
    RequestQueue queue; /* Running or not. Only the stepping thread takes any out. */
    RequestQueue idle;  /* The requests that are `when_idle`. */
    uint64_t last_id;
    uint64_t memory; /* The next step takes it into `options`. */
    bool woken;
    bool may_step; /* Something has changed since a step found nothing to do. */
    gander_scheduler_stats published;

    /* Only the stepping thread uses these. */
    Running running;
    Request *idle_request; /* Taken from `idle`, and running while no other is. */
    gander_scheduler_stats totals;
};

#endif
