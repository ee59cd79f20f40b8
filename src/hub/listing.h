/* The files of a repository at one commit. */
#ifndef HUB_LISTING_H
#define HUB_LISTING_H

#include "base/json.h"
#include "base/memory.h"

typedef struct RepoFile {
    const char *path;
    uint64_t size;
    const char
        *git_hash; /* NULL if the file was found by listing_scan(), or is large and was probed. */
    const char *sha256; /* NULL unless the file is a large one, kept outside git. */
    bool is_opaque;     /* Its "hash" only tells it from other versions, and checks nothing. */
    bool wanted;
} RepoFile;

/* A zeroed Listing is empty. */
typedef struct Listing {
    RepoFile *files;
    size_t count, capacity;
    Arena strings;
} Listing;

/* The hash of a file's content, which also names its blob in the cache. */
static inline const char *blob_name(const RepoFile *file)
{
    return file->sha256 ? file->sha256 : file->git_hash;
}

/* An entry's "size", or UINT64_MAX if that is no size. */
uint64_t listed_size(const json_object *entry);

/* Whether a file has a size, and a path and hashes that cannot lead out of the cache. */
bool repo_file_is_sound(const RepoFile *file);

bool is_weights(const RepoFile *file);

gander_status listing_add(Listing *listing, const RepoFile *file, gander_error *err);
void listing_sort(Listing *listing);
RepoFile *listing_find(const Listing *sorted, const char *path); /* NULL when absent. */
void listing_free(Listing *listing);

/* The form in which huggingface_hub records a listing. Reading gives a sorted one, or after a
 * failure an empty one. */
gander_status listing_read(Listing *out, const char *path, gander_error *err);
gander_status listing_write(const Listing *listing, const char *path, gander_error *err);

/* Lists, sorted, what `folder` holds: all that is known of a snapshot that has no record. */
gander_status listing_scan(Listing *out, const char *folder, gander_error *err);

#endif
