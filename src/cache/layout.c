#include "cache/layout.h"

#include "base/file.h"

#include <dirent.h>
#include <inttypes.h>
#include <unistd.h>

#define HEX "%016" PRIx64

enum { NAME_ROOM = 64 };

typedef struct NameText {
    char text[NAME_ROOM];
} NameText;

/* FNV-1a, a token at a time. A clash would only make one file replace another of the same salt. */
FileName file_name_of(Salt salt, const gander_state *state)
{
    uint64_t hash = 0xcbf29ce484222325u;
    for (size_t i = 0; i < state->position; i++)
        hash = (hash ^ (uint32_t)state->tokens[i]) * 0x100000001b3u;
    return (FileName){salt, hash};
}

static NameText spell(FileName name)
{
    NameText out;
    if (salts_equal(name.salt, (Salt){0}))
        snprintf(out.text, sizeof out.text, HEX ".safetensors", name.tokens);
    else
        snprintf(out.text, sizeof out.text, HEX "-" HEX "-" HEX ".safetensors", name.tokens,
                 name.salt.high, name.salt.low);
    return out;
}

Path file_path(const Path *subfolder, FileName name)
{
    Path path;
    snprintf(path.text, sizeof path.text, "%.*s/%s", PATH_MAX - NAME_ROOM - 1, subfolder->text,
             spell(name).text);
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
    return strcmp(text, spell(*out).text) == 0;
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
