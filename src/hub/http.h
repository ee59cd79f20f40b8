/* One HTTP request and its redirects. This is all that knows libcurl. */
#ifndef HUB_HTTP_H
#define HUB_HTTP_H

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

/* What the headers of a reply say about a file. The hub says it of a large file in the redirect to
 * its storage, whose own headers then do not count. Nothing here has been checked. */
typedef struct FileHeaders {
    char commit[SHA256_DIGITS], etag[2 * SHA256_DIGITS], size[24]; /* Empty if not stated. */
} FileHeaders;

typedef struct Reply {
    long status;         /* 0 if the exchange broke down. */
    char breakdown[256]; /* Then, how. */
    Origin origin;       /* Who replied. */
    bool from_hub;       /* Whether that is the endpoint, the only one to be sent the token. */
    char error_code[32]; /* X-Error-Code. */
    long retry_after;    /* The seconds that the server asks us to wait, or 0. */
    Path next_page;      /* Empty on the last page. */
    FileHeaders file;
} Reply;

/* `settings` and `progress` must outlive *out. */
gander_status http_open(const HubSettings *settings, const gander_progress *progress, Http **out,
                        gander_error *err);
void http_close(Http *http);

/* Fails only where trying again cannot help. A refusal or a broken connection is a Reply. */
gander_status http_send(Http *http, const Request *request, Reply *reply, gander_error *err);

#endif
