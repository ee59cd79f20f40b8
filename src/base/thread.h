/* Threads and locks. C11's <threads.h> would do, but ThreadSanitizer does not follow its calls. */
#ifndef BASE_THREAD_H
#define BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

typedef pthread_t Thread;

/* These three are set up by their initializers alone, and need no freeing. */
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
typedef pthread_once_t Once;
#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER
#define ONCE_INITIALIZER PTHREAD_ONCE_INIT

/* The new thread blocks signals, so that they reach the program's own threads. */
bool thread_start(Thread *thread, void *(*run)(void *), void *argument);
bool thread_start_with_stack(Thread *thread, void *(*run)(void *), void *argument, size_t bytes);
void thread_join(Thread thread);
void thread_yield(void);
void run_once(Once *once, void (*run)(void));

void mutex_lock(Mutex *mutex);
void mutex_unlock(Mutex *mutex);
void condition_wait(Condition *condition, Mutex *held);
/* `deadline` is a time of seconds_now(). Returns false once it has passed. */
bool condition_wait_until(Condition *condition, Mutex *held, double deadline);
void condition_broadcast(Condition *condition);

#endif
