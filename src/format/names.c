#include "format/names.h"

#include "base/file.h"
#include "format/companions.h"

#include <dirent.h>
#include <string.h>
#include <sys/stat.h>

bool names_weights(const char *path)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st", ".pth", ".bin"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(path, suffixes[i]))
            return true;
    return false;
}

/* Moves a string from the heap to the arena. */
static const char *keep(Arena *arena, char *text)
{
    const char *kept = text ? arena_string(arena, text, strlen(text)) : NULL;
    free(text);
    return kept;
}

const char *path_in(Arena *arena, const char *folder, const char *name)
{
    return keep(arena, mem_printf("%s%s%s", folder, path_has_suffix(folder, "/") ? "" : "/", name));
}

const char *folder_of(Arena *arena, const char *path)
{
    return keep(arena, path_folder(path));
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
    return keep(arena, mem_printf("%.*s-%05zu-of-%05zu%s", shard->stem_length, shard->path, number,
                                  shard->count, shard->extension));
}

const char *shard_index_path(Arena *arena, const ShardName *shard)
{
    const char *stem = arena_string(arena, shard->path, (size_t)shard->stem_length);
    if (!stem)
        return NULL;
    /* The stem may have the extension too: model.safetensors-00001-of-00002.safetensors */
    const char *extension = path_has_suffix(stem, shard->extension) ? "" : shard->extension;
    return keep(arena, mem_printf("%s%s" INDEX_SUFFIX, stem, extension));
}

static bool are_shards_of_one_model(const char *a, const char *b)
{
    ShardName x, y;
    return shard_name_parse(a, &x) && shard_name_parse(b, &y) && x.count == y.count &&
           x.stem_length == y.stem_length && memcmp(a, b, (size_t)x.stem_length) == 0 &&
           strcmp(x.extension, y.extension) == 0;
}

static int could_be_model(const struct dirent *entry)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".pth", ".st"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (entry->d_name[0] != '.' && path_has_suffix(entry->d_name, suffixes[i]))
            return true;
    return false;
}

/* A set of shards counts once. */
static gander_status gather(Arena *arena, const char *folder, struct dirent *const *entries,
                            size_t n_entries, Candidate *out, size_t *count, gander_error *err)
{
    for (size_t i = 0; i < n_entries; i++) {
        const char *name = entries[i]->d_name, *path = path_in(arena, folder, name);
        if (!path)
            return FAIL_MEMORY(err);
        if (*count == 0 || !are_shards_of_one_model(out[*count - 1].path, name))
            out[(*count)++] = (Candidate){name};
        struct stat info;
        out[*count - 1].size += stat(path, &info) == 0 ? (uint64_t)info.st_size : 0;
    }
    return GANDER_OK;
}

/* Picks the one model among sorted entries. */
static gander_status choose(Arena *arena, const char *folder, struct dirent *const *entries,
                            size_t n_entries, const char **out, gander_error *err)
{
    if (n_entries == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this folder has no pytorch_model.bin and no .safetensors, .gguf, .pth or .st "
                    "file; name a model's folder or file");
    Candidate *candidates = arena_alloc(arena, n_entries, sizeof *candidates);
    if (!candidates)
        return FAIL_MEMORY(err);
    size_t count = 0, n_models = 0, length = 0;
    TRY(gather(arena, folder, entries, n_entries, candidates, &count, err));
    judge_candidates(candidates, count, NULL);
    char choices[sizeof err->message];
    const char *model = NULL;
    for (const Candidate *c = candidates; c < candidates + count; c++) {
        if (c->verdict != VERDICT_MODEL)
            continue;
        if (length < sizeof choices)
            length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s",
                                       n_models ? ", " : "", c->path);
        model = c->path;
        n_models++;
    }
    if (n_models == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s is " ONLY_COMPANIONS, entries[0]->d_name);
    if (n_models > 1)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this folder has %zu models; name one of them: %s",
                    n_models, choices);
    *out = model;
    return GANDER_OK;
}

static gander_status find_only_model(Arena *arena, const char *folder, const char **out,
                                     gander_error *err)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, could_be_model, alphasort);
    if (count < 0)
        return FAIL_ERRNO(err, "list", folder);
    const char *name = NULL;
    gander_status status =
        error_at(err, choose(arena, folder, entries, (size_t)count, &name, err), folder);
    if (name) {
        *out = path_in(arena, folder, name);
        status = *out ? GANDER_OK : FAIL_MEMORY(err);
    }
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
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
    return find_only_model(arena, folder, out, err);
}
