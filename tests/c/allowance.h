/* `make gpu-check` must end in time on any device. So it sets ALLOWED_SECONDS, after which a
 * program starts no further case. Without that, all cases run. */
#ifndef TESTS_ALLOWANCE_H
#define TESTS_ALLOWANCE_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static struct {
    time_t start;
    size_t n_cases, n_started;
} allowance;

/* Asked once for each case. The first always starts. */
static inline bool may_start_case(void)
{
    const char *seconds = getenv("ALLOWED_SECONDS");
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (allowance.n_cases++ == 0)
        allowance.start = now.tv_sec;
    else if (seconds && now.tv_sec - allowance.start >= strtol(seconds, NULL, 10))
        return false;
    allowance.n_started++;
    return true;
}

static inline void tell_cases_run(void)
{
    printf("ran %zu of %zu cases\n", allowance.n_started, allowance.n_cases);
}

#endif
