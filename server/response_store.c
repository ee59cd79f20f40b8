#include "response_store.h"

enum { MAX_BYTES = STORED_RESPONSE_MIB << 20 };

typedef struct StoredResponse {
    TAILQ_ENTRY(StoredResponse) link;
    Id id;
    ResponseTexts texts;
    size_t size;
    char bytes[];
} StoredResponse;

void response_store_init(ResponseStore *store)
{
    *store = (ResponseStore){MUTEX_INITIALIZER};
    TAILQ_INIT(&store->responses);
}

static StoredResponse *forget(ResponseStore *store, StoredResponse *r) /* Returns the next. */
{
    StoredResponse *next = TAILQ_NEXT(r, link);
    TAILQ_REMOVE(&store->responses, r, link);
    store->count--;
    store->bytes -= r->size;
    free(r);
    return next;
}

void response_store_free(ResponseStore *store)
{
    for (StoredResponse *r = TAILQ_FIRST(&store->responses); r;)
        r = forget(store, r);
}

static Text copy_to(char **end, Text text)
{
    Text copy = {memcpy(*end, text.bytes, text.length), text.length};
    *end += text.length;
    return copy;
}

void response_store_add(ResponseStore *store, Id id, const ResponseTexts *texts)
{
    size_t size = sizeof(StoredResponse) + texts->response.length + texts->input.length +
                  texts->output.length;
    StoredResponse *r = size <= MAX_BYTES ? malloc(size) : NULL;
    if (!r)
        return;
    *r = (StoredResponse){.id = id, .size = size};
    char *end = r->bytes;
    r->texts.response = copy_to(&end, texts->response);
    r->texts.input = copy_to(&end, texts->input);
    r->texts.output = copy_to(&end, texts->output);
    mutex_lock(&store->lock);
    for (StoredResponse *oldest = TAILQ_FIRST(&store->responses);
         oldest && (store->count == MAX_STORED_RESPONSES || store->bytes + size > MAX_BYTES);)
        oldest = forget(store, oldest);
    TAILQ_INSERT_TAIL(&store->responses, r, link);
    store->count++;
    store->bytes += size;
    mutex_unlock(&store->lock);
}

/* Finds a response, and marks it as the latest used. The caller holds the lock. */
static StoredResponse *use(ResponseStore *store, Text id)
{
    StoredResponse *r = TAILQ_FIRST(&store->responses);
    while (r && !text_is(id, r->id.text))
        r = TAILQ_NEXT(r, link);
    if (r) {
        TAILQ_REMOVE(&store->responses, r, link);
        TAILQ_INSERT_TAIL(&store->responses, r, link);
    }
    return r;
}

bool response_store_copy(ResponseStore *store, Text id, TextBuffer *out)
{
    mutex_lock(&store->lock);
    const StoredResponse *r = use(store, id);
    if (r)
        text_buffer_append(out, r->texts.response);
    mutex_unlock(&store->lock);
    return r;
}

/* Appends the items of the output from `first` to before `end`. Returns whether there were any. */
static bool copy_output(const StoredResponse *r, size_t first, size_t end, TextBuffer *out)
{
    size_t index = 0;
    for (Text rest = r->texts.output; rest.length && index < end; index++) {
        Text item = text_of(rest.bytes);
        rest = text_from(rest, item.length + 1);
        if (index >= first) {
            text_buffer_append(out, item);
            append_string(out, ", ");
        }
    }
    return index > first;
}

bool response_store_copy_items(ResponseStore *store, Text id, TextBuffer *out)
{
    mutex_lock(&store->lock);
    const StoredResponse *r = use(store, id);
    if (r) {
        text_buffer_append(out, r->texts.input);
        copy_output(r, 0, SIZE_MAX, out);
    }
    mutex_unlock(&store->lock);
    return r;
}

bool response_store_copy_item(ResponseStore *store, Text id, size_t index, TextBuffer *out)
{
    mutex_lock(&store->lock);
    const StoredResponse *r = use(store, id);
    bool is_found = r && copy_output(r, index, index + 1, out);
    mutex_unlock(&store->lock);
    return is_found;
}

bool response_store_delete(ResponseStore *store, Text id)
{
    mutex_lock(&store->lock);
    StoredResponse *r = use(store, id);
    bool is_found = r;
    if (r)
        forget(store, r);
    mutex_unlock(&store->lock);
    return is_found;
}
