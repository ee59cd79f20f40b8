#include "hub/listing.h"

#include "base/file.h"
#include "base/json_write.h"
#include "format/names.h"
#include "hub/path.h"

#include <string.h>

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
