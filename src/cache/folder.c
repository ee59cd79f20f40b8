#include "cache/folder.h"

#include "base/file.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define FILE_NAME "%016" PRIx64 ".safetensors"
enum { NAME_ROOM = 32 };

struct Folder {
    const gander_model *model;
    char path[PATH_MAX - NAME_ROOM];
    pthread_t writer;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    CacheFile *queue; /* Oldest first. */
    const CacheFile *writing;
    size_t n_unwritten;
    uint64_t n_failures;
    bool closing;
};

typedef struct Path {
    char text[PATH_MAX];
} Path;

static Path path_of(const Folder *folder, uint64_t name)
{
    Path path;
    snprintf(path.text, sizeof path.text, "%s/" FILE_NAME, folder->path, name);
    return path;
}

/* FNV-1a, a token at a time. A clash would only make one file replace another. */
static uint64_t name_of(const gander_state *state)
{
    uint64_t hash = 0xcbf29ce484222325u;
    for (size_t i = 0; i < state->position; i++)
        hash = (hash ^ (uint32_t)state->tokens[i]) * 0x100000001b3u;
    return hash;
}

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
        Path path = path_of(folder, file->name);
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

/* Whatever changes a state's bits picks another subfolder, so a cached reply equals a cold one.
 * GPUs promise only a tolerance, and share one. */
static gander_status make_subfolder(Folder *folder, const char *path, gander_error *err)
{
    const gander_model *model = folder->model;
    const gander_model_info *info = &model->info;
    int length = snprintf(folder->path, sizeof folder->path,
                          "%s/%016" PRIx64 "-%s-%" PRIu64 "-%s-%s-%s-mla%d-shift%zu-keep%zu", path,
                          model->info.fingerprint, info->type, info->weight_bytes,
                          info->placement ? "gpu"
                          : info->isa     ? info->isa
                                          : info->device,
                          info->precision == GANDER_PRECISION_EXACT ? "exact" : "fast",
                          type_info(model->device.cache_type)->name, (int)model->device.mla,
                          model->context_shift ? info->context : 0,
                          model->context_shift ? model->context_keep : 0);
    if (!*path || length < 0 || (size_t)length >= sizeof folder->path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the cache folder's path is empty or too long");
    Path probe = path_of(folder, 0);
    TRY(path_make_folders(probe.text, 0700, err)); /* Its files hold what users said. */
    return gander_check_writable(probe.text, err);
}

gander_status folder_open(const char *path, const gander_model *model, Folder **out,
                          gander_error *err)
{
    Folder *folder = mem_alloc(1, sizeof *folder);
    if (!folder)
        return FAIL_MEMORY(err);
    *folder =
        (Folder){model, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    gander_status status = make_subfolder(folder, path, err);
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
    CacheFile file = {strtoull(file_name, NULL, 16)};
    Path path = path_of(folder, file.name);
    if (strcmp(file_name, path_file_name(path.text)) != 0)
        return GANDER_OK;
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
    DIR *listing = opendir(folder->path);
    if (!listing)
        return FAIL_ERRNO(err, "list", folder->path);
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

void folder_write(Folder *folder, CacheFile *file, const gander_state *state)
{
    *file = (CacheFile){name_of(state), state_file_bytes(state), state};
    pthread_mutex_lock(&folder->lock);
    *link_to(folder, NULL) = file;
    folder->n_unwritten++;
    pthread_cond_broadcast(&folder->changed);
    pthread_mutex_unlock(&folder->lock);
}

/* A file that still waits goes first, or else not at all. */
static bool settle(Folder *folder, CacheFile *file, bool wanted)
{
    pthread_mutex_lock(&folder->lock);
    if (file->unwritten && file != folder->writing) {
        *link_to(folder, file) = file->next;
        if (wanted) {
            file->next = folder->queue;
            folder->queue = file;
        } else {
            file->unwritten = NULL;
            folder->n_unwritten--;
        }
    }
    while (file->unwritten)
        pthread_cond_wait(&folder->changed, &folder->lock);
    pthread_mutex_unlock(&folder->lock);
    return !file->failed;
}

bool folder_settle(Folder *folder, CacheFile *file)
{
    return settle(folder, file, true);
}

void folder_remove(Folder *folder, CacheFile *file)
{
    settle(folder, file, false);
    Path path = path_of(folder, file->name);
    unlink(path.text);
    *file = (CacheFile){0};
}

gander_status folder_load(Folder *folder, const CacheFile *file, gander_state **out,
                          gander_error *err)
{
    Path path = path_of(folder, file->name);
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
