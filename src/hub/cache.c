#include "hub/cache.h"

#include "base/file.h"
#include "base/machine.h"
#include "hub/settings.h"

#include <string.h>

gander_status cache_locate(Cache *out, const HubName *name, gander_error *err)
{
    Path root, repo;
    out->revision = name->revision;
    TRY(settings_cache_root(root, err));
    TRY(path_format(repo, err, "models--%s--%s", name->owner, name->model));
    TRY(path_format(out->folder, err, "%s/%s", root, repo));
    return path_format(out->locks, err, "%s/.locks/%s", root, repo);
}

gander_status cache_blob_path(const Cache *cache, const RepoFile *file, Path out, gander_error *err)
{
    return path_format(out, err, "%s/blobs/%s", cache->folder, blob_name(file));
}

gander_status cache_record_path(const Cache *cache, const char *commit, Path out, gander_error *err)
{
    return path_format(out, err, "%s/trees/%s.json", cache->folder, commit);
}

gander_status cache_snapshot_path(const Cache *cache, const char *commit, const char *path,
                                  Path out, gander_error *err)
{
    return path_format(out, err, "%s/snapshots/%s%s%s", cache->folder, commit, *path ? "/" : "",
                       path);
}

static gander_status ref_path(const Cache *cache, Path out, gander_error *err)
{
    return path_format(out, err, "%s/refs/%s", cache->folder, cache->revision);
}

gander_status cache_read_ref(const Cache *cache, Commit out, gander_error *err)
{
    if (is_hash(cache->revision, SHA1_DIGITS)) {
        memcpy(out, cache->revision, sizeof(Commit));
        return GANDER_OK;
    }
    Path path;
    TRY(ref_path(cache, path, err));
    if (!path_exists(path))
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "it is not in the cache");
    Mapping file;
    TRY(file_map(path, &file, err));
    memset(out, 0, sizeof(Commit));
    memcpy(out, file.data, min_size(file.size, SHA1_DIGITS));
    file_unmap(&file);
    if (!is_hash(out, SHA1_DIGITS))
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s names no commit", path);
    return GANDER_OK;
}

gander_status cache_write_ref(const Cache *cache, const char *commit, gander_error *err)
{
    Commit current;
    if (cache_read_ref(cache, current, NULL) == GANDER_OK && strcmp(current, commit) == 0)
        return GANDER_OK; /* The cache may be read-only. */
    Path path;
    OutputFile file;
    TRY(ref_path(cache, path, err));
    TRY(path_make_folders(path, 0777, err));
    TRY(output_open(&file, path, err));
    return output_close(&file, output_write(&file, commit, SHA1_DIGITS, err), err);
}

gander_status cache_lock(const Cache *cache, const RepoFile *file, const gander_progress *progress,
                         FILE **lock, gander_error *err)
{
    Path path, task;
    TRY(path_format(path, err, "%s/%s.lock", cache->locks, blob_name(file)));
    TRY(path_format(task, err, "waiting for another download of %s", path_file_name(file->path)));
    TRY(path_make_folders(path, 0777, err));
    for (;;) {
        if (!(*lock = stream_open_or_create(path, 0664)))
            return FAIL_ERRNO(err, "create", path);
        if (stream_try_lock(*lock))
            return GANDER_OK;
        fclose(*lock);
        TRY(progress_wait(0.1, progress, task, err));
    }
}

gander_status cache_link(const Cache *cache, const RepoFile *file, const char *entry,
                         gander_error *err)
{
    Path ascent = "", target, blob;
    for (const char *c = file->path; *c; c++)
        if (*c == '/')
            strncat(ascent, "../", sizeof ascent - strlen(ascent) - 1);
    TRY(path_format(target, err, "%s../../blobs/%s", ascent, blob_name(file)));
    TRY(path_make_folders(entry, 0777, err));
    TRY(cache_blob_path(cache, file, blob, err));
    return file_link_or_move(blob, target, entry, err);
}
