/* Context shift: dropping the oldest tokens, after the first few, from a full KV cache. Later
 * entries move up, and their keys turn back by as many positions. Recurrent state keeps what it has
 * seen. */
#include "runtime/state.h"

#include <math.h>

static size_t pairs_of(const Cache *cache)
{
    return cache->frequencies ? cache->frequencies->columns : 0;
}

size_t shift_scratch_floats(const gander_model *model)
{
    const Plan *plan = &model->plan;
    size_t widest = 0;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        widest = max_size(widest, 2 * pairs_of(cache) +
                                      cache->heads * (cache->key_size + cache->value_size));
    return widest;
}

static void rotate(float *head, const float *cosines, const float *sines, size_t pairs)
{
    for (size_t i = 0; i < pairs; i++) {
        float a = head[i], b = head[pairs + i];
        head[i] = a * cosines[i] - b * sines[i];
        head[pairs + i] = b * cosines[i] + a * sines[i];
    }
}

gander_status state_shift(gander_state *state, float *scratch, gander_error *err)
{
    const gander_model *model = state->model;
    const Device *device = &model->device;
    size_t keep = state_kept(state), length = state_cached(state);
    size_t drop = max_size((length - keep) / 2, 1);
    TRY(state_fetch_pages(state, keep, length, err));
    state_pages_changed(state, keep, length);
    for (size_t c = 0; c < model->plan.n_caches; c++) {
        const Cache *cache = &model->plan.caches[c];
        size_t pairs = pairs_of(cache);
        float *cosines = scratch, *sines = cosines + pairs, *keys = sines + pairs;
        for (size_t i = 0; i < pairs; i++) { /* YaRN's amplitude is already in the keys. */
            double angle = (double)drop * ((const float *)cache->frequencies->data)[i];
            cosines[i] = (float)cos(angle);
            sines[i] = (float)-sin(angle);
        }
        float *values = keys + cache->heads * cache->key_size;
        for (size_t to = keep, from = keep + drop; from < length; to++, from++) {
            device->backend->read_entry(device, cache, state_page(state, cache, from),
                                        from % PAGE_TOKENS, keys, values);
            /* A latent cache keeps its rotated key where the others keep values. */
            for (size_t head = 0; head < cache->heads; head++)
                rotate(cache->latent ? values : keys + head * cache->key_size, cosines, sines,
                       pairs);
            device->backend->write_entry(device, cache, state_page(state, cache, to),
                                         to % PAGE_TOKENS, keys, values);
        }
    }
    state->dropped += drop;
    state->shifted_at = state->position;
    return GANDER_OK;
}
