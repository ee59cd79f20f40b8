/* The running requests, and their steps. Only the stepping thread uses this. */
#ifndef SCHEDULE_STEP_H
#define SCHEDULE_STEP_H

#include "cache/cache.h"
#include "runtime/draft_rewind.h"
#include "schedule/request.h"

typedef struct StepInputs {
    gander_input *items;
    DeviceSampler **samplers; /* For each input, the token that a GPU may draw after it, or NULL. */
    Request **requests;       /* For each input, whose it is. */
    size_t count, capacity, n_tokens;
    float *logits; /* [most_logit_rows, vocabulary], for inputs that need every token's. */
    size_t n_logit_rows, most_logit_rows, vocabulary;
} StepInputs;

typedef struct Running {
    const gander_model *model;
    const gander_scheduler_options *options;
    Request **requests; /* Oldest first. Those that a full GPU has paused follow the `count`. */
    size_t count, n_paused, capacity;
    size_t longest; /* The most tokens that any request has had. */
    PrefixCache cache;
    gander_runner *runner; /* The caller's, for the requests that have no hooks of their own. */
    gander_runner *spare;  /* The last hooked group's, whose compiled plan may suit the next one. */
    StepInputs inputs;
    Drafts drafts;
    Replayer replayer;
    ReplyDrafts **drafting; /* Room for one for each request. */
} Running;

/* The caller has set `model`, opens the cache, and calls running_close() even after a failure. */
bool running_open(Running *running, gander_runner *runner, const gander_scheduler_options *options);
void running_close(Running *running);
bool running_reserve(Running *running, size_t n_requests);

uint64_t running_bytes(const Running *running);
bool running_has_room(const Running *running, const Request *newcomer);

/* Returns the cache, once it has been cut down to the memory that the requests leave. */
PrefixCache *running_fit_cache(Running *running);

/* Moves the cached states to host memory, and those of the requests from index `first` on. */
void running_leave_devices(Running *running, size_t first);

/* Returns false if a GPU is too full for all of the requests, so that the newest must pause. */
bool running_step(Running *running);

/* Takes back the runner of a request that has ended, if it has one. */
void running_release(Running *running, Request *r);

#endif
