#ifndef SCHEDULE_SCHEDULER_H
#define SCHEDULE_SCHEDULER_H

#include "cache/cache.h"
#include "runtime/runner.h"
#include "schedule/job.h"

#include <pthread.h>

enum {
    LOGIT_ROWS = 64, /* For the drafts and scored prompts of one step. */
    MARK_REACH = LONGEST_DRAFT + 1,
};

typedef struct JobList {
    Job **items; /* Oldest first. */
    size_t count, capacity;
} JobList;

/* A job's part in a step. */
typedef struct Share {
    Job *job;
    int32_t tokens[1 + LONGEST_DRAFT]; /* A reply's last token, and then its draft. */
} Share;

struct gander_scheduler {
    gander_runner *runner;
    const gander_model *model;
    gander_scheduler_options options;
    gander_state *origin; /* A copy of the options', or NULL. */

    pthread_mutex_t lock; /* For this group. */
    pthread_cond_t has_work;
    JobList jobs; /* The first n_admitted of them run. */
    JobList idle;
    size_t n_admitted;
    uint64_t last_id;
    bool woken;
    gander_scheduler_stats published;

    /* The stepping thread's own. */
    Job **running; /* Followed by those that are paused, as in `jobs`. */
    size_t n_running, n_paused;
    size_t most_running; /* Below the options' after a GPU has run out of memory. */
    Job *idle_job;       /* Taken from `idle`, while no other runs. */
    PrefixCache cache;
    gander_scheduler_stats totals;
    gander_input *inputs;
    Draw **draws;
    Share *shares;
    size_t n_inputs;
    float *logits; /* [LOGIT_ROWS, vocabulary] */
    size_t n_logit_rows;
};

/* scheduler.c. The first two need the lock. */
gander_status enqueue(gander_scheduler *s, Job *job, gander_error *err);
Job *take_job(JobList *list, size_t index);
void publish(gander_scheduler *s);

/* admission.c */
void cancel_all(gander_scheduler *s);
/* The newest of several running jobs waits again, and keeps its state. */
void pause_newest_job(gander_scheduler *s);

/* budget.c */
uint64_t budget_default(void);
uint64_t running_bytes(const gander_scheduler *s);
bool budget_admits(const gander_scheduler *s, const Job *job);
PrefixCache *fit_cache(gander_scheduler *s); /* Into what the running jobs leave. */

/* step.c: one step for s->running. */
void step_jobs(gander_scheduler *s);
float *take_logit_rows(gander_scheduler *s, size_t count);
void add_share(gander_scheduler *s, Job *job, gander_input input);

/* shortage.c. What the scheduler does when a step runs out of memory. */
uint64_t device_refusals(const gander_scheduler *s);
/* Moves the cache to host memory, and the states of s->running from `first` on, paused ones too. */
void leave_devices(gander_scheduler *s, size_t first);
void make_host_room(gander_scheduler *s, const gander_error *err);
void fail_inputs(gander_scheduler *s, size_t first, const gander_error *err);

/* reading.c. A job may stay waiting, while another computes what they share. */
void begin_reading(gander_scheduler *s, Job *job);
size_t tokens_to_halt(const Job *job);
size_t plan_reading(gander_scheduler *s, Job *job, size_t most); /* Returns the tokens taken. */
void take_reading(gander_scheduler *s, Job *job, const gander_input *input);

/* replying.c */
void begin_replying(gander_scheduler *s, Job *job);
void plan_replying(gander_scheduler *s, Job *job, size_t n_replying, bool may_draft);
void take_replying(gander_scheduler *s, Job *job, const gander_input *input);

#endif
