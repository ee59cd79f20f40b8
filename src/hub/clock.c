#include "hub/clock.h"

#include <time.h>

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

gander_status clock_wait(double seconds, const gander_progress *progress, const char *task,
                         gander_error *err)
{
    const struct timespec nap = {.tv_nsec = 50 * 1000 * 1000};
    for (double end = clock_now() + seconds; clock_now() < end;) {
        TRY(progress_report(progress, task, 0, 0, err));
        nanosleep(&nap, NULL);
    }
    return GANDER_OK;
}
