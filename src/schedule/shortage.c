/* Finding memory for a step that has run out of it. */
#include "schedule/scheduler.h"

uint64_t device_refusals(const gander_scheduler *s)
{
    gander_counts counts = {sizeof counts};
    gander_model_counts(s->model, &counts);
    return counts.refusals;
}

/* The jobs count as the cache's meanwhile, so that pages which only they and it share go too. */
void leave_devices(gander_scheduler *s, size_t first)
{
    Job **jobs = s->running + first, **end = s->running + s->n_running + s->n_paused;
    for (Job **job = jobs; job < end; job++)
        if ((*job)->state)
            state_count_pages((*job)->state);
    cache_leave_devices(&s->cache);
    for (Job **job = jobs; job < end; job++)
        if ((*job)->state)
            state_leave_devices((*job)->state, NULL); /* What cannot leave stays, and is valid. */
    for (Job **job = jobs; job < end; job++)
        if ((*job)->state)
            state_uncount_pages((*job)->state);
}

void fail_inputs(gander_scheduler *s, size_t first, const gander_error *err)
{
    while (s->n_inputs > first) {
        Job *job = s->shares[--s->n_inputs].job;
        job->error = *err;
        job_check(job, err->status);
    }
}

/* When the system has less memory than the budget, the cache goes first, and then the last job. */
void make_host_room(gander_scheduler *s, const gander_error *err)
{
    if (s->cache.n_states) {
        s->cache.room = 0;
        cache_make_room(&s->cache, 0);
        return;
    }
    Job *last = s->shares[s->n_inputs - 1].job;
    fail_inputs(s, s->n_inputs - 1, err);
    gander_state_free(last->state); /* Now, or the others would find no more room than before. */
    last->state = NULL;
}
