#include "hub/cache.h"
#include "base/json_write.h"
#include "base/machine.h"
#include "hub/settings.h"

#include <string.h>

/* ---- Paths, refs and locks ---- */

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
    TRY(ref_path(cache, path, err));
    TRY(path_make_folders(path, 0777, err));
    return gander_file_save(path, commit, SHA1_DIGITS, err);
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

/* ---- Listings ---- */

enum { RECORD_VERSION = 1 };

uint64_t listed_size(const json_object *entry)
{
    json_object *size = json_member_of_type(entry, "size", json_type_int);
    return size && json_object_get_int64(size) >= 0 ? (uint64_t)json_object_get_int64(size)
                                                    : UINT64_MAX;
}

bool repo_file_is_valid(const RepoFile *file)
{
    return file->size != UINT64_MAX && path_stays_inside(file->path) &&
           is_hash(file->git_hash, SHA1_DIGITS) &&
           (!file->sha256 || is_hash(file->sha256, SHA256_DIGITS));
}

/* Replaces *text, unless it is NULL, by the listing's own copy. */
static bool keep(Listing *listing, const char **text)
{
    if (!*text)
        return true;
    *text = arena_string(&listing->strings, *text, strlen(*text));
    return *text != NULL;
}

gander_status listing_add(Listing *listing, const RepoFile *file, gander_error *err)
{
    RepoFile copy = *file;
    if (!RESERVE(listing->files, listing->capacity, listing->count + 1) ||
        !keep(listing, &copy.path) || !keep(listing, &copy.git_hash) ||
        !keep(listing, &copy.sha256))
        return FAIL_MEMORY(err);
    listing->files[listing->count++] = copy;
    return GANDER_OK;
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(((const RepoFile *)a)->path, ((const RepoFile *)b)->path);
}

void listing_sort(Listing *listing)
{
    if (listing->count > 0)
        qsort(listing->files, listing->count, sizeof *listing->files, compare_paths);
}

RepoFile *listing_find(const Listing *sorted, const char *path)
{
    RepoFile key = {.path = path};
    return sorted->count ? bsearch(&key, sorted->files, sorted->count, sizeof key, compare_paths)
                         : NULL;
}

const RepoFile *listing_find_tower(const Listing *listing, const char *model_path)
{
    const RepoFile *best = NULL;
    size_t best_affinity = 0;
    for (size_t i = 0; i < listing->count; i++) {
        size_t affinity = tower_path_affinity(model_path, listing->files[i].path);
        best = affinity > best_affinity ? &listing->files[i] : best;
        best_affinity = max_size(affinity, best_affinity);
    }
    return best;
}

void listing_free(Listing *listing)
{
    free(listing->files);
    arena_free(&listing->strings);
    *listing = (Listing){0};
}

static gander_status add_recorded(Listing *listing, json_object *record, const char *path,
                                  gander_error *err)
{
    json_object *files = json_member_of_type(record, "files", json_type_object);
    if (!files || json_object_get_int(json_member(record, "format_version")) != RECORD_VERSION)
        return FAIL(err, GANDER_ERROR_FORMAT, "%s is in an unknown format; delete it", path);
    json_object_iter entry;
    json_object_object_foreachC(files, entry)
    {
        RepoFile file = {.path = entry.key,
                         .size = listed_size(entry.val),
                         .git_hash = json_member_string(entry.val, "blob_id"),
                         .sha256 = json_member_string(entry.val, "lfs_sha256")};
        if (!repo_file_is_valid(&file))
            return FAIL(err, GANDER_ERROR_FORMAT, "%s is damaged; delete it", path);
        TRY(listing_add(listing, &file, err));
    }
    listing_sort(listing);
    return GANDER_OK;
}

static gander_status record_path(const Cache *cache, const char *commit, Path out,
                                 gander_error *err)
{
    return path_format(out, err, "%s/trees/%s.json", cache->folder, commit);
}

gander_status cache_read_listing(const Cache *cache, const char *commit, Listing *out,
                                 gander_error *err)
{
    Path path;
    json_object *record;
    TRY(record_path(cache, commit, path, err));
    gander_status status = json_read_file(path, &record, err);
    if (status == GANDER_OK)
        status = add_recorded(out, record, path, err);
    json_object_put(record);
    if (status != GANDER_OK)
        listing_free(out);
    return status == GANDER_ERROR_MEMORY ? status : GANDER_OK;
}

gander_status cache_write_listing(const Cache *cache, const char *commit, const Listing *listing,
                                  gander_error *err)
{
    Path path;
    TRY(record_path(cache, commit, path, err));
    TRY(path_make_folders(path, 0777, err));
    TextBuffer out = {0};
    json_printf(&out, "{'format_version': %d, 'files': {", RECORD_VERSION);
    for (const RepoFile *file = listing->files; file != END_OF(listing->files, listing->count);
         file++) {
        json_separate(&out);
        json_printf(&out, "\n %s: {'size': %zu, 'blob_id': %s", file->path, (size_t)file->size,
                    file->git_hash);
        if (file->sha256)
            json_printf(&out, ", 'lfs_sha256': %s, 'lfs_size': %zu", file->sha256,
                        (size_t)file->size);
        append_string(&out, "}");
    }
    append_string(&out, "\n}}\n");
    gander_status status =
        out.failed ? FAIL_MEMORY(err) : gander_file_save(path, out.bytes, out.length, err);
    text_buffer_free(&out);
    return status;
}

/* The folders that a scan is inside, by which it notices a link that leads back to one. */
typedef struct Ancestor {
    FileStamp stamp;
    const struct Ancestor *parent;
} Ancestor;

/* Paths are listed without their first `skipped` bytes. A folder that cannot be read is empty. */
/* NOLINTNEXTLINE(misc-no-recursion): the longest path bounds the depth. */
static gander_status scan(Listing *out, const char *folder, size_t skipped, const Ancestor *parent,
                          gander_error *err)
{
    const Ancestor self = {file_info(folder).stamp, parent};
    for (; parent; parent = parent->parent)
        if (is_same_file(parent->stamp, self.stamp))
            return GANDER_OK;
    const FolderEntry *entry;
    gander_status status = folder_list(folder, &out->strings, &entry, err);
    if (status != GANDER_OK)
        return status == GANDER_ERROR_MEMORY ? status : GANDER_OK;
    for (; entry->name; entry++)
        if (entry->info.kind == FILE_FOLDER)
            TRY(scan(out, entry->path, skipped, &self, err));
        else if (entry->info.kind == FILE_REGULAR)
            TRY(listing_add(out, &(RepoFile){entry->path + skipped, entry->info.stamp.size}, err));
    return GANDER_OK;
}

gander_status listing_scan(Listing *out, const char *folder, gander_error *err)
{
    TRY(scan(out, folder, strlen(folder) + 1, NULL, err));
    listing_sort(out);
    return GANDER_OK;
}
