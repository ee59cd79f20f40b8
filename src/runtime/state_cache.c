/* A state's KV cache, by name. Each cache has two halves: its keys and its values. */
#include "runtime/state_format.h"

#include <string.h>

size_t gander_state_cache_count(const gander_state *state)
{
    return 2 * state->model->plan.n_caches;
}

static gander_tensor describe(const gander_state *state, size_t index)
{
    const Cache *cache = &state->model->plan.caches[index / 2];
    size_t size = index % 2 ? cache->value_size : cache->key_size;
    return (gander_tensor){
        cache->names[index % 2], GANDER_F32, 3, {state_cached(state), cache->heads, size}};
}

gander_status gander_state_cache(const gander_state *state, size_t index, gander_tensor *out,
                                 gander_error *err)
{
    if (index >= gander_state_cache_count(state))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no cache tensor %zu: this model has %zu", index,
                    gander_state_cache_count(state));
    *out = describe(state, index);
    return GANDER_OK;
}

static gander_status find_rows(const gander_state *state, const char *name, size_t first_row,
                               size_t n_rows, size_t *index, gander_error *err)
{
    size_t count = gander_state_cache_count(state), rows = state_cached(state);
    TRY(state_check_valid(state, err));
    name = name ? name : "";
    if (!count)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no cache tensor \"%s\": this model has no attention layers", name);
    for (*index = 0; strcmp(name, describe(state, *index).name) != 0;)
        if (++*index == count)
            return FAIL(err, GANDER_ERROR_NOT_FOUND,
                        "no cache tensor \"%s\": this model has %s to %s", name,
                        describe(state, 0).name, describe(state, count - 1).name);
    if (first_row > rows || n_rows > rows - first_row)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s has %zu rows, so not %zu from row %zu on", name,
                    rows, n_rows, first_row);
    return GANDER_OK;
}

/* Copies rows to `out`, or else from `in`. */
static gander_status transfer(const gander_state *state, size_t index, size_t first_row,
                              size_t n_rows, float *out, const float *in, gander_error *err)
{
    const Device *device = &state->model->device;
    const Cache *cache = &state->model->plan.caches[index / 2];
    size_t n_keys = cache->heads * cache->key_size, n_values = cache->heads * cache->value_size;
    TRY(state_fetch_pages(state, first_row, first_row + n_rows, err));
    float *keys = mem_alloc(n_keys + n_values, sizeof *keys);
    if (!keys)
        return FAIL_MEMORY(err);
    float *values = keys + n_keys, *half = index % 2 ? values : keys;
    size_t width = index % 2 ? n_values : n_keys;
    for (size_t i = 0, row = first_row; i < n_rows; i++, row++) {
        uint8_t *page = state_page(state, cache, row);
        device->backend->read_entry(device, cache, page, row % PAGE_TOKENS, keys, values);
        if (out) {
            memcpy(out + i * width, half, width * sizeof *half);
        } else {
            memcpy(half, in + i * width, width * sizeof *half);
            device->backend->write_entry(device, cache, page, row % PAGE_TOKENS, keys, values);
        }
    }
    free(keys);
    return GANDER_OK;
}

gander_status gander_state_cache_read(const gander_state *state, const char *name, size_t first_row,
                                      size_t n_rows, float *values, gander_error *err)
{
    size_t index;
    TRY(find_rows(state, name, first_row, n_rows, &index, err));
    if (!values)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the rows of %s need somewhere to go", name);
    return transfer(state, index, first_row, n_rows, values, NULL, err);
}

gander_status gander_state_cache_write(gander_state *state, const char *name, size_t first_row,
                                       size_t n_rows, const float *values, gander_error *err)
{
    size_t index;
    TRY(find_rows(state, name, first_row, n_rows, &index, err));
    if (!values)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "there are no values for the rows of %s", name);
    gander_tensor tensor = describe(state, index);
    /* Attention multiplies the rest of a page by 0, so these would reach earlier tokens too. */
    if (check_finite(values, n_rows * tensor.shape[1] * tensor.shape[2], name, NULL))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the rows for %s hold an infinity or a NaN", name);
    TRY(state_unshare(state, err));
    TRY(transfer(state, index, first_row, n_rows, NULL, values, err));
    state_pages_changed(state, first_row, first_row + n_rows);
    state->cache_edited |= n_rows > 0;
    if (n_rows > 0 && first_row + state->dropped < state->mark.position)
        state->mark.has_logits = false; /* They too were computed from the old rows. */
    return GANDER_OK;
}

static bool last_entry_is_finite(const gander_state *state, const Cache *cache)
{
    const Device *device = &state->model->device;
    size_t last = state_cached(state) - 1, n_keys = cache->heads * cache->key_size;
    size_t width = n_keys + cache->heads * cache->value_size;
    float *entry = mem_alloc(width, sizeof *entry);
    if (entry)
        device->backend->read_entry(device, cache, state_page(state, cache, last),
                                    last % PAGE_TOKENS, entry, entry + n_keys);
    bool is_finite = entry && all_finite(entry, width);
    free(entry);
    return is_finite;
}

bool state_is_finite(const gander_state *state)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    for (size_t i = 0; state_cached(state) && i < plan->n_caches; i++)
        if (!last_entry_is_finite(state, &plan->caches[i]))
            return false;
    return all_finite(state->slot, plan->slot_floats) &&
           (!state->has_logits || all_finite(state->logits, model->info.vocabulary));
}
