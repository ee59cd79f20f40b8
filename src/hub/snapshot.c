#include "hub/snapshot.h"

#include "hub/client.h"

#include <string.h>

gander_status snapshot_list_cached(Snapshot *snapshot, gander_error *err)
{
    TRY(cache_read_ref(snapshot->cache, snapshot->commit, err));
    TRY(cache_read_listing(snapshot->cache, snapshot->commit, &snapshot->listing, err));
    if (snapshot->listing.count > 0)
        return GANDER_OK;
    Path folder;
    snapshot->scanned = true;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, "", folder, err));
    return listing_scan(&snapshot->listing, folder, err);
}

static gander_status fail_with_fallback(const Snapshot *snapshot, gander_error *err)
{
    snapshot->client->may_fall_back = true;
    return FAIL(err, GANDER_ERROR_NETWORK,
                "the hub does not serve the files that it should; try again, or use another "
                "HF_ENDPOINT");
}

/* Takes the commit from the headers of the file at `path`. */
static gander_status learn_commit(Snapshot *snapshot, const char *path, gander_error *err)
{
    Probe probe;
    TRY(api_probe_file(snapshot->client, path, &probe, err));
    if (!probe.found)
        return fail_with_fallback(snapshot, err);
    memcpy(snapshot->commit, probe.commit, sizeof(Commit));
    return GANDER_OK;
}

static gander_status list_commit(Snapshot *snapshot, gander_error *err)
{
    Client *client = snapshot->client;
    TRY(api_find_commit(client, snapshot->commit, err));
    client->fails_fast = false;
    TRY(cache_read_listing(snapshot->cache, snapshot->commit, &snapshot->listing, err));
    if (snapshot->listing.count > 0)
        return GANDER_OK;
    /* The listing is recorded before any file arrives, so that it shows which are still missing. */
    TRY(api_list_files(client, snapshot->commit, &snapshot->listing, err));
    if (snapshot->listing.count == 0)
        return fail_with_fallback(snapshot, err);
    return cache_write_listing(snapshot->cache, snapshot->commit, &snapshot->listing, err);
}

static gander_status list_revision(Snapshot *snapshot, gander_error *err)
{
    Listing *listing = &snapshot->listing;
    TRY(api_list_files(snapshot->client, snapshot_source(snapshot), listing, err));
    if (listing->count == 0)
        return fail_with_fallback(snapshot, err);
    const RepoFile *asked = listing->files; /* A mirror may withhold the likes of .gitattributes. */
    while (!is_weights(asked) && asked < listing->files + listing->count - 1)
        asked++;
    const RepoFile *config = listing_find(listing, "config.json");
    return learn_commit(snapshot, (config ? config : asked)->path, err);
}

/* The listing starts empty, and grows through snapshot_look_for(). */
static gander_status start_probing(Snapshot *snapshot, gander_error *err)
{
    const HubName *name = snapshot->client->name;
    if (name->tag) /* Only a listing can tell which file has it. */
        return fail_with_fallback(snapshot, err);
    if (!name->file)
        return learn_commit(snapshot, "config.json", err);
    gander_status status = learn_commit(snapshot, name->file, err);
    if (status == GANDER_OK || !snapshot->client->may_fall_back)
        return status;
    Path config; /* The name may be a folder's. */
    TRY(path_format(config, err, "%s/config.json", name->file));
    return learn_commit(snapshot, config, err);
}

gander_status snapshot_list(Snapshot *snapshot, Route route, gander_error *err)
{
    listing_free(&snapshot->listing);
    snapshot->route = route;
    return route == ROUTE_COMMIT     ? list_commit(snapshot, err)
           : route == ROUTE_REVISION ? list_revision(snapshot, err)
                                     : start_probing(snapshot, err);
}

const char *snapshot_source(const Snapshot *snapshot)
{
    return snapshot->route == ROUTE_COMMIT ? snapshot->commit : snapshot->client->name->revision;
}

gander_status snapshot_look_for(Snapshot *snapshot, const char *path, gander_error *err)
{
    if (snapshot->route != ROUTE_PROBE || !path_stays_inside(path) ||
        listing_find(&snapshot->listing, path))
        return GANDER_OK;
    Probe probe;
    TRY(api_probe_file(snapshot->client, path, &probe, err));
    if (!probe.found)
        return GANDER_OK;
    RepoFile file = {path, probe.size, .is_unverifiable = probe.is_unverifiable};
    *(is_hash(probe.hash, SHA256_DIGITS) ? &file.sha256 : &file.git_hash) = probe.hash;
    TRY(listing_add(&snapshot->listing, &file, err));
    listing_sort(&snapshot->listing);
    return GANDER_OK;
}

gander_status snapshot_confirm(const Snapshot *snapshot, gander_error *err)
{
    if (snapshot->route != ROUTE_REVISION)
        return GANDER_OK;
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const RepoFile *file = &snapshot->listing.files[i];
        if (!file->wanted)
            continue;
        Probe probe;
        TRY(api_probe_file(snapshot->client, file->path, &probe, err));
        if (!probe.found || strcmp(probe.hash, blob_name(file)) != 0)
            return fail_with_fallback(snapshot, err);
    }
    Listing known = {0}; /* A cache that already has the record may be read-only. */
    TRY(cache_read_listing(snapshot->cache, snapshot->commit, &known, err));
    bool recorded = known.count > 0;
    listing_free(&known);
    return recorded
               ? GANDER_OK
               : cache_write_listing(snapshot->cache, snapshot->commit, &snapshot->listing, err);
}

/* The hash was checked on arrival. The size is cheap, and catches a copy that was cut short. */
static bool holds(const char *path, const RepoFile *file)
{
    FileInfo info = file_info(path);
    return info.kind == FILE_REGULAR && info.stamp.size == file->size;
}

static gander_status fetch_locked(const Snapshot *snapshot, const RepoFile *file, const char *blob,
                                  const char *entry, gander_error *err)
{
    if (holds(entry, file)) /* Whoever held the lock has done the work. */
        return GANDER_OK;
    if (snapshot->client && !holds(blob, file))
        TRY(download_blob(snapshot->client, snapshot_source(snapshot), file, blob, err));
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
    FILE *lock;
    TRY(cache_lock(snapshot->cache, file, snapshot->progress, &lock, err));
    gander_status status = fetch_locked(snapshot, file, blob, out, err);
    fclose(lock);
    return error_at(err, status, file->path);
}

bool snapshot_holds(const Snapshot *snapshot, const RepoFile *file)
{
    Path entry, blob;
    return cache_snapshot_path(snapshot->cache, snapshot->commit, file->path, entry, NULL) ==
               GANDER_OK &&
           cache_blob_path(snapshot->cache, file, blob, NULL) == GANDER_OK &&
           (holds(entry, file) || holds(blob, file));
}

gander_status snapshot_fetch_wanted(const Snapshot *snapshot, bool weights, gander_error *err)
{
    Path path;
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const RepoFile *file = &snapshot->listing.files[i];
        if (file->wanted && is_weights(file) == weights)
            TRY(snapshot_fetch(snapshot, file, path, err));
    }
    return GANDER_OK;
}

static bool is_model(const RepoFile *file)
{
    return is_weights(file) && !is_companion(file->path);
}

bool snapshot_wants_weights(const Snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->listing.count; i++)
        if (snapshot->listing.files[i].wanted && is_model(&snapshot->listing.files[i]))
            return true;
    return false;
}

bool snapshot_holds_weights(const Snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const RepoFile *file = &snapshot->listing.files[i];
        Path path;
        if (is_model(file) &&
            cache_snapshot_path(snapshot->cache, snapshot->commit, file->path, path, NULL) ==
                GANDER_OK &&
            path_exists(path))
            return true;
    }
    return false;
}
