/* The questions put to the hub: which commit a revision is, what files it has, and what one of
 * those holds. */
#ifndef HUB_API_H
#define HUB_API_H

#include "hub/client.h"
#include "hub/listing.h"

/* The commit that the name's revision stands for. */
gander_status api_find_commit(Client *client, Commit out, gander_error *err);

/* Fills the empty `out`, sorted, with files that are all sound. */
gander_status api_list_files(Client *client, const char *revision, Listing *out, gander_error *err);

/* What the headers of one file say. Every mirror gives these, as transformers needs no more. */
typedef struct Probe {
    bool found;
    Commit commit;
    char hash[SHA256_DIGITS + 1]; /* SHA-256, or git's hash, which is shorter. */
    bool is_opaque;               /* The ETag is neither, and `hash` is made from it. */
    uint64_t size;
} Probe;

/* Asks about `path` in the name's revision. A file that is not there is no failure. */
gander_status api_probe_file(Client *client, const char *path, Probe *out, gander_error *err);

/* Reads more of a file into `bytes`, which holds its first `have` bytes, until it holds `want`. */
gander_status api_read_prefix(Client *client, const char *revision, const RepoFile *file,
                              void *bytes, size_t have, size_t want, gander_error *err);

#endif
