/* Threads that share out short bursts of tasks. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include "base/error.h"

enum { MAX_THREADS = 1024 };

typedef struct Pool Pool;

/* `thread` is below the pool's size, and tells concurrent tasks apart. The caller is thread 0. */
typedef void PoolTask(void *context, size_t task, size_t thread);

/* The caller counts as one of `n_threads`. The others flush denormals to zero. */
gander_status pool_create(size_t n_threads, Pool **out, gander_error *err);
void pool_free(Pool *pool);

/* Runs tasks 0 to n_tasks - 1 and returns when all are done. Each thread starts on an equal run of
 * consecutive tasks, so it reads memory in one stream, and then helps the others from the back. */
void pool_run(Pool *pool, size_t n_tasks, PoolTask *task, void *context);

static inline size_t pool_first_task(size_t n_tasks, size_t thread, size_t n_threads)
{
    return (n_tasks * thread + n_threads - 1) / n_threads;
}

enum { UPCOMING_BYTES = 64 << 10 };

/* The addresses of two ranges of UPCOMING_BYTES that a thread will soon read. They are only
 * prefetched, so they need not be valid. */
typedef struct Upcoming {
    uintptr_t ranges[2];
} Upcoming;

/* Gives each thread something to prefetch whenever it waits, or with NULL nothing. The array must
 * stay as it is until the pool is freed. */
void pool_expect(Pool *pool, const Upcoming *by_thread);

#endif
