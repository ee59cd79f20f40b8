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

#include "base/file.h"
#include "hub/listing.h"
#include "hub/name.h"
#include "hub/path.h"

typedef struct Cache {
    Path folder, locks;
    const char *revision; /* The one whose ref is read and written. */
} Cache;

/* Creates nothing. `name` must outlive *out. */
gander_status cache_locate(Cache *out, const HubName *name, gander_error *err);

gander_status cache_blob_path(const Cache *cache, const RepoFile *file, Path out,
                              gander_error *err);
gander_status cache_record_path(const Cache *cache, const char *commit, Path out,
                                gander_error *err);

/* An empty `path` gives the snapshot's own folder. */
gander_status cache_snapshot_path(const Cache *cache, const char *commit, const char *path,
                                  Path out, gander_error *err);

/* A revision that is a whole commit stands for itself, and has no file. */
gander_status cache_read_ref(const Cache *cache, Commit out, gander_error *err);
gander_status cache_write_ref(const Cache *cache, const char *commit, gander_error *err);

/* Waits for the right to write a file's blob. Closing *lock gives it up. On a file system without
 * locks, the hash check is the only guard. */
gander_status cache_lock(const Cache *cache, const RepoFile *file, const gander_progress *progress,
                         FILE **lock, gander_error *err);

/* Makes `entry`, the file's path in a snapshot, lead to its blob. */
gander_status cache_link(const Cache *cache, const RepoFile *file, const char *entry,
                         gander_error *err);

#endif
