#include "schedule/running.h"

#include "base/machine.h"

enum { SAMPLER_BYTES_PER_LOGIT = 24, SNAPSHOTS_PER_SEQUENCE = 6, LEAST_CACHE_BYTES = 128 << 20 };

uint64_t default_budget(void)
{
    return min_size(usable_memory() / 4, (size_t)8 << 30);
}

/* An eighth of the budget is left for working memory, and for the program's own. */
static uint64_t state_budget(const Running *running)
{
    return running->options->memory - running->options->memory / 8;
}

/* This includes the pages that the rest of the prompt will take. A state that the caller lends is
 * not counted, and so is read only by a step that feeds it. */
static uint64_t request_bytes(const gander_model *model, const Request *r)
{
    const gander_model_info *info = &model->info;
    uint64_t sampler = SAMPLER_BYTES_PER_LOGIT * info->vocabulary;
    if (r->given.state)
        return sampler;
    uint64_t own = r->state ? state_own_bytes(r->state) + state_uncounted_bytes(r->state)
                            : state_own_bytes(&(gander_state){model});
    size_t unfed = min_size(r->tokens.count - r->n_fed, info->context);
    return sampler + own + (unfed + PAGE_TOKENS) * info->cache_bytes_per_token;
}

uint64_t running_bytes(const Running *running)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < running->count + running->n_paused; i++)
        if (running->requests[i]->state) /* One that waits may yet find its pages in the cache. */
            bytes += request_bytes(running->model, running->requests[i]);
    return bytes;
}

bool running_has_room(const Running *running, const Request *newcomer)
{
    uint64_t bytes = request_bytes(running->model, newcomer);
    for (size_t i = 0; i < running->count; i++)
        bytes += request_bytes(running->model, running->requests[i]);
    return running->count == 0 || bytes <= state_budget(running);
}

static uint64_t cache_limit(const Running *running)
{
    const gander_model_info *info = &running->model->info;
    uint64_t snapshot = info->state_bytes + info->vocabulary * sizeof(float);
    uint64_t pages = min_size(running->longest, info->context) * info->cache_bytes_per_token;
    size_t count = min_size(running->options->cached_sequences, UINT16_MAX);
    return count ? LEAST_CACHE_BYTES + count * (SNAPSHOTS_PER_SEQUENCE * snapshot + pages)
                 : UINT64_MAX;
}

PrefixCache *running_fit_cache(Running *running)
{
    uint64_t used = running_bytes(running), budget = state_budget(running);
    running->cache.room = min_size(used < budget ? budget - used : 0, cache_limit(running));
    cache_make_room(&running->cache, 0);
    return &running->cache;
}

/* A page leaves only if all of its holders are counted as the cache's. So the requests are counted
 * too for the moment, which lets the pages go that only they and the cache share. */
void running_leave_devices(Running *running, size_t first)
{
    Request **begin = running->requests + first;
    Request **end = running->requests + running->count + running->n_paused;
    for (Request **r = begin; r < end; r++)
        if ((*r)->state)
            state_count_pages((*r)->state);
    cache_leave_devices(&running->cache);
    for (Request **r = begin; r < end; r++)
        if ((*r)->state)
            state_leave_devices((*r)->state, NULL); /* What cannot leave stays, and is valid. */
    for (Request **r = begin; r < end; r++)
        if ((*r)->state)
            state_uncount_pages((*r)->state);
}
