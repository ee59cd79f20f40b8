#include "hub/api.h"

#include "base/buffer.h"
#include "base/file.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

/* Far above any real repository, so that a broken server cannot keep us for ever. */
enum { MAX_REPLY_SIZE = 32 << 20, MAX_PAGES = 500 };

static const char TASK[] = "asking the hub";

static gander_status fail_nonsense(const char *what, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_NETWORK,
                "the hub sent %s; check HF_ENDPOINT, and that no proxy or login page is in the way",
                what);
}

/* The same, for a reply from which a mirror has left something out. */
static gander_status fail_unanswered(Client *client, const char *what, gander_error *err)
{
    client->unanswered = true;
    return fail_nonsense(what, err);
}

static gander_status write_buffer(void *user, uint64_t offset, const void *bytes, size_t size,
                                  gander_error *err)
{
    TextBuffer *buffer = user;
    if (offset + size > MAX_REPLY_SIZE)
        return fail_nonsense("far too long a reply", err);
    buffer->length = offset; /* A second try begins again. */
    text_buffer_add(buffer, bytes, size);
    return text_buffer_status(buffer, err);
}

static gander_status get_json(Client *client, const char *url, json_type type, Reply *reply,
                              json_object **out, gander_error *err)
{
    *out = NULL;
    TextBuffer buffer = {0};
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
    return fail_unanswered(client, "something other than the JSON expected", err);
}

gander_status api_find_commit(Client *client, Commit out, gander_error *err)
{
    Path url;
    Reply reply;
    json_object *revision;
    TRY(client_api_url(client, "revision", client->name->revision, "", url, err));
    TRY(get_json(client, url, json_type_object, &reply, &revision, err));
    const char *commit = json_member_string(revision, "sha");
    bool sound = is_hash(commit, SHA1_DIGITS);
    if (sound)
        memcpy(out, commit, sizeof(Commit));
    json_object_put(revision);
    return sound ? GANDER_OK : fail_unanswered(client, "an invalid commit", err);
}

/* A gated repository may hide its hashes from strangers. Asking for the file tells if so. */
static gander_status explain_unsound(Client *client, const char *revision, const RepoFile *file,
                                     gander_error *err)
{
    if (!path_stays_inside(file->path))
        return fail_nonsense("an invalid path in its list of files", err);
    if (!file->git_hash)
        return fail_unanswered(client, "a list of files without their hashes", err);
    Path url;
    Reply reply;
    TRY(client_file_url(client, revision, file->path, url, err));
    TRY(client_send(client, (Request){url, TASK, client->settings.metadata_timeout}, &reply, err));
    return error_at(err, fail_nonsense("an invalid hash or size", err), file->path);
}

static gander_status add_page(Client *client, const char *revision, const json_object *page,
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
            return explain_unsound(client, revision, &file, err);
        TRY(listing_add(listing, &file, err));
    }
    return GANDER_OK;
}

gander_status api_list_files(Client *client, const char *revision, Listing *out, gander_error *err)
{
    Path url;
    TRY(client_api_url(client, "tree", revision, "?recursive=true", url, err));
    for (int pages = 0; url[0]; pages++) {
        if (pages == MAX_PAGES)
            return fail_nonsense("a list of files with no end", err);
        Reply reply;
        json_object *page;
        TRY(get_json(client, url, json_type_array, &reply, &page, err));
        gander_status status = add_page(client, revision, page, out, err);
        json_object_put(page);
        TRY(status);
        TRY(path_format(url, err, "%s%s", reply.next_page[0] == '/' ? reply.origin : "",
                        reply.next_page));
    }
    listing_sort(out);
    return GANDER_OK;
}

static bool read_probe(const FileHeaders *headers, const char *path, Probe *out)
{
    const char *etag = headers->etag + strspn(headers->etag, "W/\""); /* As in W/"HASH". */
    char *end;
    out->size = strtoull(headers->size, &end, 10);
    snprintf(out->hash, sizeof out->hash, "%.*s", (int)strcspn(etag, "\""), etag);
    memcpy(out->commit, headers->commit, SHA1_DIGITS);
    out->is_opaque = !is_hash(out->hash, SHA1_DIGITS) && !is_hash(out->hash, SHA256_DIGITS);
    if (out->is_opaque) /* A web server's ETag may be the same for two files, or unfit as a name. */
        snprintf(out->hash, sizeof out->hash, "%016" PRIx64 "%016" PRIx64 "%08" PRIx32,
                 XXH3_64bits(etag, strlen(etag)), XXH3_64bits(path, strlen(path)),
                 (uint32_t)XXH3_64bits(out->commit, SHA1_DIGITS));
    return is_hash(headers->commit, SHA1_DIGITS) && end > headers->size && out->size <= INT64_MAX &&
           *etag;
}

gander_status api_probe_file(Client *client, const char *path, Probe *out, gander_error *err)
{
    *out = (Probe){0};
    Path url;
    Reply reply;
    TRY(client_file_url(client, client->name->revision, path, url, err));
    gander_status status =
        client_send(client, (Request){url, TASK, client->settings.metadata_timeout}, &reply, err);
    if (status == GANDER_ERROR_NOT_FOUND && reply.status == 404 && client->unanswered) {
        client->unanswered = false;
        return GANDER_OK;
    }
    TRY(status);
    out->found = read_probe(&reply.file, path, out);
    return out->found ? GANDER_OK
                      : fail_unanswered(client, "a file without its commit, hash and size", err);
}

static gander_status write_prefix(void *user, uint64_t offset, const void *bytes, size_t size,
                                  gander_error *err)
{
    (void)err;
    memcpy((uint8_t *)user + offset, bytes, size);
    return GANDER_OK;
}

gander_status api_read_prefix(Client *client, const char *revision, const RepoFile *file,
                              void *bytes, size_t have, size_t want, gander_error *err)
{
    Path url, task;
    Reply reply;
    TRY(client_file_url(client, revision, file->path, url, err));
    TRY(path_format(task, err, "the header of %s", path_file_name(file->path)));
    Body body = {write_prefix, bytes, .received = have, .total = want, .is_prefix = true};
    return client_send(client, (Request){url, task, client->settings.download_timeout, &body},
                       &reply, err);
}
