/* One HTTP request with its redirects, and the check of a download's hash. Nothing else in gander
 * uses libcurl or OpenSSL. */
#ifndef HUB_HTTP_H
#define HUB_HTTP_H

#include "hub/cache.h"
#include "hub/settings.h"

typedef struct Http Http;

typedef char Origin[300]; /* scheme://host[:port], which holds no password or signature. */

/* Where the body of a successful reply goes. */
typedef struct Body {
    /* Offsets run on from `received`, or from 0 if the server starts again. */
    gander_status (*write)(void *user, uint64_t offset, const void *bytes, size_t size,
                           gander_error *err);
    void *user;
    uint64_t received;
    uint64_t total; /* 0 if unknown. Only a body of known size is resumed. */
    bool is_prefix; /* Only the first `total` bytes of a longer file are wanted. */
} Body;

typedef struct Request {
    const char *url;
    const char *task; /* For progress reports. */
    double timeout;   /* The longest silence, in seconds. */
    Body *body;       /* NULL asks for the headers alone. */
    bool anonymous;   /* Send no token. */
} Request;

/* What a reply's headers say about a file. For a large file, the hub sends them with its redirect
 * to storage, and the storage server's own headers are then ignored. None has been checked. */
typedef struct FileHeaders {
    char commit[SHA256_DIGITS], etag[2 * SHA256_DIGITS], size[24]; /* Empty if not stated. */
} FileHeaders;

typedef struct Reply {
    long status;         /* 0 if the connection failed. */
    char failure[256];   /* The cause, if it failed. */
    Origin origin;       /* Who replied. */
    bool from_hub;       /* The endpoint replied. Only it is sent the token. */
    char error_code[32]; /* X-Error-Code. */
    long retry_after;    /* The seconds that the server asks us to wait, or 0. */
    Path next_page;      /* Empty on the last page. */
    FileHeaders file;
} Reply;

/* `settings` and `progress` must outlive *out. */
gander_status http_open(const HubSettings *settings, const gander_progress *progress, Http **out,
                        gander_error *err);
void http_close(Http *http);

/* Fails only where trying again cannot help. A refusal or a broken connection counts as success
 * here, and is described in *reply. */
gander_status http_send(Http *http, const Request *request, Reply *reply, gander_error *err);

/* Reads `stream`, which is open on `path`, and tells whether it has the hash that `file` lists. */
gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err);

#endif
