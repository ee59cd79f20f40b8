#include "format/archive.h"

#include "format/catalog.h"

#include <string.h>
#include <zip.h>

static gander_status zip_failure(zip_error_t *error, gander_error *err)
{
    if (zip_error_code_zip(error) == ZIP_ER_MEMORY)
        return FAIL_MEMORY(err);
    if (zip_error_code_zip(error) == ZIP_ER_NOZIP) /* It began as one, and the directory is last. */
        return FAIL_DAMAGED(err, "the zip archive ends before its directory");
    return FAIL_DAMAGED(err, "the zip archive is damaged (%s)", zip_error_strerror(error));
}

gander_status archive_open(Archive *archive, const Mapping *file, gander_error *err)
{
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t *source = zip_source_buffer_create(file->data, file->size, 0, &error);
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
    gander_status status = zip ? GANDER_OK : zip_failure(&error, err);
    zip_error_fini(&error);
    if (!zip) {
        zip_source_free(source);
        return status;
    }
    const char *first = zip_get_name(zip, 0, 0), *slash = first ? strchr(first, '/') : NULL;
    *archive =
        (Archive){file, zip, source, slash ? first : "", slash ? (int)(slash - first) + 1 : 0};
    return GANDER_OK;
}

void archive_close(Archive *archive)
{
    zip_discard(archive->zip);
}

/* libzip has no call that says where an entry's bytes lie. It does not read ahead in a stored
 * entry, though, so reading one byte leaves the source just past the start. */
static gander_status locate(const Archive *archive, const zip_stat_t *info, size_t *start,
                            gander_error *err)
{
    zip_file_t *entry = zip_fopen_index(archive->zip, info->index, 0);
    if (!entry)
        return zip_failure(zip_get_error(archive->zip), err);
    uint8_t byte;
    bool found = zip_fread(entry, &byte, 1) == 1;
    *start = (size_t)zip_source_tell(archive->source) - 1;
    zip_fclose(entry);
    size_t size = archive->file->size;
    if (!found || *start > size || info->size > size - *start)
        return FAIL_DAMAGED(err, "zip entry %s runs past the file's %zu bytes", info->name, size);
    return GANDER_OK;
}

gander_status archive_find(const Archive *archive, const char *folder, const char *name, Entry *out,
                           gander_error *err)
{
    *out = (Entry){0};
    char path[MAX_NAME];
    if (snprintf(path, sizeof path, "%.*s%s%s", archive->top_length, archive->top, folder, name) >=
        (int)sizeof path)
        return FAIL_DAMAGED(err, "a zip entry's name is longer than %d bytes", MAX_NAME);
    zip_int64_t index = zip_name_locate(archive->zip, path, 0);
    if (index < 0)
        return GANDER_OK;
    zip_stat_t info;
    if (zip_stat_index(archive->zip, index, 0, &info) != 0)
        return zip_failure(zip_get_error(archive->zip), err);
    if (info.comp_method != ZIP_CM_STORE || info.encryption_method != ZIP_EM_NONE)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "zip entry %s is compressed or encrypted, so it cannot be mapped; load the "
                    "file and save it again with PyTorch",
                    path);
    size_t start = 0;
    if (info.size)
        TRY(locate(archive, &info, &start, err));
    *out = (Entry){archive->file->data + start, info.size};
    return GANDER_OK;
}
