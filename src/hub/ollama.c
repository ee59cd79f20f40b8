#include "hub/ollama.h"

#include "base/machine.h"
#include "base/utf8.h"
#include "format/catalog.h"

#define DEFAULT_HOST "registry.ollama.ai"
#define DEFAULT_NAMESPACE "library"
#define LAYER_TYPE "application/vnd.ollama.image."

enum { LARGEST_MANIFEST = 4 << 20, LARGEST_TEXT_LAYER = 1 << 20, MOST_STORES = 2 };

/* ---- Names ---- */

/* These are Ollama's rules, except that a host must also fit in a file's name. */
static bool set_part(OllamaName *name, size_t part, Text text)
{
    static const char *const marks[] = {"_-.:", "_-", "_-.", "_-."};
    if (text.length == 0 || text.length > (part == OLLAMA_HOST ? MAX_OLLAMA_PART : 80))
        return false;
    for (size_t i = 0; i < text.length; i++) {
        char c = text.bytes[i];
        if (!strchr(LETTERS_AND_DIGITS, c) && !strchr(i ? marks[part] : "_", c))
            return false;
    }
    memcpy(name->parts[part], text.bytes, text.length);
    name->parts[part][text.length] = '\0';
    return true;
}

bool ollama_name_parse(const char *text, OllamaName *out)
{
    *out = (OllamaName){{DEFAULT_HOST, DEFAULT_NAMESPACE, "", "latest"}};
    text += caseless_starts_with(text, OLLAMA_SCHEME) ? strlen(OLLAMA_SCHEME) : 0;
    const char *colon = strchr(path_file_name(text), ':'); /* An earlier one precedes a port. */
    if (colon && !set_part(out, OLLAMA_TAG, text_of(colon + 1)))
        return false;
    const char *end = colon ? colon : text + strlen(text);
    for (size_t part = OLLAMA_MODEL + 1; part-- > 0;) {
        const char *start = end;
        while (start > text && start[-1] != '/')
            start--;
        if (!set_part(out, part, (Text){start, (size_t)(end - start)}))
            return false;
        out->has_host = part == OLLAMA_HOST;
        if (start == text)
            return true;
        end = start - 1;
    }
    return false;
}

/* ---- Stores ---- */

/* The second usual place belongs to the service that Ollama's installer sets up on Linux. */
static gander_status locate_stores(Path stores[MOST_STORES], size_t *count, gander_error *err)
{
    const char *chosen = getenv("OLLAMA_MODELS");
    *count = 0;
    if (chosen && *chosen)
        return path_format(stores[(*count)++], err, "%s", chosen);
    Path room;
    const char *home = home_folder(room, sizeof room);
    if (home)
        TRY(path_format(stores[(*count)++], err, "%s/.ollama/models", home));
    return path_format(stores[(*count)++], err, "/usr/share/ollama/.ollama/models");
}

/* A folder that is missing or cannot be read is empty. */
static gander_status list_or_empty(const char *folder, Arena *arena, const FolderEntry **out,
                                   gander_error *err)
{
    static const FolderEntry none;
    gander_status status = folder_list(folder, arena, out, NULL);
    *out = status == GANDER_OK ? *out : &none;
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}

/* Sets out->manifest if `folder` has the name's parts from `part` on. An exact spelling wins. */
/* NOLINTNEXTLINE(misc-no-recursion): a name has four parts. */
static gander_status find_parts(const char *folder, const OllamaName *name, size_t part,
                                Arena *arena, OllamaEntry *out, gander_error *err)
{
    if (part == N_OLLAMA_PARTS)
        return path_format(out->manifest, err, "%s", path_is_folder(folder) ? "" : folder);
    const FolderEntry *entries;
    TRY(list_or_empty(folder, arena, &entries, err));
    for (int is_exact = 1; is_exact >= 0; is_exact--)
        for (const FolderEntry *e = entries; e->name && !*out->manifest; e++)
            if (caseless_equals(e->name, name->parts[part]) &&
                (strcmp(e->name, name->parts[part]) == 0) == is_exact)
                TRY(find_parts(e->path, name, part + 1, arena, out, err));
    return GANDER_OK;
}

gander_status ollama_find(const OllamaName *name, OllamaEntry *out, gander_error *err)
{
    Path stores[MOST_STORES];
    size_t count;
    *out->manifest = '\0';
    gander_status status = locate_stores(stores, &count, err);
    Arena arena = {0};
    for (size_t i = 0; status == GANDER_OK && i < count && !*out->manifest; i++) {
        memcpy(out->store, stores[i], strlen(stores[i]) + 1);
        const char *manifests = path_in(&arena, stores[i], "manifests");
        status = manifests ? find_parts(manifests, name, 0, &arena, out, err) : FAIL_MEMORY(err);
    }
    arena_free(&arena);
    return status;
}

/* ---- Manifests ---- */

#define FAIL_BROKEN(err, ...) FAIL_ADVISING(err, "run `ollama pull` for it again", __VA_ARGS__)

static gander_status check_size(const char *path, size_t most, gander_error *err)
{
    if (file_info(path).stamp.size > most)
        return FAIL_BROKEN(err, "%s has more than %zu MiB", path, most >> 20);
    return GANDER_OK;
}

/* A digest becomes a file's name, so nothing but a hash may pass. */
static gander_status locate_layer(const OllamaEntry *entry, json_object *layer, Path out,
                                  gander_error *err)
{
    const char *digest = json_text(json_member(layer, "digest")).bytes;
    size_t start = strlen("sha256:");
    if ((strncmp(digest, "sha256:", start) != 0 && strncmp(digest, "sha256-", start) != 0) ||
        strspn(digest + start, "0123456789abcdefABCDEF") != SHA256_DIGITS ||
        digest[start + SHA256_DIGITS])
        return FAIL_BROKEN(err, "%s has a digest that is no SHA-256", entry->manifest);
    TRY(path_format(out, err, "%s/blobs/sha256-%s", entry->store, digest + start));
    FileInfo blob = file_info(out);
    json_object *size = json_member_of_type(layer, "size", json_type_int);
    if (blob.kind != FILE_REGULAR ||
        (size && blob.stamp.size != (uint64_t)json_object_get_int64(size)))
        return FAIL_BROKEN(err, "%s is missing, or has the wrong size", out);
    return GANDER_OK;
}

/* As in Ollama, the last layer of a type counts. */
static gander_status read_layers(const OllamaEntry *entry, json_object *layers, OllamaModel *out,
                                 gander_error *err)
{
    for (size_t i = 0; layers && i < json_object_array_length(layers); i++) {
        json_object *layer = json_object_array_get_idx(layers, i);
        Text type = json_text(json_member(layer, "mediaType"));
        char *path = text_is(type, LAYER_TYPE "model")    ? out->weights
                     : text_is(type, LAYER_TYPE "params") ? out->params
                     : text_is(type, LAYER_TYPE "system") ? out->system
                                                          : NULL;
        if (path)
            TRY(locate_layer(entry, layer, path, err));
        /* Text needs no projector, so a broken one is only left out. */
        if (text_is(type, LAYER_TYPE "projector") &&
            locate_layer(entry, layer, out->projector, NULL) != GANDER_OK)
            *out->projector = '\0';
        if (text_is(type, LAYER_TYPE "adapter"))
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "in Ollama's store it has an adapter, which gander cannot apply; merge the "
                        "adapter into its model, and name the result");
    }
    if (!*out->weights)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "Ollama's store has no GGUF file for it, as with cloud and MLX models; choose "
                    "another tag");
    return GANDER_OK;
}

gander_status ollama_read(const OllamaEntry *entry, OllamaModel *out, gander_error *err)
{
    *out->weights = *out->params = *out->system = *out->projector = '\0';
    json_object *manifest;
    TRY(check_size(entry->manifest, LARGEST_MANIFEST, err));
    TRY(json_read_file(entry->manifest, &manifest, err));
    gander_status status =
        read_layers(entry, json_member_of_type(manifest, "layers", json_type_array), out, err);
    json_object_put(manifest);
    return status;
}

/* ---- Settings ---- */

/* The stop strings are left out, since they go with Ollama's template, which gander does not use.
 */
static gander_status add_parameters(json_object *params, Checkpoint *checkpoint, gander_error *err)
{
    static const char *const keys[][2] = {
        {"temperature", "generation_config.temperature"},
        {"top_k", "generation_config.top_k"},
        {"top_p", "generation_config.top_p"},
        {"min_p", "generation_config.min_p"},
        {"repeat_penalty", "generation_config.repetition_penalty"},
        {"presence_penalty", "generation_config.presence_penalty"},
        {"frequency_penalty", "generation_config.frequency_penalty"},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *value = json_member(params, keys[i][0]);
        if (json_object_is_type(value, json_type_int) ||
            json_object_is_type(value, json_type_double))
            TRY(catalog_add_setting(checkpoint, keys[i][1],
                                    (Setting){SETTING_REAL, .real = json_object_get_double(value)},
                                    err));
    }
    return GANDER_OK;
}

static gander_status add_params_layer(const char *path, Checkpoint *checkpoint, gander_error *err)
{
    json_object *params;
    TRY(check_size(path, LARGEST_TEXT_LAYER, err));
    TRY(json_read_file(path, &params, err));
    gander_status status = add_parameters(params, checkpoint, err);
    json_object_put(params);
    return status;
}

static gander_status add_system_layer(const char *path, Checkpoint *checkpoint, gander_error *err)
{
    Mapping file;
    TRY(check_size(path, LARGEST_TEXT_LAYER, err));
    TRY(file_map(path, &file, err));
    Setting text = {SETTING_STRING, file.size};
    text.string =
        arena_string(&checkpoint->arena, file.size ? (const char *)file.data : "", file.size);
    file_unmap(&file);
    if (!text.string)
        return FAIL_MEMORY(err);
    TRY(utf8_check((Text){text.string, text.length}, path, err));
    return text.length ? catalog_add_setting(checkpoint, KEY_SYSTEM_PROMPT, text, err) : GANDER_OK;
}

gander_status ollama_add_settings(const OllamaModel *model, Checkpoint *checkpoint,
                                  gander_error *err)
{
    if (*model->params)
        TRY(add_params_layer(model->params, checkpoint, err));
    if (*model->system)
        TRY(add_system_layer(model->system, checkpoint, err));
    if (*model->projector &&
        !(checkpoint->tower_path = arena_take(&checkpoint->arena, strdup(model->projector))))
        return FAIL_MEMORY(err);
    return catalog_sort(checkpoint, err);
}

/* ---- Listing ---- */

typedef struct Lister {
    gander_model_visitor visit;
    void *user;
    const char *parts[N_OLLAMA_PARTS]; /* Of the manifest that the walk has reached. */
    Arena arena;
} Lister;

/* A model is listed if it can be opened by its name, and that name leads to this manifest. */
static gander_status list_manifest(Lister *l, const char *manifest, gander_error *err)
{
    const char *host = l->parts[OLLAMA_HOST], *owner = l->parts[OLLAMA_NAMESPACE];
    bool shows_host = !caseless_equals(host, DEFAULT_HOST);
    bool shows_owner = shows_host || !caseless_equals(owner, DEFAULT_NAMESPACE);
    Path text;
    TRY(path_format(text, err, "%s%s%s%s%s:%s", shows_host ? host : "", shows_host ? "/" : "",
                    shows_owner ? owner : "", shows_owner ? "/" : "", l->parts[OLLAMA_MODEL],
                    l->parts[OLLAMA_TAG]));
    OllamaName name;
    OllamaEntry entry;
    OllamaModel model;
    if (!ollama_name_parse(text, &name))
        return GANDER_OK;
    TRY(ollama_find(&name, &entry, err));
    if (strcmp(entry.manifest, manifest) != 0)
        return GANDER_OK;
    gander_status status = ollama_read(&entry, &model, NULL);
    if (status != GANDER_OK)
        return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
    uint64_t bytes = file_info(model.weights).stamp.size + file_info(model.projector).stamp.size;
    gander_stored_model stored = {text, "ollama", model.weights, bytes};
    return l->visit(l->user, &stored) ? GANDER_OK : FAIL_CANCELLED(err);
}

/* NOLINTNEXTLINE(misc-no-recursion): a name has four parts. */
static gander_status list_parts(Lister *l, const char *path, size_t part, gander_error *err)
{
    if (part == N_OLLAMA_PARTS)
        return list_manifest(l, path, err);
    const FolderEntry *entry;
    TRY(list_or_empty(path, &l->arena, &entry, err));
    for (; entry->name; entry++) {
        l->parts[part] = entry->name;
        TRY(list_parts(l, entry->path, part + 1, err));
    }
    return GANDER_OK;
}

gander_status ollama_list(gander_model_visitor visit, void *user, gander_error *err)
{
    Path stores[MOST_STORES];
    size_t count;
    gander_status status = locate_stores(stores, &count, err);
    Lister l = {visit, user};
    for (size_t i = 0; status == GANDER_OK && i < count; i++) {
        const char *manifests = path_in(&l.arena, stores[i], "manifests");
        status = manifests ? list_parts(&l, manifests, 0, err) : FAIL_MEMORY(err);
    }
    arena_free(&l.arena);
    return status;
}
