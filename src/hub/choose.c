/* Decides which of a repository's files a name needs. */
#include "hub/snapshot.h"

#include <ctype.h>

/* ---- Picking one model among several ---- */

/* The tags to try for a name that has none, best first. */
static const char *const PREFERRED_TAGS[] = {
    "Q8_0",   "Q4_0",    "F16",    "BF16", "F32",  "Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K",
    "Q5_K_M", "Q5_K_XL", "Q5_K_S", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL",  "FP16"};

/* Words that publishers put before a tag to name another mix of types, as in "UD-Q6_K". */
static const char *const QUALIFIERS[] = {"UD", "AD", "i1", "imat", "imatrix", "QAT"};

/* How well a path matches a tag, worst first. */
typedef enum Fit {
    FIT_NONE,
    FIT_LONGER, /* As a part of a longer tag: Q6_K in "goose-UD-Q6_K" or "goose-Q6_K-pure". */
    FIT_SPLIT,  /* Exactly, in the first part of a split file. */
    FIT_EXACT,
} Fit;

typedef struct Filter {
    const Candidate *candidates;
    size_t count;
    Verdict verdict; /* The least that passes. */
    const char *tag; /* NULL for any model, in any format. */
    Fit fit;         /* The least that passes. */
} Filter;

static bool follows_qualifier(const char *path, const char *tag)
{
    const char *word = tag > path ? tag - 1 : tag;
    while (word > path && isalnum((unsigned char)word[-1]))
        word--;
    for (size_t i = 0; i < COUNT_OF(QUALIFIERS); i++)
        if (word + strlen(QUALIFIERS[i]) + 1 == tag && caseless_starts_with(word, QUALIFIERS[i]))
            return true;
    return false;
}

/* F16 is not found in BF16, nor Q4_K or K_M in Q4_K_M, but Q8_0 is in goose_q8_0.gguf. */
static Fit fit_of(const char *path, const char *tag)
{
    size_t length = strlen(tag), first_digit = strcspn(tag, "0123456789_");
    bool names_type = first_digit > 0 && isdigit((unsigned char)tag[first_digit]);
    ShardName part;
    bool split = shard_name_parse(path, &part);
    const char *stem_end = split ? path + part.stem_length : strrchr(path, '.');
    Fit fit = FIT_NONE; /* The last place counts, so a file's name goes before its folder's. */
    for (const char *at = caseless_find(path, tag); at; at = caseless_find(at + 1, tag)) {
        bool starts = at == path || strchr("-./", at[-1]) || (at[-1] == '_' && names_type);
        if (!starts || !strchr("-./", at[length]))
            continue;
        bool exact = (at + length >= stem_end || at[length] == '/') && !follows_qualifier(path, at);
        fit = !exact ? FIT_LONGER : split ? FIT_SPLIT : FIT_EXACT;
    }
    return fit;
}

/* Lists the files of weights under `folder`, and returns how many. A split model counts once, under
 * its first shard. */
static size_t gather(const Listing *listing, const char *folder, Candidate *out)
{
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const RepoFile *file = &listing->files[i];
        ShardName part;
        if (!text_starts_with(text_of(file->path), text_of(folder)) || !could_be_model(file->path))
            continue;
        if (!shard_name_parse(file->path, &part) || part.number == 1)
            out[count++] = (Candidate){file->path, file->size};
        else if (count &&
                 strncmp(out[count - 1].path, file->path, (size_t)part.stem_length + 1) == 0)
            out[count - 1].size += file->size;
    }
    return count;
}

static bool passes(const Filter *filter, const Candidate *c)
{
    return c->verdict >= filter->verdict &&
           (!filter->tag ||
            (path_has_suffix(c->path, ".gguf") && fit_of(c->path, filter->tag) >= filter->fit));
}

/* Counts the models that pass, and gives the last. */
static size_t search(const Filter *filter, const char **last)
{
    size_t count = 0;
    for (size_t i = 0; i < filter->count; i++)
        if (passes(filter, &filter->candidates[i])) {
            *last = filter->candidates[i].path;
            count++;
        }
    return count;
}

/* Counts the models that match `tag` best, and gives the last. It leaves `filter` set to pass only
 * those. */
static size_t search_tag(Filter *filter, const char *tag, const char **last)
{
    filter->tag = tag;
    for (filter->fit = FIT_EXACT;; filter->fit--) {
        size_t count = search(filter, last);
        if (count > 0 || filter->fit == FIT_LONGER)
            return count;
    }
}

static gander_status fail_with_choices(const Filter *filter, const char *cause, gander_error *err)
{
    char choices[600] = "", more[48] = "";
    size_t length = 0, left_out = 0;
    for (size_t i = 0; i < filter->count; i++) {
        const char *path = filter->candidates[i].path;
        if (!passes(filter, &filter->candidates[i]))
            continue;
        if (left_out > 0 || length + strlen(path) + sizeof ", " > sizeof choices)
            left_out++;
        else
            length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s",
                                       length > 0 ? ", " : "", path);
    }
    if (left_out > 0)
        snprintf(more, sizeof more, " and %zu more", left_out);
    return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s; name one as org/repo/FILE, from %s%s", cause,
                choices, more);
}

static gander_status pick(const Filter *any, const char *tag, const char **out, gander_error *err)
{
    if (any->count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "it has no safetensors, GGUF or PyTorch weights; check the name");
    if (search(any, out) == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s is " ONLY_COMPANIONS, any->candidates->path);
    Filter filter = *any;
    size_t count = tag ? search_tag(&filter, tag, out) : 0;
    if (tag && count == 0) {
        filter.verdict = VERDICT_DOUBTFUL;
        count = search_tag(&filter, tag, out);
    }
    if (tag && count == 0)
        return fail_with_choices(any, "no GGUF file has that tag", err);
    for (size_t i = 0; count == 0 && i < COUNT_OF(PREFERRED_TAGS); i++)
        count = search_tag(&filter, PREFERRED_TAGS[i], out);
    if (count == 0) {
        filter = *any;
        count = search(&filter, out);
    }
    return count == 1 ? GANDER_OK : fail_with_choices(&filter, "several models fit the name", err);
}

/* Finds the one model under `folder`, which is empty or ends in '/'. That is the GGUF file with
 * `tag`, or for a NULL tag, the preferred one. A failure lists the choices. */
static gander_status variant_pick(const Listing *listing, const char *folder, const char *tag,
                                  RepoFile **out, gander_error *err)
{
    Candidate *candidates = mem_alloc(listing->count + 1, sizeof *candidates);
    if (!candidates)
        return FAIL_MEMORY(err);
    size_t count = gather(listing, folder, candidates);
    judge_candidates(candidates, count, tag);
    const char *path = NULL;
    gander_status status = pick(&(Filter){candidates, count, VERDICT_MODEL}, tag, &path, err);
    *out = status == GANDER_OK ? listing_find(listing, path) : NULL;
    free(candidates);
    return status;
}

/* ---- The files that go with it ---- */

/* A folder's first vocabulary among these is the only one that is needed. */
static const char *const VOCABULARIES[] = {
    "tokenizer.json",  "tokenizer.model", "spiece.model",  "rwkv_vocab_v20230424.txt",
    "rwkv_vocab*.txt", "tiktoken.model",  "qwen.tiktoken", "tekken.json",
    "vocab.json"};

/* vocab.json needs this too. */
static const char *const MERGES = "merges.txt";

/* Every one of these that the folder has is needed. */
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

/* This may move the listing's RepoFiles, but not their paths. */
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
    ShardName part;
    if (!shard_name_parse(given, &part))
        return GANDER_OK;
    int start = part.stem_length + 1, n_digits = (int)strcspn(given + start, "-");
    for (size_t number = part.count; number > 0; number--) {
        Path path;
        TRY(path_format(path, c->err, "%.*s%0*zu%s", start, given, n_digits, number,
                        given + start + n_digits));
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

/* Marks the shards that `index` names. If `member` is given, does so only if it is one of them. */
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

/* Makes the model's folder the result. */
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

/* Chooses a model in transformers' layout. `weights` is its only file, a shard, or the index. */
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
    if (index && weights != find_first(c, usual_weights, COUNT_OF(usual_weights)))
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
    RepoFile *weights = tag ? NULL : find_first(c, usual_weights, COUNT_OF(usual_weights));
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

/* If the hub gives no listing, asks it for the named file and for those with the usual names. */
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
    TRY(look_for(&c, usual_weights, COUNT_OF(usual_weights)));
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
