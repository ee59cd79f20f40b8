#include "cache/folder.h"

#include <dirent.h>
#include <pthread.h>
#include <unistd.h>

struct Folder {
    const gander_model *model;
    Path path;
    pthread_t writer;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    CacheFile *queue; /* Oldest first. */
    const CacheFile *writing;
    size_t n_unwritten;
    uint64_t n_failures;
    bool closing;
};

static void *write_files(void *context)
{
    Folder *folder = context;
    pthread_mutex_lock(&folder->lock);
    while (folder->queue || !folder->closing) {
        CacheFile *file = folder->queue;
        if (!file) {
            pthread_cond_wait(&folder->changed, &folder->lock);
            continue;
        }
        folder->queue = file->next;
        folder->writing = file;
        pthread_mutex_unlock(&folder->lock);
        Path path = file_path(&folder->path, file->name);
        bool failed = gander_state_save(file->unwritten, path.text, NULL) != GANDER_OK;
        pthread_mutex_lock(&folder->lock);
        file->failed = failed;
        file->unwritten = NULL;
        folder->writing = NULL;
        folder->n_failures += failed;
        folder->n_unwritten--;
        pthread_cond_broadcast(&folder->changed);
    }
    pthread_mutex_unlock(&folder->lock);
    return NULL;
}

gander_status folder_open(const char *path, const gander_model *model, Salt old_files_salt,
                          Folder **out, gander_error *err)
{
    Folder *folder = mem_alloc(1, sizeof *folder);
    if (!folder)
        return FAIL_MEMORY(err);
    *folder =
        (Folder){model, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    gander_status status = make_subfolder(path, model, old_files_salt, &folder->path, err);
    if (status == GANDER_OK && pthread_create(&folder->writer, NULL, write_files, folder) != 0)
        status = FAIL(err, GANDER_ERROR_MEMORY, "cannot start a thread for the cache folder");
    if (status == GANDER_OK)
        *out = folder;
    else
        free(folder);
    return status;
}

void folder_close(Folder *folder)
{
    if (!folder)
        return;
    pthread_mutex_lock(&folder->lock);
    folder->closing = true;
    pthread_cond_broadcast(&folder->changed);
    pthread_mutex_unlock(&folder->lock);
    pthread_join(folder->writer, NULL);
    pthread_cond_destroy(&folder->changed);
    pthread_mutex_destroy(&folder->lock);
    free(folder);
}

/* A file that is sound but of no use now, as from a later release, is left alone. */
static gander_status scan_file(Folder *folder, const char *file_name, FileFound *found,
                               void *context, gander_error *err)
{
    CacheFile file = {0};
    if (!file_name_parse(file_name, &file.name))
        return GANDER_OK;
    Path path = file_path(&folder->path, file.name);
    StateSummary summary = {0};
    gander_status status = state_file_summary(folder->model, path.text, &summary, NULL);
    if (status == GANDER_ERROR_FORMAT)
        unlink(path.text);
    if (status != GANDER_OK)
        return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
    file.bytes = summary.file_bytes;
    status = found(context, file, &summary, err);
    free(summary.tokens);
    return status;
}

gander_status folder_scan(Folder *folder, FileFound *found, void *context, gander_error *err)
{
    DIR *listing = opendir(folder->path.text);
    if (!listing)
        return FAIL_ERRNO(err, "list", folder->path.text);
    gander_status status = GANDER_OK;
    for (const struct dirent *item; status == GANDER_OK && (item = readdir(listing));)
        status = scan_file(folder, item->d_name, found, context, err);
    closedir(listing);
    return status;
}

/* The link that leads to `file`; for NULL, the queue's end. */
static CacheFile **link_to(Folder *folder, const CacheFile *file)
{
    CacheFile **link = &folder->queue;
    while (*link != file)
        link = &(*link)->next;
    return link;
}

void folder_write(Folder *folder, CacheFile *file, Salt salt, const gander_state *state)
{
    *file = (CacheFile){file_name_of(salt, state), state_file_bytes(state), state};
    pthread_mutex_lock(&folder->lock);
    *link_to(folder, NULL) = file;
    folder->n_unwritten++;
    pthread_cond_broadcast(&folder->changed);
    pthread_mutex_unlock(&folder->lock);
}

/* Waits until the writer is done with `file`. If it is still queued, it moves to the front if it is
 * `wanted`, and otherwise is dropped. Returns whether it was written. */
static bool finish_write(Folder *folder, CacheFile *file, bool wanted)
{
    pthread_mutex_lock(&folder->lock);
    if (file->unwritten && file != folder->writing) {
        *link_to(folder, file) = file->next;
        if (wanted) {
            file->next = folder->queue;
            folder->queue = file;
        } else {
            file->unwritten = NULL;
            file->failed = true;
            folder->n_unwritten--;
        }
    }
    while (file->unwritten)
        pthread_cond_wait(&folder->changed, &folder->lock);
    pthread_mutex_unlock(&folder->lock);
    return !file->failed;
}

bool folder_flush(Folder *folder, CacheFile *file)
{
    return finish_write(folder, file, true);
}

bool folder_has_failed(Folder *folder, const CacheFile *file)
{
    pthread_mutex_lock(&folder->lock);
    bool failed = file->failed;
    pthread_mutex_unlock(&folder->lock);
    return failed;
}

/* If this file was never written, one with its name on the disk is older and may be good, so that
 * one stays. */
void folder_remove(Folder *folder, CacheFile *file)
{
    if (finish_write(folder, file, false))
        unlink(file_path(&folder->path, file->name).text);
}

void folder_forget(Folder *folder, CacheFile *file)
{
    finish_write(folder, file, false);
    *file = (CacheFile){0};
}

gander_status folder_load(Folder *folder, const CacheFile *file, gander_state **out,
                          gander_error *err)
{
    Path path = file_path(&folder->path, file->name);
    TRY(gander_state_create(folder->model, out, err));
    gander_status status = gander_state_load(*out, path.text, err);
    if (status != GANDER_OK) {
        gander_state_free(*out);
        *out = NULL;
    }
    return status;
}

void folder_count(Folder *folder, size_t *unwritten, uint64_t *failures)
{
    pthread_mutex_lock(&folder->lock);
    *unwritten = folder->n_unwritten;
    *failures = folder->n_failures;
    pthread_mutex_unlock(&folder->lock);
}
