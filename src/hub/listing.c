#include "hub/listing.h"

#include "base/file.h"
#include "base/json_write.h"
#include "format/names.h"
#include "hub/path.h"

#include <errno.h>
#include <fts.h>
#include <string.h>
#include <sys/stat.h>

enum { RECORD_VERSION = 1 };

uint64_t listed_size(const json_object *entry)
{
    json_object *size = json_member_of_type(entry, "size", json_type_int);
    return size && json_object_get_int64(size) >= 0 ? (uint64_t)json_object_get_int64(size)
                                                    : UINT64_MAX;
}

bool repo_file_is_sound(const RepoFile *file)
{
    return file->size != UINT64_MAX && path_stays_inside(file->path) &&
           is_hash(file->git_hash, SHA1_DIGITS) &&
           (!file->sha256 || is_hash(file->sha256, SHA256_DIGITS));
}

bool is_weights(const RepoFile *file)
{
    return names_weights(file->path);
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
        if (!repo_file_is_sound(&file))
            return FAIL(err, GANDER_ERROR_FORMAT, "%s is damaged; delete it", path);
        TRY(listing_add(listing, &file, err));
    }
    listing_sort(listing);
    return GANDER_OK;
}

gander_status listing_read(Listing *out, const char *path, gander_error *err)
{
    json_object *record;
    TRY(json_read_file(path, &record, err));
    gander_status status = add_recorded(out, record, path, err);
    json_object_put(record);
    if (status != GANDER_OK)
        listing_free(out);
    return status;
}

gander_status listing_write(const Listing *listing, const char *path, gander_error *err)
{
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

gander_status listing_scan(Listing *out, const char *folder, gander_error *err)
{
    char *roots[] = {(char *)folder, NULL};
    FTS *walk = fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return FAIL_ERRNO(err, "read", folder);
    gander_status status = GANDER_OK;
    while (status == GANDER_OK) {
        errno = 0;
        const FTSENT *entry = fts_read(walk);
        if (!entry) {
            status = errno ? FAIL_ERRNO(err, "read", folder) : GANDER_OK;
            break;
        }
        if (entry->fts_info == FTS_F && entry->fts_level > 0) {
            RepoFile file = {.path = entry->fts_path + strlen(folder) + 1,
                             .size = (uint64_t)entry->fts_statp->st_size};
            status = listing_add(out, &file, err);
        }
    }
    fts_close(walk);
    listing_sort(out);
    return status;
}
