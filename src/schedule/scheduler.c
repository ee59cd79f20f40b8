/* The queue, and what other threads see of it. */
#include "schedule/scheduler.h"

enum { DEFAULT_RUNNING = 32, DEFAULT_WAITING = 256, MOST_RUNNING = 1 << 16, MOST_IDLE = 64 };

static size_t logit_bytes(const gander_scheduler *s)
{
    return LOGIT_ROWS * s->model->info.vocabulary * sizeof *s->logits;
}

static gander_status prepare(gander_scheduler *s, const gander_scheduler_options *given,
                             gander_error *err)
{
    gander_scheduler_options *o = &s->options;
    TRY(options_read(o, sizeof *o, given, err));
    if (o->no_cache && o->cache_folder)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a cache folder needs the cache to be on");
    if (o->origin && (o->cache_folder || o->origin->model != s->model || o->origin->invalid))
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "an origin is a valid state of the runner's model, and excludes a cache folder");
    if (o->origin) {
        TRY(gander_state_fork(o->origin, &s->origin, err));
        TRY(state_unshare(s->origin, err));
    }
    o->max_running = o->max_running ? min_size(o->max_running, MOST_RUNNING) : DEFAULT_RUNNING;
    o->max_waiting = o->max_waiting ? min_size(o->max_waiting, SIZE_MAX / 2) : DEFAULT_WAITING;
    o->memory = o->memory ? o->memory : budget_default();
    s->totals.memory = o->memory;
    s->most_running = o->max_running;
    s->running = mem_alloc(o->max_running, sizeof(Job *));
    s->inputs = mem_alloc(o->max_running, sizeof *s->inputs);
    s->draws = mem_alloc(o->max_running, sizeof(Draw *));
    s->shares = mem_alloc(o->max_running, sizeof *s->shares);
    s->logits = pages_alloc(logit_bytes(s));
    if (!s->running || !s->inputs || !s->draws || !s->shares || !s->logits)
        return FAIL_MEMORY(err);
    return cache_open(&s->cache, s->model, o->cache_folder,
                      o->folder_bytes ? o->folder_bytes : (uint64_t)16 << 30,
                      salt_of(o->inheriting_salt), err);
}

void publish(gander_scheduler *s)
{
    uint64_t running = running_bytes(s);
    pthread_mutex_lock(&s->lock);
    s->published = s->totals;
    s->published.memory_used = running + cache_bytes(&s->cache);
    s->published.snapshots = s->cache.n_states;
    s->published.files = s->cache.n_files;
    s->published.folder_used = s->cache.file_bytes;
    s->published.evictions = s->cache.evictions;
    s->published.idle_jobs = s->idle_job != NULL;
    pthread_mutex_unlock(&s->lock);
}

gander_status gander_scheduler_create(gander_runner *runner,
                                      const gander_scheduler_options *options,
                                      gander_scheduler **out, gander_error *err)
{
    *out = NULL;
    gander_scheduler *s = mem_alloc(1, sizeof *s);
    if (!s)
        return FAIL_MEMORY(err);
    *s = (gander_scheduler){runner, runner->model, .lock = PTHREAD_MUTEX_INITIALIZER,
                            .has_work = PTHREAD_COND_INITIALIZER};
    gander_status status = prepare(s, options, err);
    if (status != GANDER_OK) {
        gander_scheduler_free(s);
        return status;
    }
    publish(s);
    *out = s;
    return GANDER_OK;
}

Job *take_job(JobList *list, size_t index)
{
    Job *job = list->items[index];
    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof(Job *));
    return job;
}

gander_status enqueue(gander_scheduler *s, Job *job, gander_error *err)
{
    JobList *list = job->request.when_idle ? &s->idle : &s->jobs;
    if (list == &s->jobs && list->count >= s->options.max_running + s->options.max_waiting)
        return FAIL(err, GANDER_ERROR_BUSY, "the queue is full, with %zu requests; try again later",
                    list->count);
    if (!RESERVE(list->items, list->capacity, list->count + 1))
        return FAIL_MEMORY(err);
    if (list == &s->idle && list->count == MOST_IDLE)
        job_free(take_job(list, 0));
    size_t at = list->count++;
    for (; at > 0 && list->items[at - 1]->id > job->id; at--) /* An idle job may come back. */
        list->items[at] = list->items[at - 1];
    list->items[at] = job;
    pthread_cond_signal(&s->has_work);
    return GANDER_OK;
}

gander_status gander_scheduler_submit(gander_scheduler *s, const gander_request *request,
                                      uint64_t *id, gander_error *err)
{
    Job *job;
    TRY(gander_model_check_devices(s->model, err));
    TRY(gander_model_check_files(s->model, err));
    TRY(job_create(s->model, request, &job, err));
    pthread_mutex_lock(&s->lock);
    job->id = ++s->last_id;
    if (id)
        *id = job->id;
    gander_status status = enqueue(s, job, err);
    pthread_mutex_unlock(&s->lock);
    if (status != GANDER_OK)
        job_free(job);
    return status;
}

void gander_scheduler_cancel(gander_scheduler *s, uint64_t id)
{
    pthread_mutex_lock(&s->lock);
    for (size_t i = 0; i < s->jobs.count; i++)
        if (s->jobs.items[i]->id == id)
            atomic_store(&s->jobs.items[i]->cancelled, true);
    pthread_mutex_unlock(&s->lock);
}

void gander_scheduler_wait(gander_scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    while (!s->woken && !s->jobs.count && !s->idle.count && !s->published.idle_jobs)
        pthread_cond_wait(&s->has_work, &s->lock);
    s->woken = false;
    pthread_mutex_unlock(&s->lock);
}

void gander_scheduler_wake(gander_scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    s->woken = true;
    pthread_cond_signal(&s->has_work);
    pthread_mutex_unlock(&s->lock);
}

void gander_scheduler_describe(gander_scheduler *s, gander_scheduler_stats *stats)
{
    pthread_mutex_lock(&s->lock);
    gander_scheduler_stats now = s->published;
    now.running = s->n_admitted;
    now.waiting = s->jobs.count - s->n_admitted;
    now.idle_jobs += s->idle.count;
    pthread_mutex_unlock(&s->lock);
    if (s->cache.folder)
        folder_count(s->cache.folder, &now.unwritten_files, &now.failed_writes);
    options_write(stats, &now, sizeof now);
}

void gander_scheduler_free(gander_scheduler *s)
{
    if (!s)
        return;
    cancel_all(s);
    cache_close(&s->cache);
    gander_state_free(s->origin);
    pthread_cond_destroy(&s->has_work);
    pthread_mutex_destroy(&s->lock);
    pages_free(s->logits, logit_bytes(s));
    free(s->jobs.items);
    free(s->idle.items);
    free(s->running);
    free(s->inputs);
    free(s->draws);
    free(s->shares);
    free(s);
}
