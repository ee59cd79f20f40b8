/* One repository's part of the Hugging Face cache, which other programs use at the same time.
 *
 *     models--OWNER--MODEL/blobs/HASH              the content of a file
 *                          snapshots/COMMIT/PATH   a relative link to a blob
 *                          trees/COMMIT.json       all the files of that commit, cached or not
 *                          refs/REVISION           the commit in use for a branch or a git tag
 *     .locks/models--OWNER--MODEL/HASH.lock        held by whoever writes that blob
 */
#ifndef HUB_CACHE_H
#define HUB_CACHE_H

#include "base/json.h"
#include "format/names.h"
#include "hub/name.h"

typedef struct RepoFile {
    const char *path;
    uint64_t size;
    const char *git_hash; /* NULL for a scanned file, or a large one that was probed. */
    const char *sha256;   /* NULL unless the file is a large one, kept outside git. */
    bool is_unverifiable; /* Its hash comes from an ETag, and cannot check the content. */
    bool wanted;
} RepoFile;

/* A zeroed Listing is empty. */
typedef struct Listing {
    RepoFile *files;
    size_t count, capacity;
    Arena strings;
} Listing;

static inline bool is_weights(const RepoFile *file)
{
    return names_weights(file->path);
}

/* The hash of a file's content, which also names its blob in the cache. */
static inline const char *blob_name(const RepoFile *file)
{
    return file->sha256 ? file->sha256 : file->git_hash;
}

/* An entry's "size", or UINT64_MAX if that is no size. */
uint64_t listed_size(const json_object *entry);

/* Whether a file has a size, and a path and hashes that cannot lead out of the cache. */
bool repo_file_is_valid(const RepoFile *file);

gander_status listing_add(Listing *listing, const RepoFile *file, gander_error *err);
void listing_sort(Listing *listing);
RepoFile *listing_find(const Listing *sorted, const char *path); /* NULL when absent. */
void listing_free(Listing *listing);

/* The file that best suits a GGUF model as its vision tower, or NULL. */
const RepoFile *listing_find_tower(const Listing *listing, const char *model_path);

/* Lists the files under `folder`, sorted, for a snapshot whose listing is not recorded. */
gander_status listing_scan(Listing *out, const char *folder, gander_error *err);

typedef struct Cache {
    Path folder, locks;
    const char *revision; /* The branch, tag or commit that was asked for. */
} Cache;

/* Creates nothing. `name` must outlive *out. */
gander_status cache_locate(Cache *out, const HubName *name, gander_error *err);

gander_status cache_blob_path(const Cache *cache, const RepoFile *file, Path out,
                              gander_error *err);

/* An empty `path` gives the snapshot's own folder. */
gander_status cache_snapshot_path(const Cache *cache, const char *commit, const char *path,
                                  Path out, gander_error *err);

/* A revision that is a whole commit stands for itself, and has no file. */
gander_status cache_read_ref(const Cache *cache, Commit out, gander_error *err);
gander_status cache_write_ref(const Cache *cache, const char *commit, gander_error *err);

/* A commit's listing is recorded as huggingface_hub records it. Reading gives a sorted listing,
 * which is empty if the record is missing or damaged. */
gander_status cache_read_listing(const Cache *cache, const char *commit, Listing *out,
                                 gander_error *err);
gander_status cache_write_listing(const Cache *cache, const char *commit, const Listing *listing,
                                  gander_error *err);

/* Waits for the right to write a file's blob. Closing *lock gives it up. On a file system without
 * locks, the hash check is the only guard. */
gander_status cache_lock(const Cache *cache, const RepoFile *file, const gander_progress *progress,
                         FILE **lock, gander_error *err);

/* Makes `entry`, the file's path in a snapshot, lead to its blob. */
gander_status cache_link(const Cache *cache, const RepoFile *file, const char *entry,
                         gander_error *err);

#endif
