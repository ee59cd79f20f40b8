/* Saving and loading states. docs/state.md describes the format. */
#include "base/text.h"
#include "format/cursor.h"
#include "format/save.h"
#include "quant/half.h"
#include "runtime/source.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#define STATE_FORMAT "gander state"
#define SNAPSHOT_FORMAT "gander snapshot" /* These two are the prefix cache's: see StatePart. */
#define SEGMENT_FORMAT "gander segment"
#define TOKENS_NAME "tokens"
#define IMAGES_NAME "images"
#define LOGITS_NAME "logits"
#define NOTE_NAME "note"
#define CHECKSUM_NAME "checksum" /* The last tensor: a hash of every byte before it. */

enum { STATE_VERSION = 2, CHECKSUM_BYTES = sizeof(XXH64_canonical_t) };

#define FAIL_STATE(err, ...) \
    (error_set(err, GANDER_ERROR_FORMAT, __VA_ARGS__), advise_on_state(err), GANDER_ERROR_FORMAT)
#define FAIL_NOT_A_STATE(err)      \
    FAIL(err, GANDER_ERROR_FORMAT, \
         "this is neither a state that gander saved nor a tuned RWKV state")

typedef struct TensorName {
    char text[48];
} TensorName;

static void advise_on_state(gander_error *err)
{
    if (err)
        error_set(err, err->status,
                  "%s; this state is damaged, so use another copy or make it again", err->message);
}

static Tensor with_size(Tensor tensor)
{
    tensor.n_values = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        tensor.n_values *= tensor.shape[i];
    tensor.size = type_bytes(tensor.type, tensor.n_values);
    return tensor;
}

/* This and the next two describe a file's tensors, without their data. */
static Tensor vector_tensor(const char *name, DataType type, size_t length)
{
    return with_size((Tensor){name, type, 1, {length}});
}

static Tensor recurrent_tensor(const SlotTensor *recurrent)
{
    Tensor tensor = {recurrent->tensor.name, TYPE_F32, recurrent->tensor.rank};
    memcpy(tensor.shape, recurrent->tensor.shape, sizeof tensor.shape);
    return with_size(tensor);
}

/* An image's row in a file. */
typedef struct StoredImage {
    uint32_t position, rows, columns;
    uint8_t hash[GANDER_IMAGE_HASH_BYTES];
} StoredImage;

static Tensor images_tensor(size_t count)
{
    return with_size((Tensor){IMAGES_NAME, TYPE_I32, 2, {count, sizeof(StoredImage) / 4}});
}

/* The entries of a cache from `first` up to `end`. */
typedef struct Entries {
    size_t first, end;
} Entries;

static Entries entries_of_rows(const Cache *cache, size_t first_row, size_t end_row)
{
    return (Entries){entries_before(cache, first_row), entries_before(cache, end_row)};
}

/* What a file that begins at `first_row` holds of a cache with `n_cached` tokens. */
static Entries stored_entries(const Cache *cache, size_t first_row, size_t n_cached)
{
    return entries_of_rows(cache, cache->window ? window_start(cache, n_cached) : first_row,
                           n_cached);
}

static Tensor cache_tensor(const Cache *cache, DataType type, Entries entries, TensorName *name)
{
    snprintf(name->text, sizeof name->text, "%s.%zu",
             cache->group == SOURCE_GROUP ? "source"
             : cache->block_size          ? "block_keys"
                                          : "cache",
             cache->layer);
    return with_size(
        (Tensor){name->text, type, 2, {entries.end - entries.first, entry_floats(cache)}});
}

/* A hash of the windows that hide some of `n_cached` tokens, or 0 if none does. The fingerprint
 * may leave windows out, since shorter sequences do not depend on them. */
static size_t windows_in_force(const gander_model *model, size_t n_cached)
{
    size_t hash = 0;
    for (size_t i = 0; i < trunk_caches(model); i++) {
        const Cache *cache = &model->plan.caches[i];
        const uint64_t numbers[] = {cache->layer, cache->window};
        if (window_start(cache, n_cached))
            hash = XXH3_64bits_withSeed(numbers, sizeof numbers, hash);
    }
    return hash;
}

/* Fails unless all of the values are finite. `name` is that of the tensor they came from. */
static gander_status check_finite(const float *values, size_t count, const char *name,
                                  gander_error *err)
{
    if (!all_finite(values, count))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "tensor %s holds an infinity or a NaN; make the state again", name);
    return GANDER_OK;
}

/* ---- The header ----
 *
 * A file may come from anyone, so all that its header and tokens say is checked. */

#define METADATA "__metadata__."

enum { LONGEST_HEADER = 1 << 20 }; /* A model of a hundred layers needs 40 KiB. */

static gander_status check_container(const Mapping *bytes, gander_error *err)
{
    Container container;
    if (bytes->size == 0)
        return FAIL_STATE(err, "it is empty");
    if (!recognise_container(bytes, &container) || container == CONTAINER_GGUF)
        return FAIL_NOT_A_STATE(err);
    size_t length = cursor_unsigned(&(Cursor){bytes->data, bytes->size}, sizeof(uint64_t));
    if (container == CONTAINER_SAFETENSORS && length > LONGEST_HEADER)
        return FAIL_STATE(err, "its header claims %zu bytes", length);
    return GANDER_OK;
}

/* Takes over `bytes`, even if it fails. Its messages already begin with `name`. */
static gander_status state_file_open(Mapping bytes, const char *name, Checkpoint **out,
                                     gander_error *err)
{
    *out = NULL;
    gander_status status = error_at(err, check_container(&bytes, err), name);
    if (status != GANDER_OK) {
        file_unmap(&bytes);
        return status;
    }
    status = checkpoint_open_bytes(bytes, name, NULL, out, err);
    bool is_advised = err && (status == GANDER_ERROR_FORMAT || status == GANDER_ERROR_UNSUPPORTED);
    char *advice = is_advised ? strrchr(err->message, ';') : NULL;
    if (advice) { /* The message ends with the remedy for a model's files. */
        *advice = '\0';
        advise_on_state(err);
    }
    return status;
}

/* Empty if it is absent. */
static const char *metadata(const Checkpoint *file, const char *key)
{
    const Setting *setting = checkpoint_setting(file, key);
    return setting && setting->kind == SETTING_STRING ? setting->string : "";
}

static gander_status read_number(const Checkpoint *file, const char *key, size_t *out,
                                 gander_error *err)
{
    const char *text = metadata(file, key);
    bool sound = *text;
    for (*out = 0; sound && *text; text++)
        sound = *text >= '0' && *text <= '9' && !__builtin_mul_overflow(*out, 10, out) &&
                !__builtin_add_overflow(*out, *text - '0', out);
    return sound ? GANDER_OK : FAIL_STATE(err, "%s is not a whole number", key + strlen(METADATA));
}

static bool has_format(const Checkpoint *file, const char *format)
{
    return strcmp(metadata(file, METADATA "format"), format) == 0;
}

static bool is_part(const Checkpoint *file)
{
    return has_format(file, SNAPSHOT_FORMAT) || has_format(file, SEGMENT_FORMAT);
}

static bool is_state_file(const Checkpoint *file)
{
    return has_format(file, STATE_FORMAT) || is_part(file);
}

static gander_status state_check_version(const Checkpoint *file, gander_error *err)
{
    if (!is_state_file(file))
        return FAIL_NOT_A_STATE(err);
    size_t version;
    TRY(read_number(file, METADATA "version", &version, err));
    if (version > STATE_VERSION)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this state file is of version %zu, but gander " GANDER_VERSION
                    " reads up to version %d; upgrade gander",
                    version, STATE_VERSION);
    return version ? GANDER_OK : FAIL_STATE(err, "its version is 0");
}

static gander_status check_fingerprint(const gander_model *model, const Checkpoint *file,
                                       gander_error *err)
{
    const char *theirs = metadata(file, METADATA "fingerprint");
    bool is_own;
    TRY(gander_model_has_fingerprint(model, strtoull(theirs, NULL, 16), &is_own, err));
    if (is_own)
        return GANDER_OK;
    uint64_t own;
    TRY(gander_model_fingerprint(model, &own, err));
    return FAIL(err, GANDER_ERROR_ARGUMENT,
                "this state is from another model (%.32s with fingerprint %.16s, but this is %s "
                "with %016" PRIx64 "); load it with the weights that saved it",
                metadata(file, METADATA "architecture"), theirs, model->info.architecture, own);
}

static gander_status read_shifts(const gander_model *model, const Checkpoint *file, StateSummary *s,
                                 gander_error *err)
{
    TRY(read_number(file, METADATA "dropped", &s->dropped, err));
    TRY(read_number(file, METADATA "shifted_at", &s->shifted_at, err));
    TRY(read_number(file, METADATA "keep", &s->keep, err));
    s->turned_back = s->dropped;
    if (*metadata(file, METADATA "turned_back"))
        TRY(read_number(file, METADATA "turned_back", &s->turned_back, err));
    bool is_possible = has_encoder(model) && s->position
                           ? s->shifted_at && s->dropped == s->shifted_at - 1
                           : !s->shifted_at || (s->dropped && model->page_bytes);
    if (s->dropped > s->shifted_at || s->shifted_at > s->position || !is_possible)
        return FAIL_STATE(err, "no shift drops %zu tokens at position %zu of %zu", s->dropped,
                          s->shifted_at, s->position);
    if (model->info.context && s->position - s->dropped > model->info.context)
        return FAIL(err, GANDER_ERROR_CONTEXT,
                    "this state holds %zu tokens, but the context is %zu; raise --context",
                    s->position - s->dropped, model->info.context);
    return GANDER_OK;
}

static gander_status check_windows(const gander_model *model, const Checkpoint *file,
                                   const StateSummary *s, gander_error *err)
{
    size_t theirs = 0;
    if (*metadata(file, METADATA "windows"))
        TRY(read_number(file, METADATA "windows", &theirs, err));
    if (theirs != windows_in_force(model, s->position - s->dropped))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this state is from a model with other sliding windows; load it with the "
                    "settings that saved it");
    return GANDER_OK;
}

static gander_status read_first_row(const gander_model *model, const Checkpoint *file,
                                    StateSummary *s, gander_error *err)
{
    if (!is_part(file))
        return GANDER_OK;
    TRY(read_number(file, METADATA "first_row", &s->first_row, err));
    s->is_segment = has_format(file, SEGMENT_FORMAT);
    size_t n_rows = model->page_bytes ? s->position - s->dropped : 0;
    if (s->first_row > n_rows || (s->is_segment && s->first_row == n_rows))
        return FAIL_STATE(err, "it begins at row %zu of %zu", s->first_row, n_rows);
    return GANDER_OK;
}

static gander_status check_ids(const gander_model *model, const StateSummary *s, gander_error *err)
{
    for (size_t i = 0; i < s->position; i++)
        if (s->tokens[i] < 0 || (size_t)s->tokens[i] >= model->info.vocabulary)
            return FAIL_STATE(err, "token id %d is out of the model's range of 0 to %zu",
                              s->tokens[i], model->info.vocabulary - 1);
    return GANDER_OK;
}

static gander_status read_places(const Tensor *tensor, size_t n_tokens, gander_image_place *places,
                                 gander_error *err)
{
    for (size_t i = 0; i < tensor->shape[0]; i++) {
        StoredImage stored;
        memcpy(&stored, tensor->data + i * sizeof stored, sizeof stored);
        places[i] = (gander_image_place){stored.position, stored.rows, stored.columns};
        memcpy(places[i].hash, stored.hash, sizeof stored.hash);
        size_t size = places[i].rows * places[i].columns;
        if (size == 0 || size > GANDER_MAX_IMAGE_PIXELS || stored.position >= n_tokens ||
            (i > 0 && stored.position < place_end(&places[i - 1])))
            return FAIL_STATE(err, "its image %zu cannot lie at token %u", i + 1, stored.position);
    }
    return GANDER_OK;
}

static gander_status read_images(const Checkpoint *file, StateSummary *s, gander_error *err)
{
    const Tensor *tensor = checkpoint_tensor(file, IMAGES_NAME);
    if (!tensor)
        return GANDER_OK;
    if (tensor->type != TYPE_I32 || tensor->rank != 2 ||
        tensor->shape[1] != images_tensor(0).shape[1])
        return FAIL_STATE(err, "tensor " IMAGES_NAME " has the wrong type or shape");
    gander_image_place *places = mem_alloc(tensor->shape[0], sizeof *places);
    gander_status status =
        places ? read_places(tensor, s->position, places, err) : FAIL_MEMORY(err);
    if (status == GANDER_OK && !sequence_images_extend(&s->images, NULL, 0, s->tokens, s->position,
                                                       places, tensor->shape[0]))
        status = FAIL_MEMORY(err);
    free(places);
    return status;
}

void state_summary_free(StateSummary *summary)
{
    free(summary->tokens);
    sequence_images_free(&summary->images);
}

static gander_status state_read_summary(const gander_model *model, const Checkpoint *file,
                                        StateSummary *out, gander_error *err)
{
    TRY(check_fingerprint(model, file, err));
    const Tensor *tokens = checkpoint_tensor(file, TOKENS_NAME);
    if (!tokens || tokens->type != TYPE_I32 || tokens->rank != 1)
        return FAIL_STATE(err, "it has no I32 vector named " TOKENS_NAME);
    StateSummary s = {.position = tokens->n_values,
                      .has_logits = checkpoint_tensor(file, LOGITS_NAME)};
    if (s.has_logits && !s.position)
        return FAIL_STATE(err, "it has logits but no tokens");
    TRY(read_shifts(model, file, &s, err));
    TRY(check_windows(model, file, &s, err));
    TRY(read_first_row(model, file, &s, err));
    s.tokens = mem_alloc(s.position, sizeof *s.tokens);
    if (!s.tokens)
        return FAIL_MEMORY(err);
    memcpy(s.tokens, tokens->data, tokens->size);
    gander_status status = check_ids(model, &s, err);
    if (status == GANDER_OK)
        status = read_images(file, &s, err);
    if (status == GANDER_OK)
        *out = s;
    else
        state_summary_free(&s);
    return status;
}

gander_status state_file_summary(const gander_model *model, const char *path, StateSummary *out,
                                 gander_error *err)
{
    *out = (StateSummary){0};
    Mapping bytes;
    Checkpoint *file;
    TRY(file_map(path, &bytes, err));
    TRY(state_file_open(bytes, path, &file, err));
    gander_status status = state_check_version(file, err);
    if (status == GANDER_OK)
        status = state_read_summary(model, file, out, err);
    out->file_bytes = bytes.size;
    checkpoint_close(file);
    return error_at(err, status, path);
}

/* ---- Tuned states ----
 *
 * RWKV state tuning trains only the matrix that each layer starts from. Its files name no model, so
 * only their shapes can be checked. */

static size_t count_layers(const Checkpoint *file)
{
    size_t n_tensors, count = 0;
    const Tensor *tensors = checkpoint_tensors(file, &n_tensors);
    for (size_t i = 0; i < n_tensors; i++)
        count += pattern_matches("blocks.*.att.time_state", tensors[i].name);
    return count;
}

static bool is_tuned_state(const Checkpoint *file)
{
    return count_layers(file) > 0;
}

/* Trainers write [heads, value, key]. web-rwkv's converter transposes that, and leaves no mark but
 * its habits: safetensors, always in F16, named .st or .state. So the contents decide for every
 * file but F16 safetensors, and only for those does the name count. */
static gander_status infer_orientation(const Checkpoint *file, const Tensor *tensor,
                                       const char *path, gander_orientation *out, gander_error *err)
{
    bool is_safetensors = checkpoint_container(file) == CONTAINER_SAFETENSORS;
    bool is_named_st = path && path_has_suffix(path, ".st");
    *out = GANDER_ORIENTATION_VALUE_KEY;
    if (is_safetensors && is_named_st && tensor->type != TYPE_F16)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this tuned state is named as web-rwkv's are, but those are F16, so its "
                    "orientation is unknown; if a trainer wrote it, rename it to .safetensors, or "
                    "else convert it again");
    if (!is_safetensors || tensor->type != TYPE_F16 ||
        (path && path_has_suffix(path, ".safetensors")))
        return GANDER_OK;
    *out = GANDER_ORIENTATION_KEY_VALUE;
    if (is_named_st || (path && path_has_suffix(path, ".state")))
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT,
                "an F16 tuned state does not say which way round its matrices are; %s",
                path ? "rename it to .safetensors if a trainer wrote it, or to .st if web-rwkv's "
                       "converter did"
                     : "give the orientation value_key if a trainer wrote it, or key_value if "
                       "web-rwkv's converter did");
}

static void transpose(float *matrix, size_t size)
{
    for (size_t row = 1; row < size; row++) {
        for (size_t column = 0; column < row; column++) {
            float below = matrix[row * size + column];
            matrix[row * size + column] = matrix[column * size + row];
            matrix[column * size + row] = below;
        }
    }
}

static gander_status read_layer(gander_state *state, const Checkpoint *file, size_t layer,
                                const char *path, gander_orientation orientation, gander_error *err)
{
    TensorName name;
    gander_tensor own;
    snprintf(name.text, sizeof name.text, "state.%zu", layer);
    TRY(gander_state_find(state, name.text, &own, err));
    snprintf(name.text, sizeof name.text, "blocks.%zu.att.time_state", layer);
    const Tensor *tuned = checkpoint_tensor(file, name.text);
    size_t heads = own.shape[0], size = own.shape[1];
    if (!tuned || tuned->rank != own.rank ||
        memcmp(tuned->shape, own.shape, own.rank * sizeof *own.shape) != 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this state was tuned for another model: it has no %s of shape [%zu, %zu, %zu]",
                    name.text, heads, size, size);
    if (tuned->type != TYPE_F32 && tuned->type != TYPE_F16 && tuned->type != TYPE_BF16)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "tensor %s is %s; save it in F32, F16 or BF16",
                    name.text, type_info(tuned->type)->name);
    if (orientation == GANDER_ORIENTATION_UNKNOWN)
        TRY(infer_orientation(file, tuned, path, &orientation, err));
    float *values = own.data;
    type_info(tuned->type)->decode(values, tuned->data, tuned->n_values);
    for (size_t head = 0; head < heads && orientation == GANDER_ORIENTATION_VALUE_KEY; head++)
        transpose(values + head * size * size, size);
    return check_finite(values, tuned->n_values, name.text, err);
}

/* Loads a tuned state into an empty one. `path` is NULL if the bytes come from no file. */
static gander_status read_tuned_state(gander_state *state, const Checkpoint *file, const char *path,
                                      gander_orientation orientation, gander_error *err)
{
    const gander_model *model = state->model;
    const char *architecture = model->info.architecture;
    if (strcmp(architecture, "rwkv6") != 0 && strcmp(architecture, "rwkv7") != 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this is a tuned state for RWKV-6 or RWKV-7, but the model is %s",
                    architecture);
    if (count_layers(file) != model->info.layers)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this state was tuned for another model: it has %zu layers, and this one %zu",
                    count_layers(file), model->info.layers);
    for (size_t layer = 0; layer < model->info.layers; layer++)
        TRY(read_layer(state, file, layer, path, orientation, err));
    return GANDER_OK;
}

/* ---- Loading ----
 *
 * The new state is built separately, and replaces the caller's only once it is whole. */

enum {
    MOST_RESIDENT = 4 << 20
}; /* Of a mapped file, which would otherwise double a state's size. */

static gander_status check_checksum(const Checkpoint *file, const Mapping *bytes, gander_error *err)
{
    const Tensor *stored = checkpoint_tensor(file, CHECKSUM_NAME);
    if (!stored || !stored->data || stored->size != CHECKSUM_BYTES ||
        stored->data + stored->size != bytes->data + bytes->size)
        return FAIL_STATE(err, "it does not end with its checksum");
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return FAIL_MEMORY(err);
    XXH3_64bits_reset(hash);
    for (size_t at = 0, end = bytes->size - CHECKSUM_BYTES; at < end; at += MOST_RESIDENT) {
        XXH3_64bits_update(hash, bytes->data + at, min_size(MOST_RESIDENT, end - at));
        if (end > MOST_RESIDENT)
            checkpoint_release(file, bytes->data + at, min_size(MOST_RESIDENT, end - at));
    }
    XXH64_canonical_t found;
    XXH64_canonicalFromHash(&found, XXH3_64bits_digest(hash));
    XXH3_freeState(hash);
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

static gander_status find_cache(const Checkpoint *file, const Cache *cache, Entries entries,
                                const Tensor **out, gander_error *err)
{
    TensorName name;
    return find_tensor(file, cache_tensor(cache, TYPE_F16, entries, &name), out, err);
}

/* The file's tensor has the rows from `first` up to `file_end`, and those before `end` are read. */
typedef struct RowRange {
    size_t first, end, file_end;
} RowRange;

/* Reads the file's entries that come before entry `end`. */
static gander_status read_cache(gander_state *state, const Checkpoint *file, const Cache *cache,
                                Entries stored, size_t end, gander_error *err)
{
    const Tensor *tensor;
    TRY(find_cache(file, cache, stored, &tensor, err));
    size_t width = tensor->shape[1], row_bytes = type_bytes(tensor->type, width);
    float *entry = mem_alloc(width, sizeof *entry);
    gander_status status = entry ? GANDER_OK : FAIL_MEMORY(err);
    for (size_t i = 0; i < end - stored.first && status == GANDER_OK; i++) {
        type_info(tensor->type)->decode(entry, tensor->data + i * row_bytes, width);
        status = check_finite(entry, width, tensor->name, err);
        state_write_entry(state, cache, stored.first + i, entry);
    }
    free(entry);
    checkpoint_release(file, tensor->data, tensor->size);
    return status;
}

/* A snapshot of a sequence within its windows may leave their first rows to its segments. */
static bool divides_windows(const gander_model *model, const Checkpoint *file,
                            const StateSummary *s)
{
    size_t n_cached = s->position - s->dropped;
    const Tensor *unused;
    for (size_t i = 0; s->first_row && i < trunk_caches(model); i++) {
        const Cache *cache = &model->plan.caches[i];
        if (cache->window)
            return !windows_in_force(model, n_cached) &&
                   !find_cache(file, cache, (Entries){s->first_row, n_cached}, &unused, NULL);
    }
    return false;
}

static Entries entries_to_load(const gander_state *state, const Cache *cache, size_t first_row,
                               size_t n_cached)
{
    return (state->lacks_windows ? entries_of_rows : stored_entries)(cache, first_row, n_cached);
}

static gander_status take_tokens(gander_state *state, const Checkpoint *file, const StateSummary *s,
                                 gander_error *err)
{
    /* Check the caches first, or a small file could make the state allocate many pages. */
    const Plan *plan = &state->model->plan;
    const Tensor *unused;
    size_t n_cached = s->position - s->dropped;
    state->lacks_windows = divides_windows(state->model, file, s);
    for (size_t i = 0; i < trunk_caches(state->model); i++)
        TRY(find_cache(file, &plan->caches[i],
                       entries_to_load(state, &plan->caches[i], s->first_row, n_cached), &unused,
                       err));
    TRY(state_create_pages(state, n_cached, err));
    if (!RESERVE(state->tokens, state->token_capacity, s->position) ||
        !sequence_images_extend(&state->images, NULL, 0, s->tokens, s->position, s->images.places,
                                s->images.count))
        return FAIL_MEMORY(err);
    memcpy(state->tokens, s->tokens, s->position * sizeof *s->tokens);
    state->position = state->earliest = s->position;
    state->dropped = s->dropped;
    state->shifted_at = s->shifted_at;
    state->turned_back = s->turned_back;
    state->keep = s->keep;
    state->has_logits = s->has_logits;
    return GANDER_OK;
}

static gander_status read_source(gander_state *state, const Checkpoint *file, gander_error *err)
{
    const Plan *plan = &state->model->plan;
    const Cache *first = plan->caches + trunk_caches(state->model);
    size_t length = source_length(state);
    const Tensor *unused;
    for (size_t i = 0; i < state->model->n_source_caches; i++) /* As in take_tokens(). */
        TRY(find_cache(file, first + i, (Entries){0, length}, &unused, err));
    TRY(source_reserve(state, length, err));
    for (size_t i = 0; i < state->model->n_source_caches; i++)
        TRY(read_cache(state, file, first + i, (Entries){0, length}, length, err));
    source_changed(state);
    return GANDER_OK;
}

static bool holds_draft_caches(const gander_model *model, const Checkpoint *file, RowRange rows)
{
    const Tensor *unused;
    for (size_t i = trunk_caches(model); i < model->plan.n_caches; i++) {
        const Cache *cache = &model->plan.caches[i];
        if (find_cache(file, cache, stored_entries(cache, rows.first, rows.file_end), &unused,
                       NULL))
            return false;
    }
    return model->network.draft_head;
}

static size_t caches_in_file(const gander_model *model, bool has_head)
{
    return has_head ? model->plan.n_caches : trunk_caches(model);
}

static size_t slot_tensors_in_file(const gander_model *model, bool has_head)
{
    return has_head ? model->plan.n_slot_tensors : trunk_slot_tensors(model);
}

/* A state that was saved without a draft head of this shape leaves the head's tensors zero.
 * The head then guesses less well, and nothing else changes. */
static bool holds_draft_head(const gander_state *state, const Checkpoint *file, RowRange rows)
{
    const gander_model *model = state->model;
    const Tensor *unused;
    return model->network.draft_head &&
           !find_tensor(file,
                        recurrent_tensor(&model->plan.slot_tensors[trunk_slot_tensors(model)]),
                        &unused, NULL) &&
           holds_draft_caches(model, file, rows);
}

static gander_status read_state_file(gander_state *state, const Checkpoint *file,
                                     const Mapping *bytes, size_t first_row, gander_error *err)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    TRY(state_check_version(file, err));
    TRY(check_checksum(file, bytes, err));
    StateSummary summary;
    TRY(state_read_summary(model, file, &summary, err));
    gander_status status =
        summary.is_segment || summary.first_row != first_row
            ? FAIL(err, GANDER_ERROR_ARGUMENT,
                   "this file of a cache folder holds only part of a state; download a whole one "
                   "from the server's /v1/states")
            : take_tokens(state, file, &summary, err);
    state_summary_free(&summary);
    TRY(status);
    if (state->has_logits)
        TRY(read_floats(file, vector_tensor(LOGITS_NAME, TYPE_F32, model->info.vocabulary),
                        state->logits, err));
    RowRange rows = {first_row, state_cached(state), state_cached(state)};
    bool has_head = holds_draft_head(state, file, rows);
    for (size_t i = 0; i < slot_tensors_in_file(model, has_head); i++)
        TRY(read_floats(file, recurrent_tensor(&plan->slot_tensors[i]),
                        state->slot + plan->slot_tensors[i].offset, err));
    for (size_t i = 0; i < caches_in_file(model, has_head); i++) {
        Entries stored = entries_to_load(state, &plan->caches[i], first_row, rows.end);
        TRY(read_cache(state, file, &plan->caches[i], stored, stored.end, err));
    }
    if (source_length(state))
        TRY(read_source(state, file, err));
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
        status = !is_state_file(file) && is_tuned_state(file)
                     ? read_tuned_state(loaded, file, path, orientation, err)
                     : read_state_file(loaded, file, &bytes, 0, err);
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

/* A row depends on the tokens and images up to its own, and on how the context has shifted. */
static bool has_rows_of(const gander_state *state, const StateSummary *s, RowRange rows)
{
    return s->is_segment && s->first_row == rows.first && rows.first < rows.end &&
           rows.end <= min_size(rows.file_end, state_cached(state)) &&
           s->dropped == state->dropped &&
           (!s->dropped ||
            state_kept(&(gander_state){state->model, .keep = s->keep}) == state_kept(state)) &&
           memcmp(s->tokens, state->tokens, (s->dropped + rows.end) * sizeof *s->tokens) == 0 &&
           same_images_before(&s->images, &state->images, s->dropped + rows.end);
}

static gander_status read_segment(gander_state *state, const Checkpoint *file, const Mapping *bytes,
                                  RowRange rows, gander_error *err)
{
    const gander_model *model = state->model;
    TRY(state_check_version(file, err));
    TRY(check_checksum(file, bytes, err));
    StateSummary summary;
    TRY(state_read_summary(model, file, &summary, err));
    rows.file_end = summary.position - summary.dropped;
    bool fits = has_rows_of(state, &summary, rows);
    state_summary_free(&summary);
    if (!fits)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this segment is of another sequence");
    for (size_t i = 0; i < caches_in_file(model, holds_draft_caches(model, file, rows)); i++) {
        const Cache *cache = &model->plan.caches[i];
        if (!cache->window || state->lacks_windows)
            TRY(read_cache(state, file, cache, entries_of_rows(cache, rows.first, rows.file_end),
                           entries_before(cache, rows.end), err));
    }
    return GANDER_OK;
}

static gander_status load_part(gander_state *state, Mapping bytes, bool is_segment, RowRange rows,
                               gander_error *err)
{
    Checkpoint *file;
    TRY(state_file_open(bytes, "a file of the cache", &file, err));
    gander_status status = is_segment ? read_segment(state, file, &bytes, rows, err)
                                      : read_state_file(state, file, &bytes, rows.first, err);
    if (file_has_changed(&bytes))
        status = FAIL(err, GANDER_ERROR_IO, "a file of the cache changed while it was read");
    checkpoint_close(file);
    return status;
}

gander_status state_load_part(gander_state *state, Mapping bytes, size_t first_row,
                              gander_error *err)
{
    TRY(load_part(state, bytes, false, (RowRange){first_row}, err));
    block_changed(&state->model->device, state->slot, false);
    state_pages_changed(state, 0, state_cached(state)); /* A window may begin before `first_row`. */
    return GANDER_OK;
}

gander_status state_load_segment(gander_state *state, Mapping bytes, size_t first_row,
                                 size_t end_row, gander_error *err)
{
    TRY(load_part(state, bytes, true, (RowRange){first_row, end_row}, err));
    state_pages_changed(state, first_row, end_row);
    return GANDER_OK;
}

/* ---- Saving ----
 *
 * A state is written in one pass, to a file or to memory, with at most one page of its cache copied
 * at a time. */

enum {
    METADATA_BYTES = 400, /* Upper bounds for the metadata, and for a tensor's entry. */
    ENTRY_BYTES = 160,
    PIECE_BYTES = 1 << 18, /* Hashed, and then written while the CPU's cache still has it. */
};

typedef struct Writer {
    const gander_state *state;
    OutputFile *file; /* Or NULL, to write to `memory`. */
    StatePart part;
    uint8_t *memory;
    size_t written;
    XXH3_state_t *hash;
    Tensor *tensors; /* In the file's order. The caches and the checksum have no data. */
    size_t n_tensors;
    const Tensor *caches; /* The first of those that are caches. */
    bool has_head;
    Arena arena;
} Writer;

/* F32 holds the 8-bit cache's values exactly, and they quantise to the same codes again. */
static DataType stored_cache_type(const gander_model *model)
{
    return model->device.cache_type == TYPE_F16 ? TYPE_F16 : TYPE_F32;
}

static size_t most_tensors(const Plan *plan)
{
    enum { OTHERS = 5 }; /* Tokens, images, logits, note and checksum. */
    return plan->n_slot_tensors + plan->n_caches + OTHERS;
}

/* Whether segments can hold the cache's rows. A source, and a window that slides, go whole into the
 * part that ends a state. Beside full layers a window always does, because all segments of a model
 * must hold the same caches. */
static bool is_divisible(const gander_state *state, const Cache *cache)
{
    const gander_model *model = state->model;
    if (!cache->window)
        return cache->group != SOURCE_GROUP;
    return model->plan.n_cache_groups == 1 && !window_start(cache, state_cached(state));
}

static bool is_in_part(const gander_state *state, StatePart part, const Cache *cache)
{
    return !part.is_segment || is_divisible(state, cache);
}

size_t state_segment_rows(const gander_state *state)
{
    const Plan *plan = &state->model->plan;
    for (size_t i = 0; i < plan->n_caches; i++)
        if (is_divisible(state, &plan->caches[i]))
            return state_cached(state);
    return 0;
}

static Entries part_entries(const gander_state *state, StatePart part, const Cache *cache)
{
    if (cache->group == SOURCE_GROUP)
        return (Entries){0, source_length(state)};
    return (is_divisible(state, cache) ? entries_of_rows : stored_entries)(cache, part.first_row,
                                                                           state_cached(state));
}

uint64_t state_part_bytes(const gander_state *state, StatePart part)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    uint64_t bytes = METADATA_BYTES + ENTRY_BYTES * most_tensors(plan) +
                     state->position * sizeof *state->tokens +
                     images_tensor(state_image_positions(state, 0).count).size +
                     (state->note ? strlen(state->note) : 0);
    if (!part.is_segment)
        bytes += slot_bytes(model) +
                 (state_has_logits(state) ? model->info.vocabulary * sizeof *state->logits : 0);
    TensorName name;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        if (is_in_part(state, part, cache))
            bytes += cache_tensor(cache, stored_cache_type(model), part_entries(state, part, cache),
                                  &name)
                         .size;
    return bytes;
}

static void add_tensor(Writer *w, Tensor tensor, const void *data)
{
    tensor.data = data;
    w->tensors[w->n_tensors++] = tensor;
}

/* Clears w->has_head unless the cache's entries are finite. */
static gander_status check_draft_cache(Writer *w, const Cache *cache, gander_error *err)
{
    float *entry = arena_alloc(&w->arena, entry_floats(cache), sizeof *entry);
    if (!entry)
        return FAIL_MEMORY(err);
    Entries entries = part_entries(w->state, w->part, cache);
    for (size_t i = entries.first; w->has_head && i < entries.end; i++) {
        state_read_entry(w->state, cache, i, entry);
        w->has_head = all_finite(entry, entry_floats(cache));
    }
    return GANDER_OK;
}

/* The draft head's tensors are left out if it has not run, or if they are not finite, since a
 * damaged head must not keep a state from being saved. */
static gander_status decide_on_draft_head(Writer *w, gander_error *err)
{
    const gander_state *state = w->state;
    const gander_model *model = state->model;
    if (!model->network.draft_head)
        return GANDER_OK;
    const float *own = state->slot + model->info.state_bytes / sizeof *own;
    size_t n_own = (slot_bytes(model) - model->info.state_bytes) / sizeof *own;
    for (size_t i = 0; i < n_own; i++)
        w->has_head |= own[i] != 0;
    w->has_head &= all_finite(own, n_own);
    for (size_t i = trunk_caches(model); i < model->plan.n_caches; i++)
        TRY(check_draft_cache(w, &model->plan.caches[i], err));
    return GANDER_OK;
}

static bool saves_cache(const Writer *w, size_t index)
{
    const gander_model *model = w->state->model;
    return index < caches_in_file(model, w->has_head) + model->n_source_caches &&
           is_in_part(w->state, w->part, &model->plan.caches[index]);
}

static gander_status list_images(Writer *w, gander_error *err)
{
    ImagePositions images = state_image_positions(w->state, 0);
    if (!images.count)
        return GANDER_OK;
    StoredImage *stored = arena_alloc(&w->arena, images.count, sizeof *stored);
    if (!stored)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < images.count; i++) {
        const gander_image_place *place = &images.places[i];
        stored[i] = (StoredImage){(uint32_t)place->position, (uint32_t)place->rows,
                                  (uint32_t)place->columns};
        memcpy(stored[i].hash, place->hash, sizeof place->hash);
    }
    add_tensor(w, images_tensor(images.count), stored);
    return GANDER_OK;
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
    add_tensor(w, vector_tensor(TOKENS_NAME, TYPE_I32, state->position), state->tokens);
    TRY(list_images(w, err));
    if (!w->part.is_segment && state_has_logits(state))
        add_tensor(w, vector_tensor(LOGITS_NAME, TYPE_F32, model->info.vocabulary), state->logits);
    for (size_t i = 0; !w->part.is_segment && i < slot_tensors_in_file(model, w->has_head); i++)
        add_tensor(w, recurrent_tensor(&plan->slot_tensors[i]),
                   state->slot + plan->slot_tensors[i].offset);
    DataType type = stored_cache_type(model);
    w->caches = w->tensors + w->n_tensors;
    for (size_t i = 0; i < plan->n_caches; i++) {
        const Cache *cache = &plan->caches[i];
        if (saves_cache(w, i))
            add_tensor(w, cache_tensor(cache, type, part_entries(state, w->part, cache), &names[i]),
                       NULL);
    }
    if (state->note)
        add_tensor(w, vector_tensor(NOTE_NAME, TYPE_U8, strlen(state->note)), state->note);
    add_tensor(w, vector_tensor(CHECKSUM_NAME, TYPE_U8, CHECKSUM_BYTES), NULL);
    return GANDER_OK;
}

static gander_status put(Writer *w, const void *bytes, size_t size, gander_error *err)
{
    for (size_t at = 0; at < size; at += PIECE_BYTES) {
        if (w->part.is_cancelled && atomic_load(w->part.is_cancelled))
            return FAIL_CANCELLED(err);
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
    const char *format = w->part.is_segment  ? SEGMENT_FORMAT
                         : w->part.first_row ? SNAPSHOT_FORMAT
                                             : STATE_FORMAT;
    char json[METADATA_BYTES], first_row[40] = "", windows[40] = "", turned_back[40] = "";
    if (state->turned_back != state->dropped && !has_encoder(state->model))
        snprintf(turned_back, sizeof turned_back, ",\"turned_back\":\"%zu\"", state->turned_back);
    size_t in_force = windows_in_force(state->model, state_cached(state));
    if (in_force)
        snprintf(windows, sizeof windows, ",\"windows\":\"%zu\"", in_force);
    if (w->part.is_segment || w->part.first_row)
        snprintf(first_row, sizeof first_row, ",\"first_row\":\"%zu\"", w->part.first_row);
    snprintf(json, sizeof json,
             "{\"format\":\"%s\",\"version\":\"%d\",\"architecture\":\"%s\","
             "\"fingerprint\":\"%016" PRIx64 "\",\"dropped\":\"%zu\",\"shifted_at\":\"%zu\","
             "\"keep\":\"%zu\"%s%s%s}",
             format, STATE_VERSION, state->model->info.architecture, fingerprint, state->dropped,
             state->shifted_at, state->keep, turned_back, windows, first_row);
    char *header = safetensors_header(w->tensors, w->n_tensors, json);
    if (!header)
        return FAIL_MEMORY(err);
    uint64_t length = strlen(header);
    gander_status status = put(w, &length, sizeof length, err);
    if (status == GANDER_OK)
        status = put(w, header, length, err);
    free(header);
    return status;
}

/* A file with a NaN or an infinity would not load, and must not replace one that does. */
static gander_status check_finite_to_save(const Tensor *tensor, const float *values, size_t count,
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
    size_t n_entries = tensor->shape[0], width = tensor->shape[1];
    size_t row_bytes = type_bytes(tensor->type, width);
    size_t start = part_entries(w->state, w->part, cache).first;
    float *entry = mem_alloc(1 + PAGE_TOKENS, width * sizeof *entry);
    if (!entry)
        return FAIL_MEMORY(err);
    uint8_t *rows = (uint8_t *)(entry + width);
    gander_status status = GANDER_OK;
    for (size_t first = 0; first < n_entries && status == GANDER_OK; first += PAGE_TOKENS) {
        size_t count = min_size(PAGE_TOKENS, n_entries - first);
        for (size_t i = 0; i < count && status == GANDER_OK; i++) {
            state_read_entry(w->state, cache, start + first + i, entry);
            status = check_finite_to_save(tensor, entry, width, err);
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
    TRY(decide_on_draft_head(w, err));
    TRY(list_tensors(w, err));
    XXH3_64bits_reset(w->hash);
    TRY(put_header(w, err));
    const Plan *plan = &w->state->model->plan;
    const char *note = w->state->note;
    const Tensor *tensor = w->tensors;
    for (; tensor < w->caches; tensor++) {
        if (tensor->type == TYPE_F32)
            TRY(check_finite_to_save(tensor, (const float *)tensor->data, tensor->n_values, err));
        TRY(put(w, tensor->data, tensor->size, err));
    }
    for (size_t i = 0; i < plan->n_caches; i++)
        if (saves_cache(w, i))
            TRY(put_cache(w, &plan->caches[i], tensor++, err));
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

gander_status state_save_part(const gander_state *state, StatePart part, const char *path,
                              gander_error *err)
{
    TRY(gander_model_check_output(state->model, path, err));
    OutputFile file;
    TRY(output_open(&file, path, err));
    return output_close(&file, write_state(&(Writer){state, &file, part}, err), err);
}

gander_status gander_state_save(const gander_state *state, const char *path, gander_error *err)
{
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the state file has no name; give a path");
    return state_save_part(state, (StatePart){0}, path, err);
}

gander_status gander_state_save_buffer(const gander_state *state, void **bytes, size_t *size,
                                       gander_error *err)
{
    Writer w = {state, .memory = mem_alloc(state_part_bytes(state, (StatePart){0}), 1)};
    gander_status status = w.memory ? write_state(&w, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK)
        free(w.memory);
    *bytes = status == GANDER_OK ? w.memory : NULL;
    *size = status == GANDER_OK ? w.written : 0;
    return status;
}
