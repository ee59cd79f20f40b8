#include "format/names.h"

#include "format/companions.h"

#include <string.h>

bool names_weights(const char *path)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st", ".pth", ".bin"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(path, suffixes[i]))
            return true;
    return false;
}

const char *folder_of(Arena *arena, const char *path)
{
    return arena_take(arena, path_folder(path));
}

/* Reads `separator` and a number that together end at *end, and moves *end to their start. */
static bool take_number(const char *start, const char **end, const char *separator, size_t *out)
{
    const char *digits = *end;
    while (digits > start && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    size_t length = strlen(separator);
    if (digits == *end || (size_t)(digits - start) < length ||
        memcmp(digits - length, separator, length) != 0)
        return false;
    *out = strtoul(digits, NULL, 10);
    *end = digits - length;
    return true;
}

bool shard_name_parse(const char *path, ShardName *out)
{
    const char *name = path_file_name(path), *end = strrchr(name, '.');
    *out = (ShardName){.path = path, .extension = end};
    if (!end || !take_number(name, &end, "-of-", &out->count) ||
        !take_number(name, &end, "-", &out->number))
        return false;
    out->stem_length = (int)(end - path);
    return true;
}

const char *shard_path(Arena *arena, const ShardName *shard, size_t number)
{
    return arena_take(arena, mem_printf("%.*s-%05zu-of-%05zu%s", shard->stem_length, shard->path,
                                        number, shard->count, shard->extension));
}

const char *shard_index_path(Arena *arena, const ShardName *shard)
{
    const char *stem = arena_string(arena, shard->path, (size_t)shard->stem_length);
    if (!stem)
        return NULL;
    /* The stem may have the extension too: model.safetensors-00001-of-00002.safetensors */
    const char *extension = path_has_suffix(stem, shard->extension) ? "" : shard->extension;
    return arena_take(arena, mem_printf("%s%s" INDEX_SUFFIX, stem, extension));
}

static bool are_shards_of_one_model(const char *a, const char *b)
{
    ShardName x, y;
    return shard_name_parse(a, &x) && shard_name_parse(b, &y) && x.count == y.count &&
           x.stem_length == y.stem_length && memcmp(a, b, (size_t)x.stem_length) == 0 &&
           strcmp(x.extension, y.extension) == 0;
}

static bool could_be_model(const char *name)
{
    return name[0] != '.' && names_weights(name) && !path_has_suffix(name, ".bin");
}

/* Fills `out` with the files of weights among `entries`. A set of shards counts once. Returns how
 * many there are. */
static size_t gather(const FolderEntry *entries, Candidate *out)
{
    size_t count = 0;
    for (const FolderEntry *entry = entries; entry->name; entry++) {
        if (!could_be_model(entry->name))
            continue;
        if (count == 0 || !are_shards_of_one_model(out[count - 1].path, entry->name))
            out[count++] = (Candidate){entry->name};
        out[count - 1].size += entry->info.stamp.size;
    }
    return count;
}

/* Gives the name of the one model among `entries`. */
static gander_status choose(Arena *arena, const FolderEntry *entries, const char **out,
                            gander_error *err)
{
    size_t n_entries = 0, n_models = 0, length = 0;
    while (entries[n_entries].name)
        n_entries++;
    Candidate *candidates = arena_alloc(arena, n_entries, sizeof *candidates);
    if (!candidates)
        return FAIL_MEMORY(err);
    size_t count = gather(entries, candidates);
    if (count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this folder has no pytorch_model.bin and no .safetensors, .gguf, .pth or .st "
                    "file; name a model's folder or file");
    judge_candidates(candidates, count, NULL);
    char choices[sizeof err->message];
    for (const Candidate *c = candidates; c < candidates + count; c++) {
        if (c->verdict != VERDICT_MODEL)
            continue;
        if (length < sizeof choices)
            length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s",
                                       n_models ? ", " : "", c->path);
        *out = c->path;
        n_models++;
    }
    if (n_models == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s is " ONLY_COMPANIONS, candidates->path);
    if (n_models > 1)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this folder has %zu models; name one of them: %s",
                    n_models, choices);
    return GANDER_OK;
}

gander_status folder_find_model(Arena *arena, const char *folder, const char **out,
                                gander_error *err)
{
    static const char *const usual[] = {"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < COUNT_OF(usual); i++) {
        *out = path_in(arena, folder, usual[i]);
        if (!*out)
            return FAIL_MEMORY(err);
        if (path_exists(*out))
            return GANDER_OK;
    }
    const FolderEntry *entries;
    const char *name = NULL;
    TRY(folder_list(folder, arena, &entries, err));
    TRY(error_at(err, choose(arena, entries, &name, err), folder));
    *out = path_in(arena, folder, name);
    return *out ? GANDER_OK : FAIL_MEMORY(err);
}
