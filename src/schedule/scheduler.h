/* The scheduler: its queues, which any thread may use, and which requests run. */
#ifndef SCHEDULE_SCHEDULER_H
#define SCHEDULE_SCHEDULER_H

#include "base/thread.h"
#include "runtime/runner.h"
#include "schedule/step.h"

typedef struct RequestQueue {
    Request **items; /* Oldest first. */
    size_t count, capacity;
} RequestQueue;

struct gander_scheduler {
    gander_scheduler_options options;
    gander_state *origin; /* A copy of the caller's, which `options` points to; or NULL. */

    Mutex lock; /* It guards the fields up to the next blank line. */
    Condition has_work;
    RequestQueue queue; /* Its first `n_admitted` are running. */
    RequestQueue idle;  /* The requests that are `when_idle`. */
    size_t n_admitted;
    uint64_t last_id;
    bool woken;
    gander_scheduler_stats published;

    /* Only the stepping thread uses these. */
    Running running;
    size_t most_running;   /* It falls below the option after a GPU has run out of memory. */
    Request *idle_request; /* Taken from `idle`, and running while no other is. */
    gander_scheduler_stats totals;
};

#endif
