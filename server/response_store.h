/* The latest responses of /v1/responses, which later requests can refer to. They are kept only in
 * memory, and the least recently used make room for new ones. Any thread may use a store. */
#ifndef SERVER_RESPONSE_STORE_H
#define SERVER_RESPONSE_STORE_H

#include "store.h"

enum { MAX_STORED_RESPONSES = 1024, STORED_RESPONSE_MIB = 64 };

typedef struct ResponseStore {
    Mutex lock;
    TAILQ_HEAD(, StoredResponse) responses; /* The least recently used first. */
    size_t count, bytes;
} ResponseStore;

/* A response holds all of its input, so it outlasts the responses that it followed. */
typedef struct ResponseTexts {
    Text response; /* The JSON object that the client got. */
    Text input;    /* JSON items, each followed by a comma. */
    Text output;   /* JSON items, each followed by a NUL. */
} ResponseTexts;

void response_store_init(ResponseStore *store);
void response_store_free(ResponseStore *store);

/* Copies the texts, unless they are larger than the whole store, or memory is short. */
void response_store_add(ResponseStore *store, Id id, const ResponseTexts *texts);

/* Each of these returns whether it found what it was asked for, and appends that to `out`: the
 * response, all items of its input and output, or one item of its output. A comma follows an item.
 */
bool response_store_copy(ResponseStore *store, Text id, TextBuffer *out);
bool response_store_copy_items(ResponseStore *store, Text id, TextBuffer *out);
bool response_store_copy_item(ResponseStore *store, Text id, size_t index, TextBuffer *out);

bool response_store_delete(ResponseStore *store, Text id);

#endif
