/* What clients can name later: the states that they uploaded, and the tokens of recent replies. */
#ifndef SERVER_STORE_H
#define SERVER_STORE_H

#include "gander/state.h"
#include "http/problem.h"

#include <sys/queue.h>

/* A prefix and 96 random bits, so that no client can guess another's. */
typedef struct Id {
    char text[40];
} Id;

Id id_create(const char *prefix);

/* What a request passes to the scheduler as its `cache_salt`. */
typedef struct CacheSalt {
    char text[65];
} CacheSalt;

typedef struct Upload {
    TAILQ_ENTRY(Upload) link;
    Id id;
    gander_state *state;
    uint64_t bytes;
} Upload;

/* All that it takes to reach a reply's state again. */
typedef struct ReplyRecord {
    TAILQ_ENTRY(ReplyRecord) link;
    Id id;
    size_t choice;
    Id start; /* The upload that the tokens follow, or empty. */
    CacheSalt salt;
    size_t context_keep, n_tokens;
    int32_t tokens[];
} ReplyRecord;

typedef struct Store {
    TAILQ_HEAD(, Upload) uploads;
    uint64_t budget, upload_bytes;
    size_t n_uploads;
    TAILQ_HEAD(, ReplyRecord) records; /* The oldest first. */
    size_t n_records, record_tokens;
} Store;

void store_init(Store *store, uint64_t budget);
void store_free(Store *store);

/* Loads the bytes of a state file, or says in `p` why not. */
const Upload *store_upload(Store *store, const gander_model *model, Text file,
                           gander_orientation orientation, Problem *p);
Upload *store_find_upload(const Store *store, Text id);
void store_delete(Store *store, Upload *upload);

/* Copies `record` and its tokens, and forgets the oldest to make room. */
void store_remember(Store *store, const ReplyRecord *record, const int32_t *tokens);
const ReplyRecord *store_find_record(const Store *store, Text id, size_t choice);

#endif
