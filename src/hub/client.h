/* Requests to the hub about one repository. A request is tried again where that may help, and its
 * failure is explained where not. */
#ifndef HUB_CLIENT_H
#define HUB_CLIENT_H

#include "hub/http.h"

typedef struct Client {
    const HubName *name;
    const gander_progress *progress;
    HubSettings settings;
    Http *http;
    bool fails_fast;    /* Try once, briefly: a cached model will do, or the hub seems down. */
    bool anonymous;     /* The hub has refused the token, and answers without it. */
    bool gave_up;       /* The last request was refused, or got no reply. */
    bool may_fall_back; /* The last request failed, but another Route may succeed. */
} Client;

/* Sends nothing yet. `client` must not move until it is closed. */
gander_status client_open(Client *client, const HubName *name, const gander_progress *progress,
                          gander_error *err);
void client_close(Client *client);

/* The commit that the name's revision stands for. */
gander_status api_find_commit(Client *client, Commit out, gander_error *err);

/* Fills the empty `out` with a sorted listing. Every file in it is valid. */
gander_status api_list_files(Client *client, const char *revision, Listing *out, gander_error *err);

/* What a HEAD request says about one file. Every mirror gives this, since transformers needs it. */
typedef struct Probe {
    bool found;
    Commit commit;
    char hash[SHA256_DIGITS + 1]; /* SHA-256, or git's hash, which is shorter. */
    bool is_unverifiable;         /* The ETag is no hash, so `hash` is derived from it. */
    uint64_t size;
} Probe;

/* Asks about `path` in the name's revision. A file that is not there is no failure. */
gander_status api_probe_file(Client *client, const char *path, Probe *out, gander_error *err);

/* Reads more of a file into `bytes`, which holds its first `have` bytes, until it holds `want`. */
gander_status api_read_prefix(Client *client, const char *revision, const RepoFile *file,
                              void *bytes, size_t have, size_t want, gander_error *err);

/* Downloads a file, which appears as `blob` only once its hash is right. The caller holds the
 * blob's lock. After a failure, the next call resumes the download. */
gander_status download_blob(Client *client, const char *revision, const RepoFile *file,
                            const char *blob, gander_error *err);

#endif
