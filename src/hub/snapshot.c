#include "hub/snapshot.h"

#include "base/file.h"
#include "hub/api.h"
#include "hub/download.h"

#include <sys/stat.h>
#include <unistd.h>

gander_status snapshot_list(Snapshot *snapshot, gander_error *err)
{
    Path record, folder;
    TRY(cache_record_path(snapshot->cache, snapshot->commit, record, err));
    gander_status status = listing_read(&snapshot->listing, record, err);
    if (status == GANDER_OK || status == GANDER_ERROR_MEMORY)
        return status;
    if (snapshot->client) {
        /* Recorded before any file arrives, so that it always shows what is still missing. */
        TRY(api_list_files(snapshot->client, snapshot->commit, &snapshot->listing, err));
        return listing_write(&snapshot->listing, record, err);
    }
    snapshot->scanned = true;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, "", folder, err));
    return listing_scan(&snapshot->listing, folder, err);
}

/* The hash was checked on arrival. The size is cheap, and catches a copy that was cut short. */
static bool holds(const char *path, const RepoFile *file)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && (uint64_t)info.st_size == file->size;
}

static gander_status fetch_locked(const Snapshot *snapshot, const RepoFile *file, const char *blob,
                                  const char *entry, gander_error *err)
{
    if (holds(entry, file)) /* Whoever held the lock has done the work. */
        return GANDER_OK;
    if (snapshot->client && !holds(blob, file))
        TRY(download_blob(snapshot->client, snapshot->commit, file, blob, err));
    return cache_link(snapshot->cache, file, entry, err);
}

gander_status snapshot_fetch(const Snapshot *snapshot, const RepoFile *file, Path out,
                             gander_error *err)
{
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, file->path, out, err));
    if (snapshot->scanned || holds(out, file))
        return GANDER_OK;
    Path blob; /* It may be there already, from an earlier commit. */
    TRY(cache_blob_path(snapshot->cache, file, blob, err));
    if (!snapshot->client && !holds(blob, file))
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "the cache lacks %s", file->path);
    int lock;
    TRY(cache_lock(snapshot->cache, file, snapshot->progress, &lock, err));
    gander_status status = fetch_locked(snapshot, file, blob, out, err);
    close(lock);
    return error_at(err, status, file->path);
}

gander_status snapshot_fetch_wanted(const Snapshot *snapshot, gander_error *err)
{
    Path path;
    for (size_t i = 0; i < snapshot->listing.count; i++)
        if (snapshot->listing.files[i].wanted)
            TRY(snapshot_fetch(snapshot, &snapshot->listing.files[i], path, err));
    return GANDER_OK;
}

static bool is_weights(const RepoFile *file)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st", ".pth", ".bin"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(file->path, suffixes[i]))
            return true;
    return false;
}

bool snapshot_wants_weights(const Snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->listing.count; i++)
        if (snapshot->listing.files[i].wanted && is_weights(&snapshot->listing.files[i]))
            return true;
    return false;
}

bool snapshot_holds_weights(const Snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const RepoFile *file = &snapshot->listing.files[i];
        Path path;
        if (is_weights(file) &&
            cache_snapshot_path(snapshot->cache, snapshot->commit, file->path, path, NULL) ==
                GANDER_OK &&
            path_exists(path))
            return true;
    }
    return false;
}
