/* One budget for all states: the running jobs take what they need, and the cache has the rest. */
#include "base/machine.h"
#include "schedule/scheduler.h"

enum { SAMPLER_BYTES_PER_LOGIT = 24 };

uint64_t budget_default(void)
{
    return min_size(usable_memory() / 4, (size_t)8 << 30);
}

/* An eighth is left for working memory, and for the program's own. */
static uint64_t state_budget(const gander_scheduler *s)
{
    return s->options.memory - s->options.memory / 8;
}

/* With the pages that the rest of its prompt will take. */
static uint64_t job_bytes(const gander_model *model, const Job *job)
{
    const gander_model_info *info = &model->info;
    size_t unfed = job->tokens.count - (job->state ? job_fed(job) : 0);
    uint64_t own = job->state ? state_own_bytes(job->state) + state_uncounted_bytes(job->state)
                              : state_own_bytes(&(gander_state){model});
    return own + SAMPLER_BYTES_PER_LOGIT * info->vocabulary +
           (min_size(unfed, info->context) + PAGE_TOKENS) * info->cache_bytes_per_token;
}

uint64_t running_bytes(const gander_scheduler *s)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < s->n_running + s->n_paused; i++)
        if (s->running[i]->state) /* One that waits may yet find its pages in the cache. */
            bytes += job_bytes(s->model, s->running[i]);
    return bytes;
}

bool budget_admits(const gander_scheduler *s, const Job *job)
{
    uint64_t bytes = job_bytes(s->model, job);
    for (size_t i = 0; i < s->n_running; i++)
        bytes += job_bytes(s->model, s->running[i]);
    return s->n_running == 0 || bytes <= state_budget(s);
}

PrefixCache *fit_cache(gander_scheduler *s)
{
    uint64_t running = running_bytes(s);
    s->cache.room = running < state_budget(s) ? state_budget(s) - running : 0;
    cache_make_room(&s->cache, 0);
    return &s->cache;
}
