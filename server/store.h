/* What clients can name later: the states that they uploaded, and the tokens of recent replies.
 * Any thread may use a store. */
#ifndef SERVER_STORE_H
#define SERVER_STORE_H

#include "models.h"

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
    Model *model;
    gander_state *state;
    uint64_t bytes;
    size_t n_holders; /* The store's list is one, until the upload is deleted. */
} Upload;

/* All that it takes to reach a reply's state again. */
typedef struct ReplyRecord {
    TAILQ_ENTRY(ReplyRecord) link;
    Id id;
    size_t choice;
    Model *model;
    Id start; /* The upload that the tokens follow, or empty. */
    CacheSalt salt;
    size_t source_length;                          /* How many of the tokens an encoder read. */
    const gander_image *images[GANDER_MAX_IMAGES]; /* Those among the tokens. A copy holds them. */
    size_t n_images, context_keep, n_tokens;
    int32_t tokens[];
} ReplyRecord;

typedef struct Store {
    Models *models;
    Mutex lock;
    TAILQ_HEAD(, Upload) uploads;
    uint64_t budget, upload_bytes;
    size_t n_uploads;
    TAILQ_HEAD(, ReplyRecord) records; /* The oldest first. */
    size_t n_records, record_tokens, record_image_bytes;
} Store;

size_t image_bytes(const gander_image *image); /* What holding it takes. */
uint64_t state_bytes(const gander_state *state, const gander_model_info *info);

void store_init(Store *store, uint64_t budget, Models *models);
void store_free(Store *store);

/* Loads the bytes of a state file, or says in `p` why not. The caller is one of the model's users,
 * and holds the result. */
Upload *store_upload(Store *store, Model *model, Text file, gander_orientation orientation,
                     Problem *p);

/* An upload lasts while it is held, even if it is deleted. Releasing NULL does nothing. */
Upload *store_hold_upload(Store *store, Text id);
void store_release_upload(Store *store, Upload *upload);
bool store_delete_upload(Store *store, Text id); /* Returns whether there was one. */

/* Copies `record` and its tokens, and forgets the oldest to make room. */
void store_remember(Store *store, const ReplyRecord *record, const int32_t *tokens);

/* The model of a reply, or NULL. Only one of its users may copy the record, which holds images. */
Model *store_find_model(Store *store, Text id, size_t choice);
ReplyRecord *store_copy_record(Store *store, Text id, size_t choice);
void record_free(ReplyRecord *copy); /* It takes NULL too. */

/* An image must not outlive its model, so this forgets that model's replies that have any. */
void store_forget_images(Store *store, const Model *model);

#endif
