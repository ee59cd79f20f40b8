#include "base/pool.h"

#include "base/machine.h"
#include "base/memory.h"
#include "base/thread.h"

#include <stdalign.h>
#include <stdatomic.h>

/* A waiting thread spins through the gaps inside a step, offering its core to others now and then,
 * and sleeps through longer ones. */
enum { SPINS_PER_YIELD = 256 };
static const double SPIN_SECONDS = 1e-3;

typedef struct Worker {
    /* The tasks that nobody has claimed: the first in the low half, the end in the high half. */
    alignas(CACHE_LINE) _Atomic uint64_t unclaimed;
    Pool *pool;
    Thread thread;
    const Upcoming *upcoming; /* What this thread is prefetching, and how far it has come. */
    size_t prefetched;
} Worker;

/* A burst is one call of pool_run(). It ends when its tasks are done, and not when every thread has
 * reported, so a thread that the system has suspended delays nobody. */
struct Pool {
    alignas(CACHE_LINE) atomic_size_t unfinished;
    alignas(CACHE_LINE) atomic_size_t burst;
    atomic_size_t sleepers;
    atomic_bool closing;
    const Upcoming *_Atomic upcoming;
    PoolTask *task; /* Read only after claiming a task, when it cannot change. */
    void *context;
    Worker *workers;
    size_t n_threads, n_started;
    Mutex lock;
    Condition wake;
};

/* Takes a share of a thread's unclaimed tasks, and returns how many. Shares shrink as the tasks run
 * out, so claims are few and yet the threads finish together. */
static uint32_t claim(Worker *owner, bool from_front, size_t *first_task)
{
    uint64_t range = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed), rest;
    uint32_t count;
    do {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first == end)
            return 0;
        count = (end - first) / 8 + 1;
        *first_task = from_front ? first : end - count;
        rest = from_front ? range + count : range - ((uint64_t)count << 32);
    } while (!atomic_compare_exchange_weak(&owner->unclaimed, &range, rest));
    return count;
}

static void work(Pool *pool, size_t self)
{
    size_t done = 0, first;
    for (size_t i = 0; i < pool->n_threads; i++) {
        Worker *owner = &pool->workers[(self + i) % pool->n_threads];
        for (size_t count; (count = claim(owner, i == 0, &first)); done += count)
            for (size_t task = first; task < first + count; task++)
                pool->task(pool->context, task, self);
    }
    if (done)
        atomic_fetch_sub(&pool->unfinished, done);
}

/* One turn of a waiting loop. Memory would stand idle meanwhile, so the thread prefetches. */
static void wait_a_little(Pool *pool, size_t self)
{
    enum { TURN_BYTES = 2 * CACHE_LINE };
    Worker *worker = &pool->workers[self];
    const Upcoming *upcoming = atomic_load_explicit(&pool->upcoming, memory_order_acquire);
    if (upcoming != worker->upcoming) {
        worker->upcoming = upcoming;
        worker->prefetched = 0;
    }
    cpu_relax();
    if (!upcoming || worker->prefetched == UPCOMING_BYTES)
        return;
    for (size_t end = worker->prefetched + TURN_BYTES; worker->prefetched < end;
         worker->prefetched += CACHE_LINE)
        for (size_t i = 0; i < COUNT_OF(upcoming->ranges); i++)
            /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            __builtin_prefetch((const void *)(upcoming[self].ranges[i] + worker->prefetched));
}

void pool_expect(Pool *pool, const Upcoming *by_thread)
{
    if (atomic_load_explicit(&pool->upcoming, memory_order_relaxed) != by_thread)
        atomic_store_explicit(&pool->upcoming, by_thread, memory_order_release);
}

static void await_burst(Pool *pool, size_t self, size_t last)
{
    for (double start = seconds_now(); seconds_now() - start < SPIN_SECONDS; thread_yield()) {
        for (int i = 0; i < SPINS_PER_YIELD; i++) {
            if (atomic_load(&pool->burst) != last)
                return;
            wait_a_little(pool, self);
        }
    }
    mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->burst) == last)
        condition_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    mutex_unlock(&pool->lock);
}

static void announce_burst(Pool *pool)
{
    atomic_fetch_add(&pool->burst, 1);
    if (atomic_load(&pool->sleepers)) {
        mutex_lock(&pool->lock);
        condition_broadcast(&pool->wake);
        mutex_unlock(&pool->lock);
    }
}

static void *worker_main(void *argument)
{
    Worker *worker = argument;
    Pool *pool = worker->pool;
    size_t self = (size_t)(worker - pool->workers);
    denormals_flush();
    for (;;) {
        size_t burst = atomic_load(&pool->burst);
        if (atomic_load(&pool->closing))
            return NULL;
        work(pool, self);
        await_burst(pool, self, burst);
    }
}

static void start_workers(Pool *pool)
{
    for (pool->n_started = 1; pool->n_started < pool->n_threads; pool->n_started++) {
        Worker *worker = &pool->workers[pool->n_started];
        worker->pool = pool;
        if (!thread_start(&worker->thread, worker_main, worker))
            break;
    }
}

gander_status pool_create(size_t n_threads, Pool **out, gander_error *err)
{
    *out = NULL;
    Pool *pool = mem_alloc_aligned(1, sizeof *pool);
    Worker *workers = mem_alloc_aligned(n_threads, sizeof *workers);
    if (!pool || !workers) {
        free(pool);
        free(workers);
        return FAIL_MEMORY(err);
    }
    pool->workers = workers;
    pool->n_threads = n_threads;
    pool->lock = (Mutex)MUTEX_INITIALIZER;
    pool->wake = (Condition)CONDITION_INITIALIZER;
    start_workers(pool);
    if (pool->n_started < n_threads) {
        pool_free(pool);
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "out of memory or processes for %zu threads; ask for fewer", n_threads);
    }
    *out = pool;
    return GANDER_OK;
}

void pool_free(Pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    announce_burst(pool);
    for (size_t i = 1; i < pool->n_started; i++)
        thread_join(pool->workers[i].thread);
    free(pool->workers);
    free(pool);
}

void pool_run(Pool *pool, size_t n_tasks, PoolTask *task, void *context)
{
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (size_t i = 0; i < n_tasks; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store(&pool->unfinished, n_tasks);
    for (size_t i = 0; i < pool->n_threads; i++) {
        uint64_t first = pool_first_task(n_tasks, i, pool->n_threads);
        uint64_t end = pool_first_task(n_tasks, i + 1, pool->n_threads);
        atomic_store_explicit(&pool->workers[i].unclaimed, first | end << 32, memory_order_release);
    }
    announce_burst(pool);
    work(pool, 0);
    for (size_t spins = 1; atomic_load(&pool->unfinished); spins++) {
        wait_a_little(pool, 0);
        if (spins % SPINS_PER_YIELD == 0)
            thread_yield();
    }
}
