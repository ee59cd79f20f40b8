/* Which requests run in a step, and how they share the memory budget with the prefix cache. Only
 * the stepping thread uses this. */
#ifndef SCHEDULE_RUNNING_H
#define SCHEDULE_RUNNING_H

#include "cache/cache.h"
#include "cache/image_cache.h"
#include "runtime/draft_rewind.h"
#include "runtime/encoding.h"
#include "schedule/request.h"

typedef struct StepInputs {
    gander_input *items;
    DeviceSampler **samplers; /* For each input, the token that a GPU may draw after it, or NULL. */
    Request **requests;       /* For each input, whose it is. */
    size_t count, capacity, n_tokens;
    float *logits; /* [most_logit_rows, vocabulary], for inputs that need every token's. */
    size_t n_logit_rows, most_logit_rows, vocabulary;
    size_t n_touched_rows; /* The most that a step has used. The others take no memory yet. */
} StepInputs;

typedef struct Running {
    const gander_model *model;
    const gander_scheduler_options *options;
    /* These two lists are made anew for each step, oldest first, and are void after it. */
    RequestQueue known; /* All requests, whether they run or not. */
    Request **requests; /* Those that run. */
    size_t count, capacity;
    size_t most_running; /* It falls below the option after a GPU has run out of memory. */
    size_t longest;      /* The most tokens that any request has had. */
    Footprint total;     /* Of the known requests. */
    uint64_t largest;    /* The largest one's bytes, since the cache last had nothing to write. */
    uint64_t n_visits;   /* For state_visit_pages(). */
    PrefixCache cache;
    ImageCache image_cache;
    Encoding *encoding;    /* The image that is in the tower, or NULL. */
    uint64_t encoding_for; /* The id of its request, or 0. */
    double step_seconds;   /* What the last step took, without the tower. */
    gander_runner *runner; /* The caller's, for the requests that have no hooks of their own. */
    gander_runner *spare;  /* The last hooked group's, whose compiled plan may suit the next one. */
    StepInputs inputs;
    Drafts drafts;
    Replayer replayer;
    ReplyDrafts **drafting; /* Room for one for each request. */
} Running;

/* Returns false if there is no memory for a step of so many requests. */
bool running_reserve(Running *running, size_t n_requests);

/* Fills `requests` from `known`. If they have outgrown the budget, it preempts the newest. */
void running_choose(Running *running);

/* An idle request runs only while no other does, and takes no memory from those that are paused. To
 * add it, `known` must have a place left. */
bool running_may_idle(const Running *running, const Request *r);
void running_add_idle(Running *running, Request *r);

/* Brings the total up to date after the request's state, or the cache's share of it, has changed.
 */
void running_recount(Running *running, Request *r);
void running_forget(Running *running, Request *r); /* Takes a request out of the total. */

uint64_t running_bytes(const Running *running); /* Without what the cache counts. */

/* Returns the cache, once it has been cut down to the memory that the requests leave. */
PrefixCache *running_fit_cache(Running *running);

/* Frees the cached states and embeddings. Returns whether there were any. */
bool running_drop_caches(Running *running);

/* How often the model's GPUs have refused memory. It tells their lack of it from the host's. */
uint64_t device_refusals(const gander_model *model);

/* Moves states to host memory: the cache's, and those of the requests that do not run. With
 * `takes_all`, it also moves those of the requests that do. */
void running_leave_devices(Running *running, bool takes_all);

#endif
