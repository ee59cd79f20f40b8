#include "cache/paths.h"

#include "base/file.h"

#include <inttypes.h>

#define HEX "%016" PRIx64
#define SEGMENT_SUFFIX ".kv"

enum { NAME_ROOM = 64 };

typedef struct NameText {
    char text[NAME_ROOM];
} NameText;

static NameText file_name_text(FileName name)
{
    NameText out;
    const char *suffix = name.is_segment ? SEGMENT_SUFFIX : ".safetensors";
    if (salts_equal(name.salt, (Salt){0}))
        snprintf(out.text, sizeof out.text, HEX "%s", name.tokens, suffix);
    else
        snprintf(out.text, sizeof out.text, HEX "-" HEX "-" HEX "%s", name.tokens, name.salt.high,
                 name.salt.low, suffix);
    return out;
}

Path file_path(const Path *subfolder, FileName name)
{
    Path path;
    snprintf(path.text, sizeof path.text, "%.*s/%s", PATH_MAX - NAME_ROOM - 1, subfolder->text,
             file_name_text(name).text);
    return path;
}

bool file_name_parse(const char *text, FileName *out)
{
    char *rest;
    *out = (FileName){.tokens = strtoull(text, &rest, 16)};
    if (*rest == '-')
        out->salt.high = strtoull(rest + 1, &rest, 16);
    if (*rest == '-')
        out->salt.low = strtoull(rest + 1, &rest, 16);
    out->is_segment = strcmp(rest, SEGMENT_SUFFIX) == 0;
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
            if (file_name_parse(entry->name, &name) && !name.is_segment)
                rename(entry->path,
                       file_path(subfolder, (FileName){old_files_salt, name.tokens}).text);
        remove(old.text);
    }
    arena_free(&arena);
}

gander_status make_subfolder(const char *folder, const gander_model *model, Salt old_files_salt,
                             Path *out, gander_error *err)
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
