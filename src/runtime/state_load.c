/* Reading a state. It is built apart, and takes the place of the caller's only once it is whole. */
#include "runtime/state_format.h"

#include <string.h>

static gander_status check_checksum(const Checkpoint *file, const Mapping *bytes, gander_error *err)
{
    const Tensor *stored = checkpoint_tensor(file, CHECKSUM_NAME);
    if (!stored || !stored->data || stored->size != CHECKSUM_BYTES ||
        stored->data + stored->size != bytes->data + bytes->size)
        return FAIL_STATE(err, "it does not end with its checksum");
    XXH64_canonical_t found;
    XXH64_canonicalFromHash(&found, XXH3_64bits(bytes->data, bytes->size - CHECKSUM_BYTES));
    if (memcmp(&found, stored->data, CHECKSUM_BYTES) != 0)
        return FAIL_STATE(err, "its checksum does not match");
    return GANDER_OK;
}

/* Finds the tensor of that name and shape. Only a cache may be in F16. */
static gander_status find_tensor(const Checkpoint *file, Tensor wanted, const Tensor **out,
                                 gander_error *err)
{
    const Tensor *found = *out = checkpoint_tensor(file, wanted.name);
    if (!found)
        return FAIL_STATE(err, "tensor %s is missing", wanted.name);
    if ((found->type != TYPE_F32 && found->type != wanted.type) || found->rank != wanted.rank ||
        memcmp(found->shape, wanted.shape, wanted.rank * sizeof *wanted.shape) != 0)
        return FAIL_STATE(err, "tensor %s has the wrong type or shape", wanted.name);
    return GANDER_OK;
}

static gander_status read_floats(const Checkpoint *file, Tensor wanted, float *out,
                                 gander_error *err)
{
    const Tensor *tensor;
    TRY(find_tensor(file, wanted, &tensor, err));
    memcpy(out, tensor->data, tensor->size);
    checkpoint_release(file, tensor->data, tensor->size);
    return check_finite(out, tensor->n_values, tensor->name, err);
}

static gander_status find_cache(const Checkpoint *file, const Cache *cache, size_t n_entries,
                                const Tensor **out, gander_error *err)
{
    TensorName name;
    return find_tensor(file, state_cache(cache, TYPE_F16, n_entries, &name), out, err);
}

static gander_status read_cache(gander_state *state, const Checkpoint *file, const Cache *cache,
                                gander_error *err)
{
    const Tensor *tensor;
    TRY(find_cache(file, cache, state_cached(state), &tensor, err));
    const Device *device = &state->model->device;
    size_t width = tensor->shape[1], row_bytes = type_bytes(tensor->type, width);
    float *entry = mem_alloc(width, sizeof *entry);
    gander_status status = entry ? GANDER_OK : FAIL_MEMORY(err);
    for (size_t i = 0; i < state_cached(state) && status == GANDER_OK; i++) {
        type_info(tensor->type)->decode(entry, tensor->data + i * row_bytes, width);
        status = check_finite(entry, width, tensor->name, err);
        device->backend->write_entry(device, cache, state_page(state, cache, i), i % PAGE_TOKENS,
                                     entry, entry + cache->heads * cache->key_size);
    }
    free(entry);
    checkpoint_release(file, tensor->data, tensor->size);
    return status;
}

static gander_status take_tokens(gander_state *state, const Checkpoint *file, const StateSummary *s,
                                 gander_error *err)
{
    /* A few bytes of tokens must not claim pages that the file has nothing to fill with. */
    const Plan *plan = &state->model->plan;
    const Tensor *unused;
    for (size_t i = 0; i < plan->n_caches; i++)
        TRY(find_cache(file, &plan->caches[i], s->position - s->dropped, &unused, err));
    TRY(state_reserve(state, s->position - s->dropped, err));
    if (!RESERVE(state->tokens, state->token_capacity, s->position))
        return FAIL_MEMORY(err);
    memcpy(state->tokens, s->tokens, s->position * sizeof *s->tokens);
    state->position = s->position;
    state->dropped = s->dropped;
    state->shifted_at = s->shifted_at;
    state->keep = s->keep;
    state->has_logits = s->has_logits;
    return GANDER_OK;
}

static gander_status read_state_file(gander_state *state, const Checkpoint *file,
                                     const Mapping *bytes, gander_error *err)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    TRY(state_check_version(file, err));
    TRY(check_checksum(file, bytes, err));
    StateSummary summary;
    TRY(state_read_summary(model, file, &summary, err));
    gander_status status = take_tokens(state, file, &summary, err);
    free(summary.tokens);
    TRY(status);
    if (state->has_logits)
        TRY(read_floats(file, state_vector(LOGITS_NAME, TYPE_F32, model->info.vocabulary),
                        state->logits, err));
    for (size_t i = 0; i < plan->n_slot_tensors; i++)
        TRY(read_floats(file, state_recurrent(&plan->slot_tensors[i]),
                        state->slot + plan->slot_tensors[i].offset, err));
    for (size_t i = 0; i < plan->n_caches; i++)
        TRY(read_cache(state, file, &plan->caches[i], err));
    const Tensor *note = checkpoint_tensor(file, NOTE_NAME);
    if (note && !(state->note = strndup((const char *)note->data, note->size)))
        return FAIL_MEMORY(err);
    return GANDER_OK;
}

/* Takes over `bytes`. `path` is NULL if they come from no file. */
static gander_status load(gander_state *state, Mapping bytes, const char *path,
                          gander_orientation orientation, gander_error *err)
{
    const char *name = path ? path : "the given state";
    Checkpoint *file;
    TRY(state_file_open(bytes, name, &file, err));
    gander_state *loaded;
    gander_status status = gander_state_create(state->model, &loaded, err);
    if (status == GANDER_OK)
        status = !is_state_file(file) && is_tuning_file(file)
                     ? read_tuning_file(loaded, file, path, orientation, err)
                     : read_state_file(loaded, file, &bytes, err);
    if (file_has_changed(&bytes))
        status = FAIL(err, GANDER_ERROR_IO, "it changed while it was read; try again");
    if (status == GANDER_OK) {
        block_changed(&state->model->device, loaded->slot, false);
        state_pages_changed(loaded, 0, state_cached(loaded));
        gander_state old = *state;
        *state = *loaded;
        *loaded = old;
    }
    gander_state_free(loaded);
    checkpoint_close(file);
    return error_at(err, status, name);
}

gander_status gander_state_load(gander_state *state, const char *path, gander_error *err)
{
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the state file has no name; give a path");
    Mapping bytes;
    TRY(file_map(path, &bytes, err));
    return load(state, bytes, path, GANDER_ORIENTATION_UNKNOWN, err);
}

gander_status gander_state_load_buffer(gander_state *state, const void *bytes, size_t size,
                                       gander_error *err)
{
    return gander_state_load_oriented(state, bytes, size, GANDER_ORIENTATION_UNKNOWN, err);
}

gander_status gander_state_load_oriented(gander_state *state, const void *bytes, size_t size,
                                         gander_orientation orientation, gander_error *err)
{
    if ((unsigned)orientation > GANDER_ORIENTATION_KEY_VALUE)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`orientation` is none of GANDER_ORIENTATION_*");
    return load(state, (Mapping){bytes, bytes ? size : 0}, NULL, orientation, err);
}
