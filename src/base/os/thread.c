#include "base/thread.h"

#include <sched.h>
#include <signal.h>

bool thread_start(Thread *thread, void *(*run)(void *), void *argument)
{
    sigset_t blocked, callers;
    sigfillset(&blocked);
    /* A fault that is blocked ends the process without reaching its handler. See mapping.c. */
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    bool has_started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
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

void condition_broadcast(Condition *condition)
{
    pthread_cond_broadcast(condition);
}
