/* A request within the scheduler. It waits, reads its prompt, replies, and ends. */
#ifndef SCHEDULE_JOB_H
#define SCHEDULE_JOB_H

#include "base/buffer.h"
#include "cache/salt.h"
#include "gander/scheduler.h"
#include "generate/continuation.h"
#include "schedule/drafter.h"

#include <stdatomic.h>

typedef enum Phase {
    PHASE_WAITING,
    PHASE_READING,
    PHASE_REPLYING,
    PHASE_CLOSING, /* The reply is over, and the state that was asked for lacks its last token. */
    PHASE_DONE,
} Phase;

enum {
    HALT_KEEPS = 1,      /* The cache gets the state. */
    HALT_AT_BRANCH = 2,  /* Other prompts are known or said to part here. */
    HALT_MARKS = 4,      /* The state is marked, for a later HALT_GIVES_MARK. */
    HALT_GIVES_MARK = 8, /* The cache's copy serves the positions since the mark too. */
    HALT_HAS_LOGITS = 16,
};

/* A place in a prompt at which a step must end. */
typedef struct Halt {
    size_t position;
    unsigned flags;
} Halt;

typedef struct Job {
    uint64_t id;
    gander_request request; /* It points to the job's own copies. */
    Arena copies;
    atomic_bool cancelled;

    Phase phase;
    bool uses_cache;
    Salt salt;
    IdList tokens; /* The prompt, and then the reply. */
    gander_state *state;
    size_t start_position; /* Of the state, before the first of `tokens`. */
    Halt *halts;           /* Those ahead, the nearest last. */
    size_t n_halts, halt_capacity;
    Continuation reply;
    Drafter drafter;

    gander_usage usage;
    double since; /* When the phase began. */
    gander_error error;
    bool overtaken; /* An idle job, since which a request has run. */
} Job;

/* Checks and copies a request. */
gander_status job_create(const gander_model *model, const gander_request *request, Job **out,
                         gander_error *err);
void job_free(Job *job);

/* How many of the job's tokens its state has taken. */
static inline size_t job_fed(const Job *job)
{
    return job->state->position - job->start_position;
}

/* Without memory for it, a halt is left out: that costs only a later hit. */
void job_add_halt(Job *job, size_t position, unsigned flags);

void job_enter(Job *job, Phase phase);
void job_tell(Job *job, gander_event_kind kind, const gander_piece *piece);

/* Makes the job done unless `status` is GANDER_OK, with job->error as the reason. Returns whether
 * it goes on. */
bool job_check(Job *job, gander_status status);

/* If the job is cancelled, ends it where it stands. */
void job_heed_cancellation(Job *job);

#endif
