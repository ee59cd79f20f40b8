#include "hub/http.h"

#if GANDER_HUB

#include "base/machine.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <openssl/evp.h>

enum { MAX_REDIRECTS = 10 };

struct Http {
    const HubSettings *settings;
    const gander_progress *progress;
    CURL *curl; /* Reused, so that connections are. */
    Origin hub;
};

/* What libcurl's callbacks share during one exchange. */
typedef struct Transfer {
    Http *http;
    const Request *request;
    Reply *reply;
    FileHeaders own; /* ETag and Content-Length, which describe a file only in the last reply. */
    bool body_started, stalled, has_enough;
    double last_heard;
    gander_status status; /* Why a callback gave up. */
    gander_error *err;
} Transfer;

/* Fails for anything but HTTP, so no redirect can reach a local file. */
static gander_status find_origin(const char *url, const char *source, Origin out, gander_error *err)
{
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    CURLUcode code = parts ? curl_url_set(parts, CURLUPART_URL, url, 0) : CURLUE_OUT_OF_MEMORY;
    if (code == CURLUE_OK)
        code = curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0);
    if (code == CURLUE_OK)
        code = curl_url_get(parts, CURLUPART_HOST, &host, 0);
    if (code == CURLUE_OK)
        code = curl_url_get(parts, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
    bool is_valid = (code == CURLUE_OK || code == CURLUE_NO_PORT) && scheme &&
                    (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0) &&
                    (size_t)snprintf(out, sizeof(Origin), "%s://%s%s%s", scheme, host,
                                     port ? ":" : "", port ? port : "") < sizeof(Origin);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    if (code == CURLUE_OUT_OF_MEMORY)
        return FAIL_MEMORY(err);
    if (!is_valid)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "%s gives no http:// or https:// address; set HF_ENDPOINT to a working hub",
                    source);
    return GANDER_OK;
}

/* The value in `line` if it is the header `name`, and otherwise NULL. */
static const char *header_value(const char *line, const char *name)
{
    size_t length = strlen(name);
    if (!caseless_starts_with(line, name) || line[length] != ':')
        return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

/* Reads a header like: <URL>; rel="prev", <URL>; rel="next" */
static void read_links(const char *links, Reply *reply)
{
    for (const char *link = strchr(links, '<'); link; link = strchr(link + 1, '<')) {
        size_t length = strcspn(link + 1, ">");
        const char *rest = link + 1 + length, *next = strstr(rest, "rel=\"next\"");
        if (next && next < rest + strcspn(rest, "<"))
            snprintf(reply->next_page, sizeof reply->next_page, "%.*s", (int)length, link + 1);
    }
}

/* Keeps the first value that a chain of redirects gives for the header `name`. */
static void keep_header(const char *line, const char *name, char *out, size_t size)
{
    const char *value = header_value(line, name);
    if (value && !*out)
        snprintf(out, size, "%s", value);
}

static void read_file_headers(const char *line, Transfer *transfer)
{
    FileHeaders *linked = &transfer->reply->file, *own = &transfer->own;
    keep_header(line, "X-Repo-Commit", linked->commit, sizeof linked->commit);
    keep_header(line, "X-Linked-Etag", linked->etag, sizeof linked->etag);
    keep_header(line, "X-Linked-Size", linked->size, sizeof linked->size);
    if (strncmp(line, "HTTP/", strlen("HTTP/")) == 0) /* A proxy's reply may have come first. */
        *own = (FileHeaders){0};
    keep_header(line, "ETag", own->etag, sizeof own->etag);
    keep_header(line, "Content-Length", own->size, sizeof own->size);
}

static size_t on_header(char *bytes, size_t one, size_t size, void *user)
{
    Transfer *transfer = user;
    Reply *reply = transfer->reply;
    transfer->last_heard = seconds_now();
    char line[2 * sizeof(Path)];
    snprintf(line, sizeof line, "%.*s", (int)size, bytes);
    line[strcspn(line, "\r\n")] = '\0';

    const char *code = header_value(line, "X-Error-Code"), *links = header_value(line, "Link");
    const char *limit = header_value(line, "RateLimit"), *wait = header_value(line, "Retry-After");
    const char *reset = limit ? strstr(limit, "t=") : NULL; /* As in: "api";r=0;t=55 */
    if (code)
        snprintf(reply->error_code, sizeof reply->error_code, "%s", code);
    if (links)
        read_links(links, reply);
    if (wait || reset)
        reply->retry_after = strtol(wait ? wait : reset + 2, NULL, 10);
    read_file_headers(line, transfer);
    return one * size;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *user)
{
    Transfer *transfer = user;
    Body *body = transfer->request->body;
    long status = 0;
    curl_easy_getinfo(transfer->http->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status != 200 && status != 206)
        /* An error page is dropped and counts as silence, so that an endless one times out. */
        return one * size;
    if (!transfer->body_started && status == 200)
        body->received = 0;
    transfer->body_started = true;
    /* A server that ignores the range is hung up on once it has sent what was asked for. */
    transfer->has_enough = body->is_prefix && size > body->total - body->received;
    if (transfer->has_enough)
        size = body->total - body->received;
    transfer->status = body->write(body->user, body->received, bytes, size, transfer->err);
    if (transfer->status != GANDER_OK)
        return 0;
    body->received += size;
    transfer->last_heard = seconds_now();
    return transfer->has_enough ? 0 : one * size;
}

/* libcurl calls this at least once a second, whether or not anything arrives. */
static int on_tick(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_put, curl_off_t put)
{
    (void)to_get, (void)got, (void)to_put, (void)put;
    Transfer *transfer = user;
    const Request *request = transfer->request;
    uint64_t total = request->body ? request->body->total : 0;
    if (transfer->status == GANDER_OK)
        transfer->status =
            progress_report(transfer->http->progress, request->task,
                            total ? request->body->received : 0, total, transfer->err);
    transfer->stalled = seconds_now() - transfer->last_heard > request->timeout;
    return transfer->status != GANDER_OK || transfer->stalled;
}

/* The file of certificate authorities, or NULL for libcurl's default. A wheel's libcurl was built
 * for another system, so its default may not exist here. */
static const char *certificates_file(const HubSettings *settings)
{
    static const char *const places[] = {"/etc/ssl/certs/ca-certificates.crt",
                                         "/etc/pki/tls/certs/ca-bundle.crt",
                                         "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
    if (settings->ca_file || !built_in || path_exists(built_in))
        return settings->ca_file;
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (path_exists(places[i]))
            return places[i];
    return NULL;
}

/* Returns false if there is no memory for an option. */
static bool set_options(Transfer *transfer, const char *url)
{
    CURL *curl = transfer->http->curl;
    const HubSettings *settings = transfer->http->settings;
    const Body *body = transfer->request->body;
    char range[48] = "";
    if (body && body->is_prefix)
        snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, body->received, body->total - 1);
    else if (body && body->total > 0 && body->received > 0)
        snprintf(range, sizeof range, "%" PRIu64 "-", body->received);
    bool sign = transfer->reply->from_hub && settings->token[0] && !transfer->request->anonymous;
    const char *ca_file = certificates_file(settings);

    curl_easy_reset(curl);
#define SET(option, value) (curl_easy_setopt(curl, CURLOPT_##option, value) == CURLE_OK)
    return SET(URL, url) && SET(NOBODY, (long)!body) && SET(RANGE, *range ? range : NULL) &&
           SET(USERAGENT, "gander/" GANDER_VERSION) && SET(ACCEPT_ENCODING, "identity") &&
           SET(NOSIGNAL, 1L) && SET(NOPROGRESS, 0L) && SET(BUFFERSIZE, 256L << 10) &&
           SET(HEADERFUNCTION, on_header) && SET(HEADERDATA, transfer) &&
           SET(WRITEFUNCTION, on_body) && SET(WRITEDATA, transfer) &&
           SET(XFERINFOFUNCTION, on_tick) && SET(XFERINFODATA, transfer) &&
           (!sign || (SET(HTTPAUTH, CURLAUTH_BEARER) && SET(XOAUTH2_BEARER, settings->token))) &&
           (!ca_file || SET(CAINFO, ca_file)) &&
           (!settings->ca_folder || SET(CAPATH, settings->ca_folder));
#undef SET
}

/* One request to one server. */
static gander_status exchange(Http *http, const Request *request, const char *url, Reply *reply,
                              gander_error *err)
{
    *reply = (Reply){.file = reply->file};
    TRY(find_origin(url, "a redirect or link from the hub", reply->origin, err));
    reply->from_hub = caseless_equals(reply->origin, http->hub);
    Transfer transfer = {http, request, reply, .last_heard = seconds_now(), .err = err};
    CURLcode code =
        set_options(&transfer, url) ? curl_easy_perform(http->curl) : CURLE_OUT_OF_MEMORY;
    TRY(transfer.status);
    if (code == CURLE_OUT_OF_MEMORY)
        return FAIL_MEMORY(err);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "cannot verify the certificate of %s; set SSL_CERT_FILE to a file that holds "
                    "its authority's certificate",
                    reply->origin);
    if (code == CURLE_OK || transfer.has_enough)
        curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &reply->status);
    else if (transfer.stalled)
        snprintf(reply->failure, sizeof reply->failure, "silent for %g s", request->timeout);
    else
        snprintf(reply->failure, sizeof reply->failure, "%s", curl_easy_strerror(code));
    if (reply->status == 200 && !reply->file.etag[0])
        memcpy(reply->file.etag, transfer.own.etag, sizeof reply->file.etag);
    if (reply->status == 200 && !reply->file.size[0])
        memcpy(reply->file.size, transfer.own.size, sizeof reply->file.size);
    return GANDER_OK;
}

/* gander follows redirects itself, so that only the hub is ever sent the token. */
gander_status http_send(Http *http, const Request *request, Reply *reply, gander_error *err)
{
    *reply = (Reply){0};
    TRY(exchange(http, request, request->url, reply, err));
    for (int redirects = 0; reply->status / 100 == 3; redirects++) {
        /* The redirect has every header that is needed, and a signed address may refuse a HEAD
         * request. */
        if (!request->body && reply->file.etag[0] && reply->file.size[0]) {
            reply->status = 200;
            break;
        }
        const char *location = NULL;
        curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_URL, &location);
        if (!location || redirects == MAX_REDIRECTS)
            return FAIL(err, GANDER_ERROR_NETWORK,
                        "%s redirects to nowhere or in a circle; try again later", reply->origin);
        char *url = strdup(location); /* The next exchange frees libcurl's own. */
        gander_status status = url ? exchange(http, request, url, reply, err) : FAIL_MEMORY(err);
        free(url);
        TRY(status);
    }
    return GANDER_OK;
}

gander_status http_open(const HubSettings *settings, const gander_progress *progress, Http **out,
                        gander_error *err)
{
    *out = NULL;
    Http *http = mem_alloc(1, sizeof *http);
    if (!http || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(http);
        return FAIL_MEMORY(err);
    }
    *http = (Http){.settings = settings, .progress = progress, .curl = curl_easy_init()};
    gander_status status = http->curl
                               ? find_origin(settings->endpoint, "HF_ENDPOINT", http->hub, err)
                               : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        *out = http;
    else
        http_close(http);
    return status;
}

void http_close(Http *http)
{
    if (!http)
        return;
    curl_easy_cleanup(http->curl);
    curl_global_cleanup();
    free(http);
}

enum { PIECE = 1 << 20 };

static bool digest_begin(EVP_MD_CTX *digest, const RepoFile *file)
{
    if (file->sha256)
        return EVP_DigestInit_ex(digest, EVP_sha256(), NULL);
    char header[32]; /* Git hashes this, with its NUL, before the content. */
    snprintf(header, sizeof header, "blob %" PRIu64, file->size);
    return EVP_DigestInit_ex(digest, EVP_sha1(), NULL) &&
           EVP_DigestUpdate(digest, header, strlen(header) + 1);
}

static bool digest_finish(EVP_MD_CTX *digest, char hash[SHA256_DIGITS + 1])
{
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    if (!EVP_DigestFinal_ex(digest, bytes, &size))
        return false;
    for (size_t i = 0; i < size; i++)
        snprintf(hash + 2 * i, 3, "%02x", bytes[i]);
    return true;
}

gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err)
{
    Path task;
    TRY(path_format(task, err, "checking %s", path_file_name(file->path)));
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    void *piece = malloc(PIECE);
    gander_status status =
        digest && piece && digest_begin(digest, file) ? GANDER_OK : FAIL_MEMORY(err);
    rewind(stream);
    for (uint64_t done = 0; status == GANDER_OK && !feof(stream);) {
        size_t size = fread(piece, 1, PIECE, stream);
        done += size;
        if (ferror(stream))
            status = FAIL_ERRNO(err, "read", path);
        else if (!EVP_DigestUpdate(digest, piece, size))
            status = FAIL_MEMORY(err);
        else if (file->size > PIECE)
            status = progress_report(progress, task, done, file->size, err);
    }
    char hash[SHA256_DIGITS + 1] = "";
    if (status == GANDER_OK && !digest_finish(digest, hash))
        status = FAIL_MEMORY(err);
    *matches = strcmp(hash, blob_name(file)) == 0;
    free(piece);
    EVP_MD_CTX_free(digest);
    return status;
}

#else /* Without libcurl and OpenSSL, the hub is out of reach, but the cache still works. */

static gander_status refuse(gander_error *err)
{
    return FAIL(err, GANDER_ERROR_NETWORK,
                "this build cannot download; give a local path, or build with -DGANDER_HUB=ON");
}

gander_status http_open(const HubSettings *settings, const gander_progress *progress, Http **out,
                        gander_error *err)
{
    (void)settings, (void)progress;
    *out = NULL;
    return refuse(err);
}

void http_close(Http *http)
{
    (void)http;
}

gander_status http_send(Http *http, const Request *request, Reply *reply, gander_error *err)
{
    (void)http, (void)request, (void)reply;
    return refuse(err);
}

gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err)
{
    (void)stream, (void)path, (void)file, (void)progress, (void)matches;
    return refuse(err);
}

#endif
