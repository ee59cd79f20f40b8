#include "base/thread.h"

#include <sched.h>
#include <signal.h>
#include <time.h>

static bool start(Thread *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                  void *argument)
{
    sigset_t blocked, callers;
    sigfillset(&blocked);
    /* A fault that is blocked ends the process without reaching its handler. See mapping.c. */
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    bool has_started = pthread_create(thread, attributes, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return has_started;
}

bool thread_start(Thread *thread, void *(*run)(void *), void *argument)
{
    return start(thread, NULL, run, argument);
}

bool thread_start_with_stack(Thread *thread, void *(*run)(void *), void *argument, size_t bytes)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes))
        return false;
    bool has_started =
        !pthread_attr_setstacksize(&attributes, bytes) && start(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return has_started;
}

void thread_join(Thread thread)
{
    pthread_join(thread, NULL);
}

void thread_yield(void)
{
    sched_yield();
}

void run_once(Once *once, void (*run)(void))
{
    pthread_once(once, run);
}

void mutex_lock(Mutex *mutex)
{
    pthread_mutex_lock(mutex);
}

void mutex_unlock(Mutex *mutex)
{
    pthread_mutex_unlock(mutex);
}

void condition_wait(Condition *condition, Mutex *held)
{
    pthread_cond_wait(condition, held);
}

bool condition_wait_until(Condition *condition, Mutex *held, double deadline)
{
    struct timespec until = {(time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    return pthread_cond_clockwait(condition, held, CLOCK_MONOTONIC, &until) == 0;
}

void condition_broadcast(Condition *condition)
{
    pthread_cond_broadcast(condition);
}
