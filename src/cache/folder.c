/* The prefix cache's folder: where its files lie, and the thread that writes them. */
#include "cache/folder.h"
#include "base/file.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <unistd.h>

typedef struct Path {
    char text[PATH_MAX];
} Path;

#define HEX "%016" PRIx64

enum { NAME_ROOM = 64 };

typedef struct NameText {
    char text[NAME_ROOM];
} NameText;

/* FNV-1a, a token at a time. A clash would only make one file replace another of the same salt. */
static FileName file_name_of(Salt salt, const gander_state *state)
{
    uint64_t hash = 0xcbf29ce484222325u;
    for (size_t i = 0; i < state->position; i++)
        hash = (hash ^ (uint32_t)state->tokens[i]) * 0x100000001b3u;
    return (FileName){salt, hash};
}

static NameText file_name_text(FileName name)
{
    NameText out;
    if (salts_equal(name.salt, (Salt){0}))
        snprintf(out.text, sizeof out.text, HEX ".safetensors", name.tokens);
    else
        snprintf(out.text, sizeof out.text, HEX "-" HEX "-" HEX ".safetensors", name.tokens,
                 name.salt.high, name.salt.low);
    return out;
}

static Path file_path(const Path *subfolder, FileName name)
{
    Path path;
    snprintf(path.text, sizeof path.text, "%.*s/%s", PATH_MAX - NAME_ROOM - 1, subfolder->text,
             file_name_text(name).text);
    return path;
}

/* Returns false for a name that the cache would not have given. */
static bool file_name_parse(const char *text, FileName *out)
{
    char *rest;
    *out = (FileName){.tokens = strtoull(text, &rest, 16)};
    if (*rest == '-')
        out->salt.high = strtoull(rest + 1, &rest, 16);
    if (*rest == '-')
        out->salt.low = strtoull(rest + 1, &rest, 16);
    return strcmp(text, file_name_text(*out).text) == 0;
}

/* The name has every option that changes a state's bits, so that a cached reply equals a cold one.
 * GPUs promise only a tolerance, so they all share a name. Returns false if the path is too long.
 */
static bool name_subfolder(const char *folder, const gander_model *model,
                           const gander_model_info *info, gander_mla mla, Path *out)
{
    int length = snprintf(
        out->text, sizeof out->text, "%s/" HEX "-%s-%" PRIu64 "-%s-%s-%s-mla%d-shift%zu-keep%zu",
        folder, info->fingerprint, info->type, info->weight_bytes,
        info->placement ? "gpu"
        : info->isa     ? info->isa
                        : info->device,
        info->precision == GANDER_PRECISION_EXACT ? "exact" : "fast",
        type_info(model->device.cache_type)->name, (int)mla,
        model->context_shift ? info->context : 0, model->context_shift ? model->context_keep : 0);
    return length >= 0 && length < PATH_MAX - NAME_ROOM;
}

/* Format 1 named a subfolder by the sample of the fingerprint alone, and had no salts. What fails
 * to move stays for the next start. */
static void inherit_files(const char *folder, const gander_model *model, gander_mla mla,
                          Salt old_files_salt, const Path *subfolder)
{
    gander_model_info then = model->info;
    then.type = type_info(model->widened.type)->name;
    then.weight_bytes = model->widened.weight_bytes;
    Path old;
    DIR *listing = name_subfolder(folder, model, &then, mla, &old) ? opendir(old.text) : NULL;
    if (!listing)
        return;
    FileName name;
    for (const struct dirent *item; (item = readdir(listing));)
        if (file_name_parse(item->d_name, &name))
            rename(file_path(&old, name).text,
                   file_path(subfolder, (FileName){old_files_salt, name.tokens}).text);
    closedir(listing);
    rmdir(old.text);
}

/* Makes the subfolder for this model and its options, and moves older files into it. */
static gander_status make_subfolder(const char *folder, const gander_model *model,
                                    Salt old_files_salt, Path *out, gander_error *err)
{
    gander_model_info now = model->info;
    TRY(gander_model_fingerprint(model, &now.fingerprint, err));
    gander_mla mla = model->device.mla;
    if (!*folder || !name_subfolder(folder, model, &now, mla, out))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the cache folder's path is empty or too long");
    Path probe = file_path(out, (FileName){0});
    TRY(path_make_folders(probe.text, 0700, err)); /* Its files hold what users said. */
    TRY(gander_check_writable(probe.text, err));
    if (now.fingerprint == model->info.fingerprint) /* Random weights have only one fingerprint. */
        return GANDER_OK;
    inherit_files(folder, model, mla, old_files_salt, out);
    if (mla != GANDER_MLA_EXPANDED) /* In format 1, this number stood for the default and auto. */
        inherit_files(folder, model, GANDER_MLA_DEFAULT, old_files_salt, out);
    return GANDER_OK;
}

/* ---- Writing and reading ---- */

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
