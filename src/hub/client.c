#include "hub/client.h"
#include "base/buffer.h"
#include "base/machine.h"

#include <inttypes.h>
#include <math.h>
#include <xxhash.h>

/* ---- Sending a request ---- */

enum {
    MAX_FAILURES = 4,
    LONGEST_WAIT = 60, /* In seconds. A longer wait is reported as a failure. */
    FAST_TIMEOUT = 2,  /* In seconds. */
};

gander_status client_open(Client *client, const HubName *name, const gander_progress *progress,
                          gander_error *err)
{
    *client = (Client){.name = name, .progress = progress};
    TRY(settings_read(&client->settings, err));
    return http_open(&client->settings, progress, &client->http, err);
}

void client_close(Client *client)
{
    http_close(client->http);
    client->http = NULL;
}

/* It is larger than a Path, so that path_format() refuses a text that filled it. */
typedef struct Escaped {
    char text[sizeof(Path) + sizeof "%00"];
} Escaped;

static Escaped escape(const char *text, bool keep_slashes)
{
    Escaped out = {""};
    for (size_t length = 0; *text && length < sizeof(Path); text++) {
        unsigned char c = (unsigned char)*text;
        bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
                     strchr("0123456789._-", c) || (c == '/' && keep_slashes);
        length += (size_t)snprintf(out.text + length, sizeof "%00", plain ? "%c" : "%%%02X", c);
    }
    return out;
}

static gander_status client_api_url(const Client *client, const char *question,
                                    const char *revision, const char *query, Path out,
                                    gander_error *err)
{
    return path_format(out, err, "%s/api/models/%s/%s/%s/%s%s", client->settings.endpoint,
                       client->name->owner, client->name->model, question,
                       escape(revision, false).text, query);
}

static gander_status client_file_url(const Client *client, const char *revision, const char *path,
                                     Path out, gander_error *err)
{
    return path_format(out, err, "%s/%s/%s/resolve/%s/%s", client->settings.endpoint,
                       client->name->owner, client->name->model, escape(revision, false).text,
                       escape(path, true).text);
}

static bool is_success(const Reply *reply)
{
    return reply->status == 200 || reply->status == 206;
}

static bool is_transient(const Reply *reply)
{
    /* Storage refuses a signed address that has expired, and the next try gets a fresh one. */
    bool expired = reply->status == 403 && !reply->from_hub;
    return expired || reply->status == 0 || reply->status == 408 || reply->status == 429 ||
           reply->status >= 500;
}

static bool denies_access(const Reply *reply)
{
    return reply->from_hub && (reply->status == 401 || reply->status == 403);
}

/* Whether the reply may only mean that this server does not take this kind of request, as many
 * mirrors do not. The hub itself says so when the trouble is with the repository. */
static bool allows_fallback(const Reply *reply)
{
    return reply->from_hub && reply->status >= 400 && reply->status != 429 &&
           strcmp(reply->error_code, "RepoNotFound") != 0 &&
           strcmp(reply->error_code, "GatedRepo") != 0;
}

static gander_status explain_refusal(const Client *client, const Reply *reply, gander_error *err)
{
    bool has_token = client->settings.token[0] != '\0';
    const char *code = reply->error_code;
    if (strcmp(code, "GatedRepo") == 0)
        return FAIL(
            err, GANDER_ERROR_NETWORK,
            "the repository is gated; accept its terms at https://huggingface.co/%s/%s %s",
            client->name->owner, client->name->model,
            has_token
                ? "with the account that your token belongs to, and check that the token is valid"
                : "and set HF_TOKEN to an access token");
    if (strcmp(code, "RevisionNotFound") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "the repository has no branch, tag or commit %s; name one that it has as "
                    "org/repo@REVISION, with %%2F for any slash in it",
                    client->name->revision);
    if (reply->status == 401 || strcmp(code, "RepoNotFound") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s has no such repository, or it is private; check the name, %s",
                    reply->origin,
                    has_token ? "and that your token is valid and may read it" : "or set HF_TOKEN");
    if (reply->status == 404)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s does not have it (HTTP 404); check the name and HF_ENDPOINT",
                    reply->origin);
    return FAIL(err, GANDER_ERROR_NETWORK,
                "%s refuses it (HTTP %ld), as a mirror does for models that it lacks; try another "
                "model, HF_ENDPOINT or HF_TOKEN",
                reply->origin, reply->status);
}

static gander_status explain(const Client *client, const Reply *reply, gander_error *err)
{
    if (reply->status == 0)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "the connection to %s failed (%s); check the network and try again",
                    reply->origin, reply->failure);
    if (reply->status == 429) {
        char when[48] = "later";
        if (reply->retry_after > 0)
            snprintf(when, sizeof when, "in %ld s", reply->retry_after);
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "%s has had too many requests (HTTP 429); try again %s%s", reply->origin, when,
                    client->settings.token[0] ? "" : ", or set HF_TOKEN");
    }
    if (denies_access(reply) || (reply->from_hub && reply->status == 404))
        return explain_refusal(client, reply, err);
    return FAIL(err, GANDER_ERROR_NETWORK, "%s answers HTTP %ld; try again later", reply->origin,
                reply->status);
}

/* An expired token gets even a public model refused, so a refusal is tried again the other way:
 * without the token, or with it if it had been dropped. The way that works is kept. */
static gander_status send_with_or_without_token(Client *client, Request request, Reply *reply,
                                                gander_error *err)
{
    request.anonymous = client->anonymous;
    TRY(http_send(client->http, &request, reply, err));
    if (!denies_access(reply) || !client->settings.token[0])
        return GANDER_OK;
    Reply other;
    request.anonymous = !request.anonymous;
    TRY(http_send(client->http, &request, &other, err));
    if (!denies_access(&other)) {
        *reply = other;
        client->anonymous = request.anonymous;
    }
    return GANDER_OK;
}

/* Succeeds once the whole body has arrived. */
static gander_status client_send(Client *client, Request request, Reply *reply, gander_error *err)
{
    client->may_fall_back = client->gave_up = false;
    if (client->fails_fast)
        request.timeout = fmin(request.timeout, FAST_TIMEOUT);
    const Body *resumable = request.body && request.body->total > 0 ? request.body : NULL;
    uint64_t furthest = resumable ? resumable->received : 0;
    for (int failures = 0;;) {
        TRY(send_with_or_without_token(client, request, reply, err));
        if (is_success(reply)) {
            if (!resumable || resumable->received == resumable->total)
                return GANDER_OK;
            reply->status = 0;
            snprintf(reply->failure, sizeof reply->failure, "the file ends too soon");
        }
        /* A long download may break any number of times, as long as each try gets further. */
        if (resumable && resumable->received > furthest) {
            furthest = resumable->received;
            failures = 0;
        } else {
            failures++;
        }
        /* The hub states its rate limit in other replies too, where it asks for no wait. */
        double asked = reply->status == 429 ? (double)reply->retry_after : 0;
        if (client->fails_fast || !is_transient(reply) || failures == MAX_FAILURES ||
            asked > LONGEST_WAIT) {
            client->gave_up = true;
            client->may_fall_back = allows_fallback(reply);
            return explain(client, reply, err);
        }
        TRY(progress_wait(fmax(asked, ldexp(0.1, failures)), client->progress,
                          "waiting to try again", err));
    }
}

/* ---- Asking about commits and files ---- */

/* These are far above any real repository. They keep a broken server from holding us for ever. */
enum { MAX_REPLY_SIZE = 32 << 20, MAX_PAGES = 500 };

static const char TASK[] = "asking the hub";

static gander_status fail_bad_reply(const char *what, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_NETWORK,
                "the hub sent %s; check HF_ENDPOINT, and that no proxy or login page is in the way",
                what);
}

/* The same, for a reply that a mirror has left incomplete, so that another Route is tried. */
static gander_status fail_with_fallback(Client *client, const char *what, gander_error *err)
{
    client->may_fall_back = true;
    return fail_bad_reply(what, err);
}

static gander_status write_buffer(void *user, uint64_t offset, const void *bytes, size_t size,
                                  gander_error *err)
{
    TextBuffer *buffer = user;
    if (offset + size > MAX_REPLY_SIZE)
        return fail_bad_reply("far too long a reply", err);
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
    return fail_with_fallback(client, "something other than the JSON expected", err);
}

gander_status api_find_commit(Client *client, Commit out, gander_error *err)
{
    Path url;
    Reply reply;
    json_object *revision;
    TRY(client_api_url(client, "revision", client->name->revision, "", url, err));
    TRY(get_json(client, url, json_type_object, &reply, &revision, err));
    const char *commit = json_member_string(revision, "sha");
    bool is_valid = is_hash(commit, SHA1_DIGITS);
    if (is_valid)
        memcpy(out, commit, sizeof(Commit));
    json_object_put(revision);
    return is_valid ? GANDER_OK : fail_with_fallback(client, "an invalid commit", err);
}

/* A gated repository may hide its hashes from users without access. A request for the file shows
 * whether that is the cause. */
static gander_status explain_invalid(Client *client, const char *revision, const RepoFile *file,
                                     gander_error *err)
{
    if (!path_stays_inside(file->path))
        return fail_bad_reply("an invalid path in its list of files", err);
    if (!file->git_hash)
        return fail_with_fallback(client, "a list of files without their hashes", err);
    Path url;
    Reply reply;
    TRY(client_file_url(client, revision, file->path, url, err));
    TRY(client_send(client, (Request){url, TASK, client->settings.metadata_timeout}, &reply, err));
    return error_at(err, fail_bad_reply("an invalid hash or size", err), file->path);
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
        if (!repo_file_is_valid(&file))
            return explain_invalid(client, revision, &file, err);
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
            return fail_bad_reply("a list of files with no end", err);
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
    out->is_unverifiable = !is_hash(out->hash, SHA1_DIGITS) && !is_hash(out->hash, SHA256_DIGITS);
    if (out->is_unverifiable) /* Two files may share an ETag, and it may be no valid file name. */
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
    if (status == GANDER_ERROR_NOT_FOUND && reply.status == 404 && client->may_fall_back) {
        client->may_fall_back = false;
        return GANDER_OK;
    }
    TRY(status);
    out->found = read_probe(&reply.file, path, out);
    return out->found ? GANDER_OK
                      : fail_with_fallback(client, "a file without its commit, hash and size", err);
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

/* ---- Downloading a file ---- */

typedef struct Download {
    Client *client;
    const RepoFile *file;
    Path url;
    Path partial; /* Not ".incomplete": huggingface_hub takes those for its own. */
    FILE *stream;
} Download;

static gander_status truncate_to(const Download *download, uint64_t size, gander_error *err)
{
    if (!stream_truncate(download->stream, size))
        return FAIL_ERRNO(err, "write", download->partial);
    return GANDER_OK;
}

static gander_status write_partial(void *user, uint64_t offset, const void *bytes, size_t size,
                                   gander_error *err)
{
    const Download *download = user;
    if (offset + size > download->file->size) {
        TRY(truncate_to(download, 0, err));
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "the hub sends more than the %" PRIu64 " bytes that it listed; try again later",
                    download->file->size);
    }
    if (offset == 0)
        TRY(truncate_to(download, 0, err));
    if (fseek(download->stream, (long)offset, SEEK_SET) != 0 ||
        fwrite(bytes, 1, size, download->stream) != size)
        return FAIL_ERRNO(err, "write", download->partial);
    return GANDER_OK;
}

/* Fails at once if the rest of the file would not fit on the disk. */
static gander_status check_room(const Download *download, uint64_t needed, gander_error *err)
{
    uint64_t room = stream_free_space(download->stream);
    if (needed <= room)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_IO,
                "it needs %.1f MB, but the cache's disk has %.1f MB free; free some space, or set "
                "HF_HUB_CACHE to a folder on another disk",
                (double)needed / 1e6, (double)room / 1e6);
}

/* Fetches the file from byte `start` on, and then checks the hash of all of it. */
static gander_status fetch_and_check(Download *download, uint64_t start, bool *is_valid,
                                     gander_error *err)
{
    Client *client = download->client;
    const RepoFile *file = download->file;
    TRY(truncate_to(download, start, err));
    if (start < file->size) {
        TRY(check_room(download, file->size - start, err));
        Body body = {write_partial, download, .received = start, .total = file->size};
        Request request = {download->url, path_file_name(file->path),
                           client->settings.download_timeout, &body};
        Reply reply;
        TRY(client_send(client, request, &reply, err));
        TRY(progress_report(client->progress, request.task, file->size, file->size, err));
    }
    *is_valid = file->is_unverifiable;
    if (*is_valid)
        return GANDER_OK;
    return digest_check(download->stream, download->partial, file, client->progress, is_valid, err);
}

static gander_status fill_partial(Download *download, gander_error *err)
{
    uint64_t kept = stream_info(download->stream).stamp.size;
    uint64_t start = kept <= download->file->size ? kept : 0;
    bool is_valid = false;
    TRY(fetch_and_check(download, start, &is_valid, err));
    if (!is_valid && start > 0) /* The damage may be in what an earlier run left. */
        TRY(fetch_and_check(download, 0, &is_valid, err));
    if (!is_valid) {
        TRY(truncate_to(download, 0, err));
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "what arrived does not match its hash, and was discarded; try again, or use "
                    "another HF_ENDPOINT");
    }
    return stream_sync(download->stream) ? GANDER_OK : FAIL_ERRNO(err, "write", download->partial);
}

gander_status download_blob(Client *client, const char *revision, const RepoFile *file,
                            const char *blob, gander_error *err)
{
    Download download = {.client = client, .file = file};
    TRY(client_file_url(client, revision, file->path, download.url, err));
    TRY(path_format(download.partial, err, "%s.gander-part", blob));
    TRY(path_make_folders(blob, 0777, err));
    if (!(download.stream = stream_open_or_create(download.partial, 0666)))
        return FAIL_ERRNO(err, "write", download.partial);
    gander_status status = fill_partial(&download, err);
    if (status == GANDER_OK && rename(download.partial, blob) != 0)
        status = FAIL_ERRNO(err, "write", blob);
    if (status != GANDER_OK && stream_info(download.stream).stamp.size == 0)
        remove(download.partial);
    fclose(download.stream);
    return status;
}
