#include "store.h"

#include <event2/util.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_UPLOADS = 1024, MAX_RECORDS = 1024, MAX_RECORD_TOKENS = 1 << 21 };

Id id_create(const char *prefix)
{
    uint32_t bits[3];
    evutil_secure_rng_get_bytes(bits, sizeof bits);
    Id id;
    snprintf(id.text, sizeof id.text, "%s%08" PRIx32 "%08" PRIx32 "%08" PRIx32, prefix, bits[0],
             bits[1], bits[2]);
    return id;
}

void store_init(Store *store, uint64_t budget)
{
    *store = (Store){.budget = budget};
    TAILQ_INIT(&store->uploads);
    TAILQ_INIT(&store->records);
}

static ReplyRecord *forget(Store *store, ReplyRecord *record) /* Returns the next. */
{
    ReplyRecord *next = TAILQ_NEXT(record, link);
    TAILQ_REMOVE(&store->records, record, link);
    store->n_records--;
    store->record_tokens -= record->n_tokens;
    free(record);
    return next;
}

void store_free(Store *store)
{
    for (Upload *upload = TAILQ_FIRST(&store->uploads), *next; upload; upload = next) {
        next = TAILQ_NEXT(upload, link);
        store_delete(store, upload);
    }
    for (ReplyRecord *record = TAILQ_FIRST(&store->records); record;)
        record = forget(store, record);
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

/* A file may be the smaller: a tuned state has 16-bit numbers, and only some of the tensors. */
static uint64_t bytes_of(const gander_state *state, const gander_model_info *info, size_t file_size)
{
    size_t cached = gander_state_position(state) - gander_state_dropped(state);
    uint64_t bytes = info->state_bytes + cached * info->cache_bytes_per_token;
    return bytes > file_size ? bytes : file_size;
}

const Upload *store_upload(Store *store, const gander_model *model, Text file,
                           gander_orientation orientation, Problem *p)
{
    if (!has_room(store, file.length, p))
        return NULL;
    Upload *upload = calloc(1, sizeof *upload);
    gander_error err;
    if (!upload) {
        refuse_for_memory(p);
        return NULL;
    }
    if (gander_state_create(model, &upload->state, &err) ||
        gander_state_load_oriented(upload->state, file.bytes, file.length, orientation, &err))
        refuse_for(p, &err);
    else
        upload->bytes = bytes_of(upload->state, gander_model_describe(model), file.length);
    if (!has_room(store, upload->bytes, p)) {
        gander_state_free(upload->state);
        free(upload);
        return NULL;
    }
    upload->id = id_create("state_");
    TAILQ_INSERT_TAIL(&store->uploads, upload, link);
    store->n_uploads++;
    store->upload_bytes += upload->bytes;
    return upload;
}

Upload *store_find_upload(const Store *store, Text id)
{
    Upload *upload = TAILQ_FIRST(&store->uploads);
    while (upload && !text_is(id, upload->id.text))
        upload = TAILQ_NEXT(upload, link);
    return upload;
}

void store_delete(Store *store, Upload *upload)
{
    TAILQ_REMOVE(&store->uploads, upload, link);
    store->n_uploads--;
    store->upload_bytes -= upload->bytes;
    gander_state_free(upload->state);
    free(upload);
}

void store_remember(Store *store, const ReplyRecord *record, const int32_t *tokens)
{
    size_t bytes = record->n_tokens * sizeof *tokens;
    ReplyRecord *copy = record->n_tokens <= MAX_RECORD_TOKENS ? malloc(sizeof *copy + bytes) : NULL;
    if (!copy)
        return;
    *copy = *record;
    if (bytes)
        memcpy(copy->tokens, tokens, bytes);
    TAILQ_INSERT_TAIL(&store->records, copy, link);
    store->n_records++;
    store->record_tokens += copy->n_tokens;
    ReplyRecord *oldest = TAILQ_FIRST(&store->records);
    while (oldest && (store->n_records > MAX_RECORDS || store->record_tokens > MAX_RECORD_TOKENS))
        oldest = forget(store, oldest);
}

const ReplyRecord *store_find_record(const Store *store, Text id, size_t choice)
{
    const ReplyRecord *record = TAILQ_FIRST(&store->records);
    while (record && !(record->choice == choice && text_is(id, record->id.text)))
        record = TAILQ_NEXT(record, link);
    return record;
}
