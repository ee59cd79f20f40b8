#include "hub/clock.h"

#include "base/machine.h"

#include <time.h>

gander_status clock_wait(double seconds, const gander_progress *progress, const char *task,
                         gander_error *err)
{
    const struct timespec nap = {.tv_nsec = 50 * 1000 * 1000};
    for (double end = seconds_now() + seconds; seconds_now() < end;) {
        TRY(progress_report(progress, task, 0, 0, err));
        nanosleep(&nap, NULL);
    }
    return GANDER_OK;
}
