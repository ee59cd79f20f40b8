/* No file gets its name until all have been written, so a failure leaves the folder as it was. */
#include "export/folder.h"

#include "base/json.h"
#include "format/names.h"
#include "format/safetensors_save.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WEIGHTS_FILE = N_TEXT_FILES, N_FILES };

static const char *const names[N_FILES] = {
    [TOKENIZER_FILE] = "tokenizer.json",
    [TOKENIZER_CONFIG_FILE] = "tokenizer_config.json",
    [CONFIG_FILE] = "config.json",
    [WEIGHTS_FILE] = "model.safetensors",
};

typedef struct Folder {
    const char *path, *file_paths[N_FILES];
    OutputFile files[N_FILES];
    bool created, was_empty;
    Arena arena;
} Folder;

static bool is_own_name(const char *name)
{
    for (size_t i = 0; i < N_FILES; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

static bool holds_dummy(const Folder *f)
{
    json_object *config = NULL;
    json_read_file(f->file_paths[CONFIG_FILE], &config, NULL);
    bool marked = json_member(config, DUMMY_MARK);
    json_object_put(config);
    return marked;
}

static gander_status check_replaceable(Folder *f, gander_error *err)
{
    DIR *listing = opendir(f->path);
    if (!listing)
        return FAIL_ERRNO(err, "write a folder as", f->path);
    bool is_dummy = holds_dummy(f), empty = true;
    gander_status status = GANDER_OK;
    for (const struct dirent *entry; status == GANDER_OK && (entry = readdir(listing));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
            continue;
        empty = false;
        if (!is_dummy || !is_own_name(entry->d_name))
            status = FAIL(err, GANDER_ERROR_IO,
                          "%s holds %s, which is no part of a dummy; name a new or empty folder",
                          f->path, entry->d_name);
    }
    closedir(listing);
    f->was_empty = empty;
    return status;
}

static gander_status open_folder(Folder *f, gander_error *err)
{
    for (size_t i = 0; i < N_FILES; i++)
        if (!(f->file_paths[i] = path_in(&f->arena, f->path, names[i])))
            return FAIL_MEMORY(err);
    if (path_exists(f->path))
        return check_replaceable(f, err);
    f->was_empty = f->created = mkdir(f->path, 0777) == 0;
    return f->created ? GANDER_OK : FAIL_ERRNO(err, "write", f->path);
}

static gander_status fill(Folder *f, const Manifest *manifest, const Text texts[N_TEXT_FILES],
                          const Job *job, gander_error *err)
{
    TRY(open_folder(f, err));
    for (size_t i = 0; i < N_FILES; i++)
        TRY(output_open(&f->files[i], f->file_paths[i], err));
    for (size_t i = 0; i < N_TEXT_FILES; i++) {
        TRY(output_write(&f->files[i], texts[i].bytes, texts[i].length, err));
        if (fflush(f->files[i].stream) != 0)
            return FAIL_ERRNO(err, "write", f->file_paths[i]);
    }
    OutputFile *weights = &f->files[WEIGHTS_FILE];
    TRY(safetensors_write_header(manifest->tensors, manifest->count, "{\"format\":\"pt\"}", weights,
                                 err));
    return stream_tensors(manifest, job, 1, weights, err);
}

gander_status write_folder(const Manifest *manifest, const Text texts[N_TEXT_FILES], const Job *job,
                           const char *path, gander_error *err)
{
    Folder f = {path};
    gander_status status = fill(&f, manifest, texts, job, err);
    for (size_t i = N_FILES; i-- > 0;) /* The weights first, as the likeliest to fail. */
        status = output_close(&f.files[i], status, err);
    for (size_t i = 0; status != GANDER_OK && f.was_empty && i < N_FILES; i++)
        unlink(f.file_paths[i]);
    if (status != GANDER_OK && f.created)
        rmdir(path);
    arena_free(&f.arena);
    return status;
}
