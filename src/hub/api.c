#include "hub/api.h"

#include <string.h>

/* Far above any real repository, so that a broken server cannot keep us for ever. */
enum { MAX_REPLY_SIZE = 32 << 20, MAX_PAGES = 500 };

static const char TASK[] = "asking the hub";

typedef struct Buffer {
    char *bytes;
    size_t capacity;
} Buffer;

static gander_status fail_nonsense(const char *what, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_NETWORK,
                "the hub sent %s; check HF_ENDPOINT, and that no proxy or login page is in the way",
                what);
}

static gander_status write_buffer(void *user, uint64_t offset, const void *bytes, size_t size,
                                  gander_error *err)
{
    Buffer *buffer = user;
    if (offset + size > MAX_REPLY_SIZE)
        return fail_nonsense("far too long a reply", err);
    if (!RESERVE(buffer->bytes, buffer->capacity, offset + size + 1))
        return FAIL_MEMORY(err);
    memcpy(buffer->bytes + offset, bytes, size);
    return GANDER_OK;
}

static gander_status get_json(Client *client, const char *url, json_type type, Reply *reply,
                              json_object **out, gander_error *err)
{
    *out = NULL;
    Buffer buffer = {0};
    Body body = {.write = write_buffer, .user = &buffer};
    Request request = {url, TASK, client->settings.metadata_timeout, &body};
    gander_status status = client_send(client, request, reply, err);
    if (status == GANDER_OK && buffer.bytes &&
        json_parse(buffer.bytes, body.received, url, out, NULL) == GANDER_ERROR_MEMORY)
        status = FAIL_MEMORY(err);
    free(buffer.bytes);
    if (status != GANDER_OK || json_object_is_type(*out, type))
        return status;
    json_object_put(*out);
    return fail_nonsense("something other than the JSON expected", err);
}

static gander_status api_url(const Client *client, const char *question, const char *revision,
                             const char *query, Path out, gander_error *err)
{
    return path_format(out, err, "%s/api/models/%s/%s/%s/%s%s", client->settings.endpoint,
                       client->name->owner, client->name->model, question, revision, query);
}

gander_status api_newest_commit(Client *client, Commit out, gander_error *err)
{
    Path url;
    Reply reply;
    json_object *revision;
    TRY(api_url(client, "revision", "main", "", url, err));
    TRY(get_json(client, url, json_type_object, &reply, &revision, err));
    const char *commit = json_member_string(revision, "sha");
    bool sound = is_hash(commit, SHA1_DIGITS);
    if (sound)
        memcpy(out, commit, sizeof(Commit));
    json_object_put(revision);
    return sound ? GANDER_OK : fail_nonsense("an invalid commit", err);
}

/* A gated repository may hide its hashes from strangers. Asking for the file tells if so. */
static gander_status explain_unsound(Client *client, const char *commit, const RepoFile *file,
                                     gander_error *err)
{
    if (!path_stays_inside(file->path))
        return fail_nonsense("an invalid path in its list of files", err);
    Path url;
    Reply reply;
    TRY(client_file_url(client, commit, file->path, url, err));
    TRY(client_send(client, (Request){url, TASK, client->settings.metadata_timeout}, &reply, err));
    return error_at(err, fail_nonsense("an invalid hash or size", err), file->path);
}

static gander_status add_page(Client *client, const char *commit, const json_object *page,
                              Listing *listing, gander_error *err)
{
    for (size_t i = 0; i < json_object_array_length(page); i++) {
        const json_object *entry = json_object_array_get_idx(page, i);
        const char *type = json_member_string(entry, "type");
        if (!type || strcmp(type, "file") != 0)
            continue;
        RepoFile file = {.path = json_member_string(entry, "path"),
                         .size = listed_size(entry),
                         .git_hash = json_member_string(entry, "oid"),
                         .sha256 = json_member_string(json_member(entry, "lfs"), "oid")};
        if (!repo_file_is_sound(&file))
            return explain_unsound(client, commit, &file, err);
        TRY(listing_add(listing, &file, err));
    }
    return GANDER_OK;
}

gander_status api_list_files(Client *client, const char *commit, Listing *out, gander_error *err)
{
    Path url;
    TRY(api_url(client, "tree", commit, "?recursive=true", url, err));
    for (int pages = 0; url[0]; pages++) {
        if (pages == MAX_PAGES)
            return fail_nonsense("a list of files with no end", err);
        Reply reply;
        json_object *page;
        TRY(get_json(client, url, json_type_array, &reply, &page, err));
        gander_status status = add_page(client, commit, page, out, err);
        json_object_put(page);
        TRY(status);
        TRY(path_format(url, err, "%s%s", reply.next_page[0] == '/' ? reply.origin : "",
                        reply.next_page));
    }
    listing_sort(out);
    return GANDER_OK;
}
