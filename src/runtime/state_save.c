/* Writing a state in one pass, to a file or to memory, with a page of the cache in hand at most. */
#include "runtime/state_format.h"

#include "format/safetensors_save.h"
#include "quant/half.h"

#include <inttypes.h>
#include <string.h>

enum {
    METADATA_BYTES = 320, /* At most; and each tensor's entry in the header: */
    ENTRY_BYTES = 160,
    PIECE_BYTES = 1 << 18, /* Hashed, and then written while the CPU's cache still has it. */
};

typedef struct Writer {
    const gander_state *state;
    OutputFile *file; /* Or else: */
    uint8_t *memory;
    size_t written;
    XXH3_state_t *hash;
    Tensor *tensors; /* In the file's order. The caches and the checksum have no data. */
    size_t n_tensors;
    Arena arena;
} Writer;

/* F32 holds the 8-bit cache's values exactly, and they quantise to the same codes again. */
static DataType stored_cache_type(const gander_model *model)
{
    return model->device.cache_type == TYPE_F16 ? TYPE_F16 : TYPE_F32;
}

static size_t most_tensors(const Plan *plan)
{
    return plan->n_slot_tensors + plan->n_caches + 4; /* Tokens, logits, note and checksum. */
}

uint64_t state_file_bytes(const gander_state *state)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    uint64_t bytes = METADATA_BYTES + ENTRY_BYTES * most_tensors(plan) + model->info.state_bytes +
                     state->position * sizeof *state->tokens +
                     (state->note ? strlen(state->note) : 0) +
                     (state_has_logits(state) ? model->info.vocabulary * sizeof *state->logits : 0);
    TensorName name;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        bytes += state_cache(cache, stored_cache_type(model), state_cached(state), &name).size;
    return bytes;
}

static void add_tensor(Writer *w, Tensor tensor, const void *data)
{
    tensor.data = data;
    w->tensors[w->n_tensors++] = tensor;
}

static gander_status list_tensors(Writer *w, gander_error *err)
{
    const gander_state *state = w->state;
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    TensorName *names = arena_alloc(&w->arena, plan->n_caches + 1, sizeof *names);
    w->tensors = arena_alloc(&w->arena, most_tensors(plan), sizeof *w->tensors);
    if (!names || !w->tensors)
        return FAIL_MEMORY(err);
    add_tensor(w, state_vector(TOKENS_NAME, TYPE_I32, state->position), state->tokens);
    if (state_has_logits(state))
        add_tensor(w, state_vector(LOGITS_NAME, TYPE_F32, model->info.vocabulary), state->logits);
    for (size_t i = 0; i < plan->n_slot_tensors; i++)
        add_tensor(w, state_recurrent(&plan->slot_tensors[i]),
                   state->slot + plan->slot_tensors[i].offset);
    DataType type = stored_cache_type(model);
    for (size_t i = 0; i < plan->n_caches; i++)
        add_tensor(w, state_cache(&plan->caches[i], type, state_cached(state), &names[i]), NULL);
    if (state->note)
        add_tensor(w, state_vector(NOTE_NAME, TYPE_U8, strlen(state->note)), state->note);
    add_tensor(w, state_vector(CHECKSUM_NAME, TYPE_U8, CHECKSUM_BYTES), NULL);
    return GANDER_OK;
}

static gander_status put(Writer *w, const void *bytes, size_t size, gander_error *err)
{
    for (size_t at = 0; at < size; at += PIECE_BYTES) {
        const uint8_t *piece = (const uint8_t *)bytes + at;
        size_t length = min_size(PIECE_BYTES, size - at);
        XXH3_64bits_update(w->hash, piece, length);
        if (w->file)
            TRY(output_write(w->file, piece, length, err));
        else
            memcpy(w->memory + w->written, piece, length);
        w->written += length;
    }
    return GANDER_OK;
}

static gander_status put_header(Writer *w, gander_error *err)
{
    const gander_state *state = w->state;
    uint64_t fingerprint;
    TRY(gander_model_fingerprint(state->model, &fingerprint, err));
    char metadata[METADATA_BYTES];
    snprintf(metadata, sizeof metadata,
             "{\"format\":\"" STATE_FORMAT "\",\"version\":\"%d\",\"architecture\":\"%s\","
             "\"fingerprint\":\"%016" PRIx64 "\",\"dropped\":\"%zu\",\"shifted_at\":\"%zu\","
             "\"keep\":\"%zu\"}",
             STATE_VERSION, state->model->info.architecture, fingerprint, state->dropped,
             state->shifted_at, state->keep);
    char *header = safetensors_header(w->tensors, w->n_tensors, metadata);
    if (!header)
        return FAIL_MEMORY(err);
    uint64_t length = strlen(header);
    gander_status status = put(w, &length, sizeof length, err);
    if (status == GANDER_OK)
        status = put(w, header, length, err);
    free(header);
    return status;
}

/* Such a file would not load, and must not take the place of one that does. */
static gander_status check_worth_saving(const Tensor *tensor, const float *values, size_t count,
                                        gander_error *err)
{
    if (!all_finite(values, count))
        return FAIL(
            err, GANDER_ERROR_NOT_FINITE,
            "the state is not saved, since its tensor %s holds an infinity or a NaN; check the "
            "weights and any edits, or try --precision exact",
            tensor->name);
    return GANDER_OK;
}

static gander_status put_cache(Writer *w, const Cache *cache, const Tensor *tensor,
                               gander_error *err)
{
    const Device *device = &w->state->model->device;
    size_t n_entries = tensor->shape[0], width = tensor->shape[1];
    size_t row_bytes = type_bytes(tensor->type, width);
    float *entry = mem_alloc(1 + PAGE_TOKENS, width * sizeof *entry);
    if (!entry)
        return FAIL_MEMORY(err);
    uint8_t *rows = (uint8_t *)(entry + width);
    gander_status status = GANDER_OK;
    for (size_t first = 0; first < n_entries && status == GANDER_OK; first += PAGE_TOKENS) {
        size_t count = min_size(PAGE_TOKENS, n_entries - first);
        for (size_t i = 0; i < count && status == GANDER_OK; i++) {
            device->backend->read_entry(device, cache, state_page(w->state, cache, first), i, entry,
                                        entry + cache->heads * cache->key_size);
            status = check_worth_saving(tensor, entry, width, err);
            type_info(tensor->type)->encode(rows + i * row_bytes, entry, width);
        }
        if (status == GANDER_OK)
            status = put(w, rows, count * row_bytes, err);
    }
    free(entry);
    return status;
}

static gander_status put_all(Writer *w, gander_error *err)
{
    TRY(list_tensors(w, err));
    XXH3_64bits_reset(w->hash);
    TRY(put_header(w, err));
    const Plan *plan = &w->state->model->plan;
    const char *note = w->state->note;
    const Tensor *caches = w->tensors + w->n_tensors - 1 - !!note - plan->n_caches;
    for (const Tensor *tensor = w->tensors; tensor < caches; tensor++) {
        if (tensor->type == TYPE_F32)
            TRY(check_worth_saving(tensor, (const float *)tensor->data, tensor->n_values, err));
        TRY(put(w, tensor->data, tensor->size, err));
    }
    for (size_t i = 0; i < plan->n_caches; i++)
        TRY(put_cache(w, &plan->caches[i], &caches[i], err));
    if (note)
        TRY(put(w, note, strlen(note), err));
    XXH64_canonical_t checksum;
    XXH64_canonicalFromHash(&checksum, XXH3_64bits_digest(w->hash));
    return put(w, &checksum, sizeof checksum, err);
}

static gander_status write_state(Writer *w, gander_error *err)
{
    TRY(state_check_valid(w->state, err));
    TRY(state_fetch(w->state, err));
    w->hash = XXH3_createState();
    gander_status status = w->hash ? put_all(w, err) : FAIL_MEMORY(err);
    XXH3_freeState(w->hash);
    arena_free(&w->arena);
    return status;
}

gander_status gander_state_save(const gander_state *state, const char *path, gander_error *err)
{
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the state file has no name; give a path");
    TRY(gander_model_check_output(state->model, path, err));
    OutputFile file;
    TRY(output_open(&file, path, err));
    return output_close(&file, write_state(&(Writer){state, &file}, err), err);
}

gander_status gander_state_save_buffer(const gander_state *state, void **bytes, size_t *size,
                                       gander_error *err)
{
    Writer w = {state, .memory = mem_alloc(state_file_bytes(state), 1)};
    gander_status status = w.memory ? write_state(&w, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK)
        free(w.memory);
    *bytes = status == GANDER_OK ? w.memory : NULL;
    *size = status == GANDER_OK ? w.written : 0;
    return status;
}
