/* Which jobs run, and how they end. */
#include "schedule/scheduler.h"

/* Gives the job's state to the cache, and a copy to the listener if it asked. */
static gander_state *part_with_state(gander_scheduler *s, Job *job)
{
    gander_state *state = job->state, *wanted = NULL;
    bool is_wanted = state && job->request.keep_state &&
                     job->usage.read_tokens == job->usage.prompt_tokens &&
                     (!job->error.status || job->error.status == GANDER_ERROR_CANCELLED);
    job->state = NULL;
    if (is_wanted && !job->uses_cache && !state->invalid) {
        gander_state_unmark(state);
        return state;
    }
    if (!state || !job->uses_cache) {
        gander_state_free(state);
        return NULL;
    }
    if (is_wanted)
        gander_state_fork(state, &wanted, &job->error);
    state->mark.is_set &= job->reply.piece.finish == GANDER_FINISH_STOP;
    cache_adopt(fit_cache(s), job->salt, state);
    if (job->request.when_idle && !job->error.status)
        cache_touch(&s->cache, job->salt, job->tokens.ids, job->tokens.count);
    return wanted;
}

/* The job has left the lists. */
static void end_job(gander_scheduler *s, Job *job)
{
    gander_event event = {GANDER_EVENT_END, &job->usage, .state = part_with_state(s, job)};
    event.error = job->error.status ? &job->error : NULL;
    s->totals.requests += !job->request.when_idle;
    publish(s); /* So that a client that has its reply finds it counted. */
    if (job->request.listener)
        job->request.listener(job->request.user, &event);
    else
        gander_state_free(event.state);
    job_free(job);
}

/* Takes a job off the lists that is done, or that was cancelled while it waited. */
static Job *take_ended(gander_scheduler *s)
{
    Job *ended = NULL;
    pthread_mutex_lock(&s->lock);
    for (size_t i = 0; !ended && i < s->jobs.count; i++) {
        if (s->jobs.items[i]->phase == PHASE_WAITING || i >= s->n_admitted)
            job_heed_cancellation(s->jobs.items[i]);
        if (s->jobs.items[i]->phase != PHASE_DONE)
            continue;
        ended = take_job(&s->jobs, i);
        if (i < s->n_admitted)
            s->n_running = --s->n_admitted;
        else if (i < s->n_admitted + s->n_paused)
            s->n_paused--;
        else
            continue;
        memcpy(s->running, s->jobs.items, (s->n_running + s->n_paused) * sizeof(Job *));
        s->most_running = min_size(s->most_running + 1, s->options.max_running);
    }
    pthread_mutex_unlock(&s->lock);
    return ended;
}

static bool end_jobs(gander_scheduler *s)
{
    bool any = false;
    for (Job *job; (job = take_ended(s)); any = true)
        end_job(s, job);
    return any;
}

/* The idle job yields to a request, or to a newer idle job. The cache has what it computed. */
static void pause_idle_job(gander_scheduler *s)
{
    Job *job = s->idle_job;
    pthread_mutex_lock(&s->lock);
    bool yields =
        s->jobs.count || (s->idle.count && s->idle.items[s->idle.count - 1]->id > job->id);
    pthread_mutex_unlock(&s->lock);
    if (!yields)
        return;
    s->idle_job = NULL;
    s->n_running = 0;
    if (job->uses_cache)
        cache_adopt(fit_cache(s), job->salt, job->state);
    else
        gander_state_free(job->state);
    job->state = NULL;
    job->n_halts = 0;
    job_enter(job, PHASE_WAITING);
    pthread_mutex_lock(&s->lock);
    if (enqueue(s, job, NULL) != GANDER_OK)
        job_free(job);
    pthread_mutex_unlock(&s->lock);
}

void pause_newest_job(gander_scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    s->most_running = s->n_running = --s->n_admitted;
    pthread_mutex_unlock(&s->lock);
    s->n_paused++;
    leave_devices(s, s->n_running);
}

static void admit(gander_scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    while (s->n_admitted < min_size(s->jobs.count, s->most_running) &&
           (s->n_paused || budget_admits(s, s->jobs.items[s->n_admitted]))) {
        s->running[s->n_running++] = s->jobs.items[s->n_admitted++];
        if (s->n_paused)
            s->n_paused--;
    }
    for (size_t i = 0; s->n_admitted && i < s->idle.count; i++)
        s->idle.items[i]->overtaken = true;
    if (s->n_admitted == 0 && s->idle.count) {
        s->running[s->n_running++] = s->idle_job = take_job(&s->idle, s->idle.count - 1);
        s->published.idle_jobs = 1;
    }
    pthread_mutex_unlock(&s->lock);
}

bool gander_scheduler_step(gander_scheduler *s)
{
    if (s->idle_job)
        pause_idle_job(s);
    bool ended = !s->idle_job && end_jobs(s);
    if (!s->idle_job)
        admit(s);
    if (s->n_running == 0)
        return ended;
    step_jobs(s);
    Job *idle = s->idle_job;
    if (idle && idle->phase == PHASE_DONE) {
        s->idle_job = NULL;
        s->n_running = 0;
        end_job(s, idle);
    } else if (!idle) {
        end_jobs(s);
    }
    publish(s);
    return true;
}

void cancel_all(gander_scheduler *s)
{
    if (s->idle_job) {
        s->n_running = 0;
        job_check(s->idle_job, FAIL_CANCELLED(&s->idle_job->error));
        end_job(s, s->idle_job);
    }
    while (s->jobs.count) { /* A listener may submit more as its request ends. */
        for (size_t i = 0; i < s->jobs.count; i++) {
            s->jobs.items[i]->request.keep_state = false;
            job_check(s->jobs.items[i], FAIL_CANCELLED(&s->jobs.items[i]->error));
        }
        end_jobs(s);
    }
    while (s->idle.count)
        job_free(s->idle.items[--s->idle.count]);
}
