/* The running requests and the prefix cache, whose states share one budget of memory. The requests
 * take what they need, and the cache has the rest. Only the stepping thread uses it. */
#ifndef SCHEDULE_RUNNING_H
#define SCHEDULE_RUNNING_H

#include "cache/cache.h"
#include "schedule/request.h"

typedef struct Running {
    const gander_model *model;
    const gander_scheduler_options *options;
    Request **requests; /* Oldest first. Those that a full GPU has paused follow the `count`. */
    size_t count, n_paused, capacity;
    size_t longest; /* The most tokens that any request has had. */
    PrefixCache cache;
} Running;

uint64_t default_budget(void);
uint64_t running_bytes(const Running *running);
bool running_has_room(const Running *running, const Request *newcomer);

/* Returns the cache, once it has been cut down to what the requests leave. */
PrefixCache *running_fit_cache(Running *running);

/* Moves the cached states to host memory, and those of the requests from index `first` on. */
void running_leave_devices(Running *running, size_t first);

#endif
