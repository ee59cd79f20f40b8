/* Waiting that the user can cut short. */
#ifndef HUB_CLOCK_H
#define HUB_CLOCK_H

#include "base/error.h"

/* Sleeps, reporting `task` often enough that a cancellation is felt at once. */
gander_status clock_wait(double seconds, const gander_progress *progress, const char *task,
                         gander_error *err);

#endif
