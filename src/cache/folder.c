/* The prefix cache's folder: where its files lie, and the thread that writes them. */
#include "cache/folder.h"
#include "base/file.h"
#include "base/thread.h"

#include <inttypes.h>
#include <limits.h>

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
 * GPUs do not promise the same bits, so they share a name. Returns false if it is too long. */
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
    Arena arena = {0};
    const FolderEntry *entry;
    if (name_subfolder(folder, model, &then, mla, &old) &&
        !folder_list(old.text, &arena, &entry, NULL)) {
        for (FileName name; entry->name; entry++)
            if (file_name_parse(entry->name, &name))
                rename(entry->path,
                       file_path(subfolder, (FileName){old_files_salt, name.tokens}).text);
        remove(old.text);
    }
    arena_free(&arena);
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
    Thread writer;
    Mutex lock;
    Condition changed;
    CacheFile *queue; /* Oldest first. */
    const CacheFile *writing;
    size_t n_unwritten;
    uint64_t n_failures;
    bool closing;
};

static void *write_files(void *context)
{
    Folder *folder = context;
    mutex_lock(&folder->lock);
    while (folder->queue || !folder->closing) {
        CacheFile *file = folder->queue;
        if (!file) {
            condition_wait(&folder->changed, &folder->lock);
            continue;
        }
        folder->queue = file->next;
        folder->writing = file;
        mutex_unlock(&folder->lock);
        Path path = file_path(&folder->path, file->name);
        bool failed = gander_state_save(file->unwritten, path.text, NULL) != GANDER_OK;
        mutex_lock(&folder->lock);
        file->failed = failed;
        file->unwritten = NULL;
        folder->writing = NULL;
        folder->n_failures += failed;
        folder->n_unwritten--;
        condition_broadcast(&folder->changed);
    }
    mutex_unlock(&folder->lock);
    return NULL;
}

gander_status folder_open(const char *path, const gander_model *model, Salt old_files_salt,
                          Folder **out, gander_error *err)
{
    Folder *folder = mem_alloc(1, sizeof *folder);
    if (!folder)
        return FAIL_MEMORY(err);
    *folder = (Folder){model, .lock = MUTEX_INITIALIZER, .changed = CONDITION_INITIALIZER};
    gander_status status = make_subfolder(path, model, old_files_salt, &folder->path, err);
    if (status == GANDER_OK && !thread_start(&folder->writer, write_files, folder))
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
    mutex_lock(&folder->lock);
    folder->closing = true;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
    thread_join(folder->writer);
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
        remove(path.text);
    if (status != GANDER_OK)
        return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
    file.bytes = summary.file_bytes;
    status = found(context, file, &summary, err);
    free(summary.tokens);
    return status;
}

gander_status folder_scan(Folder *folder, FileFound *found, void *context, gander_error *err)
{
    Arena arena = {0};
    const FolderEntry *entry;
    gander_status status = folder_list(folder->path.text, &arena, &entry, err);
    for (; status == GANDER_OK && entry->name; entry++)
        status = scan_file(folder, entry->name, found, context, err);
    arena_free(&arena);
    return status;
}

/* Returns the link that leads to `file`, or for NULL the one at the queue's end. */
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
    mutex_lock(&folder->lock);
    *link_to(folder, NULL) = file;
    folder->n_unwritten++;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
}

/* Waits until the writer is done with `file`. If it is still queued, it moves to the front if it is
 * `wanted`, and otherwise is dropped. Returns whether it was written. */
static bool finish_write(Folder *folder, CacheFile *file, bool wanted)
{
    mutex_lock(&folder->lock);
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
        condition_wait(&folder->changed, &folder->lock);
    mutex_unlock(&folder->lock);
    return !file->failed;
}

bool folder_flush(Folder *folder, CacheFile *file)
{
    return finish_write(folder, file, true);
}

bool folder_has_failed(Folder *folder, const CacheFile *file)
{
    mutex_lock(&folder->lock);
    bool failed = file->failed;
    mutex_unlock(&folder->lock);
    return failed;
}

/* If this file was never written, one with its name on the disk is older and may be good, so that
 * one stays. */
void folder_remove(Folder *folder, CacheFile *file)
{
    if (finish_write(folder, file, false))
        remove(file_path(&folder->path, file->name).text);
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
    mutex_lock(&folder->lock);
    *unwritten = folder->n_unwritten;
    *failures = folder->n_failures;
    mutex_unlock(&folder->lock);
}
