#include "format/names.h"

#include "base/buffer.h"
#include "gander/hub.h"

#include <ctype.h>
#include <string.h>

const char *const usual_weights[] = {"model.safetensors", "model.safetensors.index.json",
                                     "pytorch_model.bin", "pytorch_model.bin.index.json"};

bool names_weights(const char *path)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st", ".pth", ".bin"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(path, suffixes[i]))
            return true;
    return false;
}

bool could_be_model(const char *path)
{
    return names_weights(path) && !path_has_suffix(path, ".bin");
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

/* ---- Companions ---- */

/* No model's name begins with one of these, though it may have them further on. */
static const char *const PREFIXES[] = {"mtp",     "dflash",    "dspark",  "eagle3",
                                       "imatrix", "projector", "adapter", "ple"};

/* These words may mark a companion, but may also be part of a model's name. */
static const char *const WORDS[] = {
    "mtp",    "fastmtp", "nextn",      "dflash",    "dspark",    "eagle", "medusa",
    "draft",  "drafter", "speculator", "assistant", "head",      "lora",  "adapter",
    "vision", "visual",  "audio",      "encoder",   "projector", "vit",   "clip"};

/* Whether `word`, and perhaps a version's digits, make up a whole word at `at`. */
static bool is_word_at(const char *at, const char *word)
{
    size_t length = strlen(word);
    if (!caseless_starts_with(at, word))
        return false;
    return !isalpha((unsigned char)at[length + strspn(at + length, "0123456789")]);
}

static bool has_word(const char *text, const char *word)
{
    for (const char *at = text; *at; at++)
        if ((at == text || !isalnum((unsigned char)at[-1])) && is_word_at(at, word))
            return true;
    return false;
}

/* A model that was quantised with an importance matrix often has "imatrix" in its name too, but it
 * also names its type. */
static bool is_importance_matrix(const char *name)
{
    bool is_quantised = has_word(name, "q") || has_word(name, "iq");
    return caseless_find(name, "imatrix.gguf") || (has_word(name, "imatrix") && !is_quantised);
}

bool is_companion(const char *path)
{
    const char *name = path_file_name(path);
    for (size_t i = 0; i < COUNT_OF(PREFIXES); i++)
        if (is_word_at(name, PREFIXES[i]))
            return true;
    return caseless_find(name, "mmproj") || is_importance_matrix(name);
}

static unsigned companion_words(const char *path)
{
    unsigned bits = 0;
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        bits |= (unsigned)has_word(path, WORDS[i]) << i;
    return bits;
}

/* The bits for each weight of the type whose name begins at `at`, such as 4 for "IQ4_XS"; or 0. */
static unsigned long type_bits_at(const char *at)
{
    static const char *const types[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (is_word_at(at, types[i]) && isdigit((unsigned char)at[strlen(types[i])]))
            return strtoul(at + strlen(types[i]), NULL, 10);
    return 0;
}

/* Where the last type that a path names begins, or NULL. */
static const char *last_type_in(const char *path)
{
    const char *found = NULL;
    for (const char *at = path; *at; at++)
        if ((at == path || !isalnum((unsigned char)at[-1])) && type_bits_at(at))
            found = at;
    return found;
}

/* It is 16 if the path names no type. */
static unsigned nominal_bits(const char *path)
{
    unsigned long bits = last_type_in(path) ? type_bits_at(last_type_in(path)) : 16;
    return bits <= 32 ? (unsigned)bits : 16;
}

static Verdict verdict_beside(const Candidate *c, const Candidate *other)
{
    /* Scales add about half a bit. A wider type may hold tensors of a narrower one, and so need not
     * be larger. */
    double widening = (c->bits + 0.5) / (other->bits + 0.5);
    double expected = (double)other->size * widening, size = (double)c->size;
    double least = widening < 1 ? expected : (double)other->size;
    /* One model's mixes differ in size too. So if both names have the same words, a file must be
     * much smaller to count as a companion. */
    if (size < least * (c->words == other->words ? 0.5 : 0.75))
        return VERDICT_COMPANION;
    /* A word such as "draft" counts against a file only if the other file's name lacks it. */
    bool is_plainer = c->words != other->words && !(other->words & ~c->words);
    if (!is_plainer)
        return VERDICT_MODEL;
    return size > 0.75 * expected && size < 1.35 * expected ? VERDICT_DOUBTFUL : VERDICT_COMPANION;
}

void judge_candidates(Candidate *candidates, size_t count, const char *asked)
{
    unsigned excused = asked ? companion_words(asked) : 0;
    for (size_t i = 0; i < count; i++) {
        Candidate *c = &candidates[i];
        c->verdict = is_companion(c->path) ? VERDICT_COMPANION : VERDICT_MODEL;
        c->words = companion_words(c->path) & ~excused;
        c->bits = c->verdict == VERDICT_MODEL ? nominal_bits(c->path) : 0;
    }
    for (size_t i = 0; i < count; i++) {
        Candidate *c = &candidates[i];
        for (size_t k = 0; k < count && c->words && c->verdict != VERDICT_COMPANION; k++) {
            Verdict verdict = candidates[k].bits ? verdict_beside(c, &candidates[k]) : c->verdict;
            c->verdict = verdict < c->verdict ? verdict : c->verdict;
        }
    }
}

/* ---- Finding the model in a folder ---- */

static bool are_shards_of_one_model(const char *a, const char *b)
{
    ShardName x, y;
    return shard_name_parse(a, &x) && shard_name_parse(b, &y) && x.count == y.count &&
           x.stem_length == y.stem_length && memcmp(a, b, (size_t)x.stem_length) == 0 &&
           strcmp(x.extension, y.extension) == 0;
}

bool is_part_of(const char *path, const char *whole)
{
    size_t length = strlen(whole);
    if (strncmp(path, whole, length) == 0 && (!length || !path[length] || path[length] == '/'))
        return true;
    return are_shards_of_one_model(path, whole);
}

/* Fills `out` with the files of weights among `entries`. A set of shards counts once. Returns how
 * many there are. */
static size_t gather(const FolderEntry *entries, Candidate *out)
{
    size_t count = 0;
    for (const FolderEntry *entry = entries; entry->name; entry++) {
        if (entry->name[0] == '.' || !could_be_model(entry->name))
            continue;
        if (count == 0 || !are_shards_of_one_model(out[count - 1].path, entry->name))
            out[count++] = (Candidate){entry->name};
        out[count - 1].size += entry->info.stamp.size;
    }
    return count;
}

/* Gives the files of weights among `entries`, each with its verdict. */
static gander_status judge_entries(Arena *arena, const FolderEntry *entries, Candidate **out,
                                   size_t *count, gander_error *err)
{
    size_t n_entries = 0;
    while (entries[n_entries].name)
        n_entries++;
    if (!(*out = arena_alloc(arena, n_entries, sizeof **out)))
        return FAIL_MEMORY(err);
    *count = gather(entries, *out);
    judge_candidates(*out, *count, NULL);
    return GANDER_OK;
}

/* Gives the name of the one model among `entries`. */
static gander_status choose(Arena *arena, const FolderEntry *entries, const char **out,
                            gander_error *err)
{
    size_t count, n_models = 0, length = 0;
    Candidate *candidates;
    TRY(judge_entries(arena, entries, &candidates, &count, err));
    if (count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this folder has no pytorch_model.bin and no .safetensors, .gguf, .pth or .st "
                    "file; name a model's folder or file");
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
    for (size_t i = 0; i < COUNT_OF(usual_weights); i++) {
        *out = path_in(arena, folder, usual_weights[i]);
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

/* ---- Finding every model under a folder ---- */

static bool is_usual_weights(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(usual_weights); i++)
        if (strcmp(name, usual_weights[i]) == 0)
            return true;
    return false;
}

/* Whether the folder is one model of transformers', whatever else it holds. */
static bool is_model_folder(const FolderEntry *entries)
{
    bool has_config = false, has_safetensors = false;
    for (const FolderEntry *entry = entries; entry->name; entry++) {
        if (is_usual_weights(entry->name))
            return true;
        has_config |= strcmp(entry->name, "config.json") == 0;
        has_safetensors |= path_has_suffix(entry->name, ".safetensors");
    }
    return has_config && has_safetensors;
}

static gander_status add_path(TextBuffer *paths, const char *path, gander_error *err)
{
    if (!path)
        return FAIL_MEMORY(err);
    text_buffer_add(paths, path, strlen(path) + 1);
    return text_buffer_status(paths, err);
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` limits it. */
static gander_status find_models(Arena *arena, const char *folder, int depth, TextBuffer *paths,
                                 gander_error *err)
{
    const FolderEntry *entries;
    Candidate *candidates;
    size_t count;
    TRY(folder_list(folder, arena, &entries, err));
    if (is_model_folder(entries))
        return add_path(paths, folder, err);
    TRY(judge_entries(arena, entries, &candidates, &count, err));
    for (size_t i = 0; i < count; i++)
        if (candidates[i].verdict == VERDICT_MODEL)
            TRY(add_path(paths, path_in(arena, folder, candidates[i].path), err));
    for (const FolderEntry *entry = entries; depth > 0 && entry->name; entry++)
        if (entry->info.kind == FILE_FOLDER && entry->name[0] != '.' &&
            path_is_readable(entry->path))
            TRY(find_models(arena, entry->path, depth - 1, paths, err));
    return GANDER_OK;
}

gander_status gander_find_models(const char *folder, char **paths, gander_error *err)
{
    enum { DEPTH = 2 }; /* LM Studio keeps its files in PUBLISHER/MODEL/. */
    Arena arena = {0};
    TextBuffer found = {0};
    gander_status status = find_models(&arena, folder, DEPTH, &found, err);
    arena_free(&arena);
    *paths = NULL;
    if (status == GANDER_OK)
        return (*paths = text_buffer_release(&found)) ? GANDER_OK : FAIL_MEMORY(err);
    text_buffer_free(&found);
    return status;
}

static size_t affinity(const char *model_name, const char *prefix, const char *name)
{
    if (!caseless_starts_with(name, prefix) || !path_has_suffix(name, ".gguf"))
        return 0;
    const char *rest = name + strlen(prefix), *type = last_type_in(rest);
    size_t stem = type && type > rest ? (size_t)(type - rest) - 1 : strlen(rest) - strlen(".gguf");
    size_t shared = 0;
    while (rest[shared] &&
           tolower((unsigned char)rest[shared]) == tolower((unsigned char)model_name[shared]))
        shared++;
    return shared >= stem && !isalnum((unsigned char)model_name[stem]) ? shared : 0;
}

size_t draft_head_affinity(const char *model_name, const char *name)
{
    return affinity(model_name, "mtp-", name);
}

size_t table_affinity(const char *model_name, const char *name)
{
    bool is_marked = caseless_starts_with(model_name, "no-ple-");
    return affinity(model_name + (is_marked ? strlen("no-ple-") : 0), TABLE_PREFIX, name);
}

/* ---- Vision towers ---- */

static size_t word_length(const char *at)
{
    size_t length = 0;
    bool is_type = type_bits_at(at); /* "Q4_K_M" is one word. */
    while (isalnum((unsigned char)at[length]) || (unsigned char)at[length] >= 0x80 ||
           (is_type && at[length] == '_'))
        length++;
    return length;
}

/* Whether a word of a file's name says how the file was made, and not which model it holds. */
static bool is_packaging(const char *at)
{
    static const char *const words[] = {"mmproj", "model",   "ggml", "gguf", "ud", "i1",
                                        "imat",   "imatrix", "mtp",  "no",   "ple"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (word_length(at) == strlen(words[i]) && caseless_starts_with(at, words[i]))
            return true;
    return type_bits_at(at) != 0;
}

/* The next word before `end` that names the model, or NULL. */
static const char *next_naming_word(const char *at, const char *end)
{
    for (; at < end; at += max_size(word_length(at), 1))
        if (word_length(at) && !is_packaging(at))
            return at;
    return NULL;
}

/* In a file's name, the model's name ends at a type after it, or else at the shard's number. */
static const char *end_of_naming(const char *name)
{
    ShardName shard;
    const char *end = name + strlen(name), *type = last_type_in(name);
    if (type && next_naming_word(name, type))
        return type;
    return shard_name_parse(name, &shard) ? name + shard.stem_length : end;
}

static bool name_one_model(const char *a, const char *b)
{
    const char *a_end = end_of_naming(a), *b_end = end_of_naming(b);
    for (;;) {
        a = next_naming_word(a, a_end);
        b = next_naming_word(b, b_end);
        if (!a || !b || word_length(a) != word_length(b))
            return !a && !b;
        for (size_t n = word_length(a); n > 0; n--)
            if (tolower((unsigned char)*a++) != tolower((unsigned char)*b++))
                return false;
    }
}

size_t tower_affinity(const char *model_name, const char *name)
{
    static const char *const types[] = {"f32", "q8", "bf16", "f16"}; /* The last is best. */
    enum { NAMELESS = 1, NAMED = NAMELESS + COUNT_OF(types) + 1, OWN = 2 * NAMED };
    if (!has_word(name, "mmproj") || !path_has_suffix(name, ".gguf") || name[0] == '.')
        return 0;
    if (caseless_starts_with(name, TOWER_PREFIX) &&
        strcmp(name + strlen(TOWER_PREFIX), model_name) == 0)
        return OWN;
    size_t rank = 0;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (last_type_in(name) && is_word_at(last_type_in(name), types[i]))
            rank = i + 1;
    if (!next_naming_word(name, end_of_naming(name)))
        return NAMELESS + rank;
    return name_one_model(model_name, name) ? NAMED + rank : 0;
}

bool is_in_folder_of_its_type(const char *model_path)
{
    const char *name = path_file_name(model_path), *type = last_type_in(name);
    if (!type || name == model_path)
        return false;
    size_t length = word_length(type);
    const char *folder = name - 1;
    while (folder > model_path && folder[-1] != '/')
        folder--;
    for (const char *at = folder; at + length < name; at++)
        if (strncmp(at, type, length) == 0)
            return true;
    return false;
}

size_t tower_path_affinity(const char *model_path, const char *path)
{
    enum { NEARER = 100 }; /* More than any name's affinity. */
    const char *model_name = path_file_name(model_path), *name = path_file_name(path);
    size_t folder_length = (size_t)(name - path), affinity = tower_affinity(model_name, name);
    if (!affinity || !path_has_suffix(model_name, ".gguf") || is_companion(model_name) ||
        strncmp(model_path, path, folder_length) != 0)
        return 0;
    const char *slash = strchr(model_path + folder_length, '/');
    if (!slash)
        return NEARER + affinity;
    return slash + 1 == model_name && is_in_folder_of_its_type(model_path) ? affinity : 0;
}
