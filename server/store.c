#include "store.h"

#include <event2/util.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_UPLOADS = 1024, MAX_RECORDS = 1024, MAX_RECORD_TOKENS = 1 << 21 };
enum { MAX_RECORD_IMAGE_BYTES = 64 << 20 };

Id id_create(const char *prefix)
{
    uint32_t bits[3];
    evutil_secure_rng_get_bytes(bits, sizeof bits);
    Id id;
    snprintf(id.text, sizeof id.text, "%s%08" PRIx32 "%08" PRIx32 "%08" PRIx32, prefix, bits[0],
             bits[1], bits[2]);
    return id;
}

void store_init(Store *store, uint64_t budget, Models *models)
{
    *store = (Store){models, MUTEX_INITIALIZER, .budget = budget};
    TAILQ_INIT(&store->uploads);
    TAILQ_INIT(&store->records);
}

size_t image_bytes(const gander_image *image)
{
    const gander_image_info *info = gander_image_describe(image);
    return info->width * info->height * 3;
}

static size_t count_image_bytes(const ReplyRecord *record)
{
    size_t bytes = 0;
    for (size_t i = 0; i < record->n_images; i++)
        bytes += image_bytes(record->images[i]);
    return bytes;
}

void record_free(ReplyRecord *copy)
{
    for (size_t i = 0; copy && i < copy->n_images; i++)
        gander_image_free((gander_image *)copy->images[i]);
    free(copy);
}

static ReplyRecord *forget(Store *store, ReplyRecord *record) /* Returns the next. */
{
    ReplyRecord *next = TAILQ_NEXT(record, link);
    TAILQ_REMOVE(&store->records, record, link);
    store->n_records--;
    store->record_tokens -= record->n_tokens;
    store->record_image_bytes -= count_image_bytes(record);
    record_free(record);
    return next;
}

void store_free(Store *store)
{
    for (Upload *upload = TAILQ_FIRST(&store->uploads), *next; upload; upload = next) {
        next = TAILQ_NEXT(upload, link);
        store_release_upload(store, upload);
    }
    mutex_lock(&store->lock); /* A model may be unloading meanwhile. */
    for (ReplyRecord *record = TAILQ_FIRST(&store->records); record;)
        record = forget(store, record);
    mutex_unlock(&store->lock);
}

static bool has_room(const Store *store, uint64_t bytes, Problem *p)
{
    if (store->n_uploads == MAX_UPLOADS)
        refuse(p, PROBLEM_TOO_LARGE, "%d states are uploaded already; delete one", MAX_UPLOADS);
    if (bytes > store->budget - store->upload_bytes)
        refuse(p, PROBLEM_TOO_LARGE,
               "the state takes %" PRIu64 " bytes, but %" PRIu64
               " are left for uploads; delete one, or raise --state-memory",
               bytes, store->budget - store->upload_bytes);
    return !has_problem(p);
}

uint64_t state_bytes(const gander_state *state, const gander_model_info *info)
{
    size_t cached = gander_state_position(state) - gander_state_dropped(state);
    cached += info->has_encoder ? gander_state_dropped(state) : 0; /* A source takes as much. */
    uint64_t windows =
        cached < info->window ? info->window_bytes / info->window * cached : info->window_bytes;
    return info->state_bytes + windows + cached * info->cache_bytes_per_token;
}

static Upload *load_upload(Model *model, Text file, gander_orientation orientation, Problem *p)
{
    Upload *upload = malloc(sizeof *upload);
    if (!upload) {
        refuse_for_memory(p);
        return NULL;
    }
    *upload = (Upload){.id = id_create("state_"), .model = model, .n_holders = 1};
    gander_error err;
    if (gander_state_create(model->model, &upload->state, &err) ||
        gander_state_load_oriented(upload->state, file.bytes, file.length, orientation, &err))
        refuse_for(p, &err);
    else /* A file may be the smaller: a tuned state has 16-bit numbers, and only some tensors. */
        upload->bytes = max_size(state_bytes(upload->state, model->info), file.length);
    return upload;
}

Upload *store_upload(Store *store, Model *model, Text file, gander_orientation orientation,
                     Problem *p)
{
    mutex_lock(&store->lock);
    bool fits = has_room(store, file.length, p);
    mutex_unlock(&store->lock);
    Upload *upload = fits ? load_upload(model, file, orientation, p) : NULL;
    if (!upload)
        return NULL;
    models_count_upload(store->models, model, 1);
    mutex_lock(&store->lock);
    fits = has_room(store, upload->bytes, p);
    if (fits) {
        upload->n_holders++;
        TAILQ_INSERT_TAIL(&store->uploads, upload, link);
        store->n_uploads++;
        store->upload_bytes += upload->bytes;
    }
    mutex_unlock(&store->lock);
    if (!fits)
        store_release_upload(store, upload);
    return fits ? upload : NULL;
}

static Upload *find_upload(const Store *store, Text id)
{
    Upload *upload = TAILQ_FIRST(&store->uploads);
    while (upload && !text_is(id, upload->id.text))
        upload = TAILQ_NEXT(upload, link);
    return upload;
}

Upload *store_hold_upload(Store *store, Text id)
{
    mutex_lock(&store->lock);
    Upload *upload = find_upload(store, id);
    if (upload)
        upload->n_holders++;
    mutex_unlock(&store->lock);
    return upload;
}

void store_release_upload(Store *store, Upload *upload)
{
    if (!upload)
        return;
    mutex_lock(&store->lock);
    bool is_last = --upload->n_holders == 0;
    mutex_unlock(&store->lock);
    if (!is_last)
        return;
    gander_state_free(upload->state);
    models_count_upload(store->models, upload->model, -1);
    free(upload);
}

bool store_delete_upload(Store *store, Text id)
{
    mutex_lock(&store->lock);
    Upload *upload = find_upload(store, id);
    bool was_there = upload != NULL;
    if (upload) {
        TAILQ_REMOVE(&store->uploads, upload, link);
        store->n_uploads--;
        store->upload_bytes -= upload->bytes;
    }
    mutex_unlock(&store->lock);
    store_release_upload(store, upload);
    return was_there;
}

static ReplyRecord *copy_record(const ReplyRecord *record, const int32_t *tokens)
{
    size_t bytes = record->n_tokens * sizeof *tokens;
    ReplyRecord *copy = malloc(sizeof *copy + bytes);
    if (copy)
        *copy = *record;
    if (copy && bytes)
        memcpy(copy->tokens, tokens, bytes);
    for (size_t i = 0; copy && i < copy->n_images; i++)
        copy->images[i] = gander_image_hold(record->images[i]);
    return copy;
}

void store_remember(Store *store, const ReplyRecord *record, const int32_t *tokens)
{
    size_t bytes = count_image_bytes(record);
    bool fits = record->n_tokens <= MAX_RECORD_TOKENS && bytes <= MAX_RECORD_IMAGE_BYTES;
    ReplyRecord *copy = fits ? copy_record(record, tokens) : NULL;
    if (!copy)
        return;
    mutex_lock(&store->lock);
    TAILQ_INSERT_TAIL(&store->records, copy, link);
    store->n_records++;
    store->record_tokens += copy->n_tokens;
    store->record_image_bytes += bytes;
    ReplyRecord *oldest = TAILQ_FIRST(&store->records);
    while (oldest && (store->n_records > MAX_RECORDS || store->record_tokens > MAX_RECORD_TOKENS))
        oldest = forget(store, oldest);
    while (oldest && store->record_image_bytes > MAX_RECORD_IMAGE_BYTES)
        oldest = oldest->n_images ? forget(store, oldest) : TAILQ_NEXT(oldest, link);
    mutex_unlock(&store->lock);
}

void store_forget_images(Store *store, const Model *model)
{
    mutex_lock(&store->lock);
    for (ReplyRecord *r = TAILQ_FIRST(&store->records); r;)
        r = r->n_images && r->model == model ? forget(store, r) : TAILQ_NEXT(r, link);
    mutex_unlock(&store->lock);
}

static const ReplyRecord *find_record(const Store *store, Text id, size_t choice)
{
    const ReplyRecord *record = TAILQ_FIRST(&store->records);
    while (record && !(record->choice == choice && text_is(id, record->id.text)))
        record = TAILQ_NEXT(record, link);
    return record;
}

Model *store_find_model(Store *store, Text id, size_t choice)
{
    mutex_lock(&store->lock);
    const ReplyRecord *record = find_record(store, id, choice);
    Model *model = record ? record->model : NULL;
    mutex_unlock(&store->lock);
    return model;
}

ReplyRecord *store_copy_record(Store *store, Text id, size_t choice)
{
    mutex_lock(&store->lock);
    const ReplyRecord *record = find_record(store, id, choice);
    ReplyRecord *copy = record ? copy_record(record, record->tokens) : NULL;
    mutex_unlock(&store->lock);
    return copy;
}
