#include "hub/choose.h"

#include "base/file.h"
#include "base/pattern.h"
#include "hub/variant.h"

#include <string.h>

/* Of these, only the first that the folder has is needed. */
static const char *const WEIGHTS[] = {"model.safetensors", "model.safetensors.index.json",
                                      "pytorch_model.bin", "pytorch_model.bin.index.json"};
static const char *const VOCABULARIES[] = {
    "tokenizer.json",  "tokenizer.model", "rwkv_vocab_v20230424.txt",
    "rwkv_vocab*.txt", "tiktoken.model",  "qwen.tiktoken",
    "tekken.json",     "vocab.json"};

/* This is the other half of vocab.json. */
static const char *const MERGES = "merges.txt";

/* Of these, all that it has. */
static const char *const SETTINGS[] = {
    "config.json",           "generation_config.json",
    "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json",     "chat_template.jinja",
    "chat_template.json",    "additional_chat_templates/tool_use.jinja"};

typedef struct Chooser {
    Snapshot *snapshot;
    Listing *listing;
    bool tokenizer_only;
    Path folder; /* Where the model is: empty, or ending in '/'. */
    char *result;
    gander_error *err;
} Chooser;

/* The first file in the model's folder whose name matches `pattern`, or NULL. */
static RepoFile *find(const Chooser *c, const char *pattern)
{
    size_t length = strlen(c->folder);
    for (size_t i = 0; i < c->listing->count; i++) {
        RepoFile *file = &c->listing->files[i];
        if (strncmp(file->path, c->folder, length) == 0 &&
            pattern_matches(pattern, file->path + length) &&
            (strchr(pattern, '/') || !strchr(file->path + length, '/')))
            return file;
    }
    return NULL;
}

static RepoFile *find_first(const Chooser *c, const char *const *patterns, size_t count)
{
    RepoFile *file = NULL;
    for (size_t i = 0; i < count && !file; i++)
        file = find(c, patterns[i]);
    return file;
}

static RepoFile *find_vocabulary(const Chooser *c)
{
    RepoFile *file = find_first(c, VOCABULARIES, COUNT_OF(VOCABULARIES));
    return file == find(c, "vocab.json") && !find(c, MERGES) ? NULL : file;
}

static void want(RepoFile *file)
{
    if (file)
        file->wanted = true;
}

static void want_vocabulary(const Chooser *c, RepoFile *vocabulary)
{
    want(vocabulary);
    if (vocabulary && vocabulary == find(c, "vocab.json"))
        want(find(c, MERGES));
}

static void want_settings(const Chooser *c)
{
    for (size_t i = 0; i < COUNT_OF(SETTINGS); i++)
        want(find(c, SETTINGS[i]));
}

/* This may move the files of the listing, though not their paths. */
static gander_status want_part(const Chooser *c, const char *path)
{
    TRY(snapshot_look_for(c->snapshot, path, c->err));
    RepoFile *part = listing_find(c->listing, path);
    if (!part)
        return FAIL(c->err, GANDER_ERROR_NOT_FOUND,
                    "the repository lacks %s, a part of the model; tell its owner, or use another",
                    path);
    want(part);
    return GANDER_OK;
}

/* Wants `file`, and any others that are numbered with it. */
static gander_status want_numbered_parts(const Chooser *c, RepoFile *file)
{
    want(file);
    const char *given = file->path;
    PartName part;
    if (!part_name_parse(given, &part))
        return GANDER_OK;
    for (unsigned long number = part.count; number > 0; number--) {
        Path path;
        TRY(path_format(path, c->err, "%.*s%0*lu%s", part.stem_length, given, part.n_digits, number,
                        given + part.stem_length + part.n_digits));
        TRY(want_part(c, path));
        if (number == 1 && path_has_suffix(path, ".gguf")) /* The first holds the settings. */
            memcpy(c->result, path, sizeof path);
    }
    return GANDER_OK;
}

static const char *shard_name(json_object *value)
{
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "?";
}

static bool names_shard(json_object *weight_map, const char *name)
{
    json_object_iter weight;
    json_object_object_foreachC(weight_map, weight)
    {
        if (strcmp(shard_name(weight.val), name) == 0)
            return true;
    }
    return false;
}

static gander_status want_mapped_shards(const Chooser *c, json_object *weight_map)
{
    json_object_iter weight;
    json_object_object_foreachC(weight_map, weight)
    {
        Path path;
        TRY(path_format(path, c->err, "%s%s", c->folder, shard_name(weight.val)));
        TRY(want_part(c, path));
    }
    return GANDER_OK;
}

/* Wants the shards that `index` names; but if `member` is given, only if that is one of them. */
static gander_status want_indexed_shards(const Chooser *c, const RepoFile *index,
                                         const RepoFile *member)
{
    Path path;
    json_object *root;
    TRY(snapshot_fetch(c->snapshot, index, path, c->err));
    TRY(json_read_file(path, &root, c->err));
    json_object *map = json_member_of_type(root, "weight_map", json_type_object);
    gander_status status = GANDER_OK;
    if (!map || json_object_object_length(map) == 0)
        status =
            FAIL(c->err, GANDER_ERROR_FORMAT,
                 "%s has no weight_map; tell the repository's owner, or use another", index->path);
    else if (!member || names_shard(map, path_file_name(member->path)))
        status = want_mapped_shards(c, map);
    json_object_put(root);
    return status;
}

/* The result is the model's folder. */
static gander_status give_folder(const Chooser *c)
{
    int length = (int)strlen(c->folder);
    return path_format(c->result, c->err, "%.*s", length > 0 ? length - 1 : 0, c->folder);
}

static gander_status choose_tokenizer(const Chooser *c)
{
    RepoFile *vocabulary = find_vocabulary(c);
    if (!vocabulary)
        return FAIL(c->err, GANDER_ERROR_NOT_FOUND,
                    "it has no tokenizer.json or other vocabulary; name a tokenizer file instead");
    want_vocabulary(c, vocabulary);
    want_settings(c);
    return give_folder(c);
}

/* A model in the layout of transformers, of which `weights` is the file, a shard or the index. */
static gander_status choose_transformers(const Chooser *c, RepoFile *weights)
{
    if (c->snapshot->scanned && !(find(c, "config.json") && find_vocabulary(c)))
        return FAIL(c->err, GANDER_ERROR_NOT_FOUND, "the cache lacks config.json or the tokenizer");
    want_vocabulary(c, find_vocabulary(c));
    want_settings(c);
    if (path_has_suffix(weights->path, ".index.json")) {
        TRY(want_indexed_shards(c, weights, NULL));
        return give_folder(c);
    }
    const char *path = weights->path;
    bool pytorch = path_has_suffix(path, ".bin");
    RepoFile *index = find(c, pytorch ? "*.bin.index.json" : "*.safetensors.index.json");
    if (index && weights != find_first(c, WEIGHTS, COUNT_OF(WEIGHTS)))
        TRY(want_indexed_shards(c, index, weights));
    weights = listing_find(c->listing, path);
    return weights->wanted ? GANDER_OK : want_numbered_parts(c, weights);
}

static bool is_vocabulary(const char *name)
{
    return strncmp(name, "tokenizer.", strlen("tokenizer.")) == 0 || strstr(name, "tiktoken") ||
           strcmp(name, "tekken.json") == 0 || strcmp(name, "vocab.json") == 0;
}

static gander_status choose_file(Chooser *c, RepoFile *file)
{
    const char *name = path_file_name(file->path);
    TRY(path_format(c->folder, c->err, "%.*s", (int)(name - file->path), file->path));
    TRY(path_format(c->result, c->err, "%s", file->path));
    if (path_has_suffix(name, ".gguf"))
        return want_numbered_parts(c, file);
    bool bare = path_has_suffix(name, ".pth") || path_has_suffix(name, ".st");
    bool configured = path_has_suffix(name, ".safetensors") || path_has_suffix(name, ".bin") ||
                      path_has_suffix(name, ".index.json");
    if (c->tokenizer_only && (bare || configured))
        return choose_tokenizer(c);
    if (configured)
        return choose_transformers(c, file);
    want_vocabulary(c, file);
    if (bare)
        want_vocabulary(c, find_vocabulary(c));
    else if (is_vocabulary(name))
        want_settings(c); /* They say which of its tokens are special. */
    return GANDER_OK;
}

static gander_status choose_in_folder(Chooser *c, const char *tag)
{
    if (!tag && c->tokenizer_only && find_vocabulary(c))
        return choose_tokenizer(c);
    RepoFile *weights = tag ? NULL : find_first(c, WEIGHTS, COUNT_OF(WEIGHTS));
    if (!weights) {
        TRY(variant_pick(c->listing, c->folder, tag, &weights, c->err));
        return choose_file(c, weights);
    }
    TRY(choose_file(c, weights));
    return give_folder(c);
}

static bool has_folder(const Listing *listing, const char *folder)
{
    for (size_t i = 0; i < listing->count; i++)
        if (strncmp(listing->files[i].path, folder, strlen(folder)) == 0)
            return true;
    return false;
}

static gander_status look_for(const Chooser *c, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        Path path;
        TRY(path_format(path, c->err, "%s%s", c->folder, names[i]));
        if (!strchr(names[i], '*'))
            TRY(snapshot_look_for(c->snapshot, path, c->err));
    }
    return GANDER_OK;
}

/* Without a listing, all that can be found is the file that is named and those with usual names. */
static gander_status look_for_usual_files(Chooser c, const char *file)
{
    if (file) {
        TRY(snapshot_look_for(c.snapshot, file, c.err));
        if (!listing_find(c.listing, file))
            TRY(path_format(c.folder, c.err, "%s/", file));
        else if (path_has_suffix(file, ".gguf"))
            return GANDER_OK;
        else
            TRY(path_format(c.folder, c.err, "%.*s", (int)(path_file_name(file) - file), file));
    }
    TRY(look_for(&c, WEIGHTS, COUNT_OF(WEIGHTS)));
    TRY(look_for(&c, SETTINGS, COUNT_OF(SETTINGS)));
    TRY(look_for(&c, VOCABULARIES, COUNT_OF(VOCABULARIES)));
    return look_for(&c, &MERGES, 1);
}

gander_status choose_files(Snapshot *snapshot, const HubName *name, bool tokenizer_only, Path out,
                           gander_error *err)
{
    Chooser c = {snapshot, &snapshot->listing, tokenizer_only, .result = out, .err = err};
    TRY(look_for_usual_files(c, name->file));
    if (name->file) {
        RepoFile *file = listing_find(c.listing, name->file);
        if (file)
            return choose_file(&c, file);
        TRY(path_format(c.folder, err, "%s/", name->file));
        if (!has_folder(c.listing, c.folder))
            return FAIL(err, GANDER_ERROR_NOT_FOUND,
                        "the repository has no such file; see its files at "
                        "https://huggingface.co/%s/%s/tree/%s",
                        name->owner, name->model, name->revision);
    }
    return choose_in_folder(&c, name->tag);
}
