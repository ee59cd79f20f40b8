/* How other threads wake a request's thread. A ring that comes before the wait is not lost. */
#ifndef SERVER_BELL_H
#define SERVER_BELL_H

#include "base/thread.h"

typedef struct Bell {
    Mutex lock;
    Condition rung;
    bool has_rung;
} Bell;

#define BELL_INITIALIZER                         \
    {                                            \
        MUTEX_INITIALIZER, CONDITION_INITIALIZER \
    }

static inline void bell_ring(Bell *bell)
{
    mutex_lock(&bell->lock);
    bell->has_rung = true;
    condition_broadcast(&bell->rung);
    mutex_unlock(&bell->lock);
}

/* `deadline` is a time of seconds_now(). Returns whether the bell rang. */
static inline bool bell_wait(Bell *bell, double deadline)
{
    mutex_lock(&bell->lock);
    while (!bell->has_rung && condition_wait_until(&bell->rung, &bell->lock, deadline))
        continue;
    bool has_rung = bell->has_rung;
    bell->has_rung = false;
    mutex_unlock(&bell->lock);
    return has_rung;
}

#endif
