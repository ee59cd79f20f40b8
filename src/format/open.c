/* Opening a checkpoint: gathering its files, and handing each to its reader. */
#include "base/utf8.h"
#include "format/catalog.h"
#include "format/cursor.h"
#include "format/names.h"

#include <stdio.h>
#include <string.h>

/* A file's format is told from its first bytes. Its name may mislead: the blobs of a hub cache have
 * no suffix, and a failed download has the right one. */

static bool has_at(const Mapping *bytes, size_t offset, const char *text)
{
    size_t length = strlen(text);
    return offset + length <= bytes->size && memcmp(bytes->data + offset, text, length) == 0;
}

static bool is_web_page(const Mapping *bytes)
{
    static const char *const openings[] = {"<!doctype html", "<html", "<head", "<?xml"};
    size_t at = has_at(bytes, 0, "\xef\xbb\xbf") ? 3 : 0;
    while (at < bytes->size && bytes->data[at] && strchr(" \t\r\n", bytes->data[at]))
        at++;
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        size_t length = strlen(openings[i]);
        if (length <= bytes->size - at &&
            caseless_starts_with((const char *)bytes->data + at, openings[i]))
            return true;
    }
    return false;
}

gander_status check_download(const Mapping *bytes, const char *name, gander_error *err)
{
    if (bytes->size == 0)
        return FAIL_MISWRITTEN(err, "%s: the file is empty", name);
    if (has_at(bytes, 0, "version https://git-lfs"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: this is a Git LFS pointer, not the file itself; run `git lfs pull`, or "
                    "give gander the model's hub name",
                    name);
    if (is_web_page(bytes))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: this is an HTML page, not the file itself; use the page's download link, "
                    "or give gander the model's hub name",
                    name);
    return GANDER_OK;
}

/* The format has no magic number: it begins with a 64-bit length, then that much JSON. */
static bool is_safetensors(const Mapping *bytes)
{
    return has_at(bytes, 8, "{") && memcmp(bytes->data + 4, "\0\0\0\0", 4) == 0;
}

bool recognise_container(const Mapping *bytes, Container *out)
{
    if (has_at(bytes, 0, "GGUF"))
        *out = CONTAINER_GGUF;
    else if (has_at(bytes, 0, "PK\3\4"))
        *out = CONTAINER_PYTORCH;
    else if (is_safetensors(bytes))
        *out = CONTAINER_SAFETENSORS;
    else
        return false;
    return true;
}

/* A pickled magic number, which from protocol 4 on comes after a frame header. */
static bool is_legacy_pytorch(const Mapping *bytes)
{
    const char *magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    return has_at(bytes, 2, magic) || has_at(bytes, 11, magic);
}

static bool is_legacy_ggml(const Mapping *bytes)
{
    return has_at(bytes, 0, "lmgg") || has_at(bytes, 0, "fmgg") || has_at(bytes, 0, "tjgg");
}

/* Whether the file is probably text. UTF-8 has no NUL, and UTF-16 begins with a byte order mark. */
static bool looks_like_text(const Mapping *bytes)
{
    return has_at(bytes, 0, "\xff\xfe") || !memchr(bytes->data, '\0', min_size(bytes->size, 4096));
}

/* Tells the container from a file's first bytes, or else explains what the file is. */
static gander_status detect_container(const Mapping *file, const char *name, Container *out,
                                      gander_error *err)
{
    if (recognise_container(file, out))
        return GANDER_OK;
    if (file->size == 0 && names_weights(name))
        return FAIL_DAMAGED(err, "%s: the file is empty", name);
    TRY(check_download(file, name, err));
    if (is_legacy_pytorch(file))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: this is PyTorch's legacy format, from before version 1.6; load it and "
                    "save it again with a current PyTorch",
                    name);
    if (is_legacy_ggml(file))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: this is a GGML file, the format before GGUF; use the model's GGUF file or "
                    "its original weights",
                    name);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s: this is not a GGUF, safetensors or PyTorch file; name the model's weights or "
                "their folder%s",
                name, looks_like_text(file) ? "" : ", or download it again");
}

/* ---- Gathering the files ---- */

/* Takes over `file`. `split` is filled in if it is GGUF. */
static gander_status add_mapping(Checkpoint *checkpoint, Mapping file, const char *name,
                                 GgufSplit *split, gander_error *err)
{
    *split = (GgufSplit){0};
    TRY(catalog_add_file(checkpoint, file, err));
    Container container;
    TRY(detect_container(&file, name, &container, err));
    if (checkpoint->n_files > 1 && container != checkpoint->container)
        return FAIL_DAMAGED(err, "%s: this shard is not in the format of the others", name);
    checkpoint->container = container;
    gander_status status = container == CONTAINER_GGUF ? gguf_read(checkpoint, &file, split, err)
                           : container == CONTAINER_PYTORCH
                               ? pytorch_read(checkpoint, &file, err)
                               : safetensors_read(checkpoint, &file, err);
    /* The header has been copied, so the pages that the system mapped around it are released. */
    file_release(&file, file.data, file.size);
    return error_at(err, status, name);
}

static gander_status add_file(Checkpoint *checkpoint, const char *path, GgufSplit *split,
                              gander_error *err)
{
    Mapping file;
    TRY(file_map(path, &file, err));
    return add_mapping(checkpoint, file, path, split, err);
}

/* `path` is NULL if there was no memory for it. */
static gander_status add_shard(Checkpoint *checkpoint, const char *path, GgufSplit *split,
                               gander_error *err)
{
    if (!path)
        return FAIL_MEMORY(err);
    if (!path_exists(path))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s: this shard of the model is missing; download it beside the others", path);
    return add_file(checkpoint, path, split, err);
}

/* Completes a split GGUF model, of which the shard at `path` has been read. */
static gander_status add_gguf_shards(Checkpoint *checkpoint, const char *path, GgufSplit given,
                                     gander_error *err)
{
    ShardName name;
    if (!shard_name_parse(path, &name) || name.number != given.index + 1 ||
        name.count != given.count)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: this is shard %zu of %zu, and the others are found by name; restore the "
                    "ending -%05zu-of-%05zu.gguf",
                    path, given.index + 1, given.count, given.index + 1, given.count);
    for (size_t index = 0; index < given.count; index++) {
        if (index == given.index)
            continue;
        const char *other = shard_path(&checkpoint->arena, &name, index + 1);
        GgufSplit split;
        TRY(add_shard(checkpoint, other, &split, err));
        if (split.index != index || split.count != given.count ||
            split.n_tensors != given.n_tensors)
            return FAIL_DAMAGED(err, "%s: its split.* keys are not those of shard %zu of %zu",
                                other, index + 1, given.count);
    }
    if (checkpoint->n_tensors != given.n_tensors)
        return FAIL_DAMAGED(err, "%s: the shards hold %zu tensors, but split.tensors.count is %zu",
                            path, checkpoint->n_tensors, given.n_tensors);
    return GANDER_OK;
}

/* Reads each file that an index's weight map names, once. `files` has room for every entry. */
static gander_status add_listed_shards(Checkpoint *checkpoint, const char *index, json_object *map,
                                       const char **files, gander_error *err)
{
    size_t count = 0;
    json_object_iter entry;
    json_object_object_foreachC(map, entry)
    {
        const char *file = json_member_string(map, entry.key);
        if (!file || strchr(file, '/')) /* An index must not reach outside its folder. */
            return FAIL_MISWRITTEN(err, "%s: tensor %s is not in a file beside the index", index,
                                   entry.key);
        files[count++] = file;
    }
    sort_by_name(files, count, sizeof *files);
    for (size_t i = 0; i < count; i++) {
        GgufSplit unused;
        if (i == 0 || strcmp(files[i - 1], files[i]) != 0)
            TRY(add_shard(checkpoint, path_in(&checkpoint->arena, checkpoint->folder, files[i]),
                          &unused, err));
    }
    TRY(error_at(err, catalog_sort(checkpoint, err), index));
    json_object_object_foreachC(map, entry)
    {
        if (!checkpoint_tensor(checkpoint, entry.key))
            return FAIL_MISWRITTEN(err, "%s: tensor %s is not in %s as listed", index, entry.key,
                                   json_object_get_string(entry.val));
    }
    return GANDER_OK;
}

gander_status read_optional_json(const char *path, bool must_be_utf8, json_object **out,
                                 gander_error *err)
{
    *out = NULL;
    if (!path)
        return FAIL_MEMORY(err);
    if (!path_exists(path))
        return GANDER_OK;
    Mapping file;
    TRY(file_map(path, &file, err));
    gander_status status = check_download(&file, path, err);
    if (status == GANDER_OK)
        status = json_parse(file.data, file.size, path, out, err);
    if (status == GANDER_OK && must_be_utf8)
        status = utf8_check((Text){(const char *)file.data, file.size}, path, err);
    file_unmap(&file);
    return status;
}

static gander_status add_index(Checkpoint *checkpoint, const char *path, gander_error *err)
{
    json_object *index;
    TRY(read_optional_json(path, false, &index, err));
    if (!index)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s: this index of the model's shards is missing; download it", path);
    json_object *map = json_member_of_type(index, "weight_map", json_type_object);
    size_t count = map ? (size_t)json_object_object_length(map) : 0;
    const char **files = mem_alloc(count, sizeof *files);
    gander_status status = count == 0 ? FAIL_MISWRITTEN(err, "%s: it has no weight_map", path)
                           : files    ? add_listed_shards(checkpoint, path, map, files, err)
                                      : FAIL_MEMORY(err);
    free(files);
    json_object_put(index);
    return status;
}

static gander_status add_weights(Checkpoint *checkpoint, const char *path, gander_error *err)
{
    if (path_has_suffix(path, INDEX_SUFFIX))
        return add_index(checkpoint, path, err);
    ShardName name;
    if (shard_name_parse(path, &name) && name.count > 1 && path_exists(path) &&
        (strcmp(name.extension, ".safetensors") == 0 || strcmp(name.extension, ".bin") == 0)) {
        const char *index = shard_index_path(&checkpoint->arena, &name);
        return index ? add_index(checkpoint, index, err) : FAIL_MEMORY(err);
    }
    GgufSplit split;
    TRY(add_file(checkpoint, path, &split, err));
    return split.count > 1 ? add_gguf_shards(checkpoint, path, split, err) : GANDER_OK;
}

/* Takes over `config`, which may be NULL. */
static gander_status add_config(Checkpoint *checkpoint, json_object *config, const char *name,
                                const char *prefix, gander_error *err)
{
    gander_status status = config ? config_read(checkpoint, config, prefix, err) : GANDER_OK;
    json_object_put(config);
    return error_at(err, status, name);
}

static gander_status add_config_file(Checkpoint *checkpoint, const char *name, const char *prefix,
                                     gander_error *err)
{
    const char *path = path_in(&checkpoint->arena, checkpoint->folder, name);
    json_object *config;
    TRY(read_optional_json(path, false, &config, err));
    TRY(add_config(checkpoint, config, path, prefix, err));
    return error_at(err, catalog_sort(checkpoint, err), path);
}

/* Completes a checkpoint whose weights, which are at `weights`, have been read. */
static gander_status add_settings(Checkpoint *checkpoint, const char *weights, gander_error *err)
{
    TRY(error_at(err, catalog_sort(checkpoint, err), weights));
    /* GGUF has its own settings, and .pth and .st files come with none. So a config.json beside any
     * of them belongs to another model. */
    if (checkpoint->container == CONTAINER_GGUF || path_has_suffix(weights, ".pth") ||
        path_has_suffix(weights, ".st"))
        return GANDER_OK;
    TRY(add_config_file(checkpoint, "config.json", "", err));
    return add_config_file(checkpoint, "generation_config.json", "generation_config.", err);
}

bool checkpoint_lacks_table(const Checkpoint *checkpoint)
{
    const char *architecture = "";
    char key[128];
    size_t width = 0;
    checkpoint_string(checkpoint, "general.architecture", &architecture, NULL);
    snprintf(key, sizeof key, "%s.embedding_length_per_layer_input", architecture);
    checkpoint_size(checkpoint, key, &width, NULL);
    return width && !checkpoint_tensor(checkpoint, "per_layer_token_embd.weight");
}

/* A GGUF model's table of per-layer embeddings may be in a file beside it. That file repeats the
 * model's settings, which are dropped. */
static gander_status add_table_file(Checkpoint *checkpoint, const char *path, gander_error *err)
{
    const FolderEntry *entry, *best = NULL;
    size_t best_affinity = 0, n_settings = checkpoint->n_settings;
    TRY(folder_list(checkpoint->folder, &checkpoint->arena, &entry, err));
    for (; entry->path; entry++) {
        size_t affinity = table_affinity(path_file_name(path), entry->name);
        best = affinity > best_affinity ? entry : best;
        best_affinity = max_size(affinity, best_affinity);
    }
    if (!best)
        return GANDER_OK;
    GgufSplit unused;
    TRY(add_file(checkpoint, best->path, &unused, err));
    checkpoint->n_settings = n_settings;
    return error_at(err, catalog_sort(checkpoint, err), best->path);
}

static gander_status read_path(Checkpoint *checkpoint, const char *path, gander_error *err)
{
    if (path_is_folder(path)) {
        checkpoint->folder = checkpoint->name;
        TRY(folder_find_model(&checkpoint->arena, checkpoint->folder, &path, err));
    } else {
        checkpoint->folder = arena_take(&checkpoint->arena, path_folder(path));
        if (!checkpoint->folder)
            return FAIL_MEMORY(err);
    }
    TRY(add_weights(checkpoint, path, err));
    TRY(add_settings(checkpoint, path, err));
    return checkpoint_lacks_table(checkpoint) ? add_table_file(checkpoint, path, err) : GANDER_OK;
}

static gander_status read_outlines(Checkpoint *checkpoint, const char *path, Outline *outlines,
                                   size_t count, gander_error *err)
{
    checkpoint->folder = arena_take(&checkpoint->arena, path_folder(path));
    if (!checkpoint->folder)
        return FAIL_MEMORY(err);
    checkpoint->is_outline = true;
    bool is_alone = count == 1;
    for (Outline *outline = outlines; count-- > 0; outline++) {
        Mapping bytes = outline->bytes;
        outline->bytes = (Mapping){0};
        GgufSplit unused;
        size_t n_settings = checkpoint->n_settings;
        TRY(add_mapping(checkpoint, bytes, outline->name, &unused, err));
        /* A table's file that comes with its model repeats that model's settings. */
        if (!is_alone && caseless_starts_with(path_file_name(outline->name), TABLE_PREFIX))
            checkpoint->n_settings = n_settings;
    }
    return add_settings(checkpoint, path, err);
}

static gander_status add_config_text(Checkpoint *checkpoint, const char *text, gander_error *err)
{
    json_object *config;
    TRY(json_parse(text, strlen(text), "config", &config, err));
    TRY(add_config(checkpoint, config, "config", "", err));
    return error_at(err, catalog_sort(checkpoint, err), checkpoint->name);
}

static gander_status read_bytes(Checkpoint *checkpoint, Mapping bytes, const char *config_text,
                                gander_error *err)
{
    GgufSplit split;
    TRY(add_mapping(checkpoint, bytes, checkpoint->name, &split, err));
    if (split.count > 1)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "%s: this is shard %zu of %zu; open it by path, so that the others are found",
                    checkpoint->name, split.index + 1, split.count);
    if (config_text && checkpoint->container != CONTAINER_GGUF)
        return add_config_text(checkpoint, config_text, err);
    return error_at(err, catalog_sort(checkpoint, err), checkpoint->name);
}

/* Makes an empty checkpoint. Even after a failure, the caller passes *out to finish(). */
static gander_status create(const char *name, Checkpoint **out, gander_error *err)
{
    Checkpoint *checkpoint = *out = mem_alloc(1, sizeof *checkpoint);
    if (!checkpoint || !(checkpoint->name = arena_string(&checkpoint->arena, name, strlen(name))))
        return FAIL_MEMORY(err);
    checkpoint->container = CONTAINER_SAFETENSORS; /* Until a file says otherwise. */
    return GANDER_OK;
}

static gander_status finish(gander_status status, Checkpoint **out)
{
    if (status != GANDER_OK) {
        checkpoint_close(*out);
        *out = NULL;
    }
    return status;
}

gander_status checkpoint_open(const char *path, Checkpoint **out, gander_error *err)
{
    gander_status status = create(path, out, err);
    return finish(status ? status : read_path(*out, path, err), out);
}

gander_status checkpoint_open_bytes(Mapping bytes, const char *name, const char *config,
                                    Checkpoint **out, gander_error *err)
{
    gander_status status = create(name, out, err);
    if (status != GANDER_OK)
        file_unmap(&bytes);
    return finish(status ? status : read_bytes(*out, bytes, config, err), out);
}

gander_status checkpoint_open_config(const char *config, const char *name, Checkpoint **out,
                                     gander_error *err)
{
    gander_status status = create(name, out, err);
    return finish(status ? status : add_config_text(*out, config, err), out);
}

gander_status checkpoint_open_outline(const char *path, Outline *outlines, size_t count,
                                      Checkpoint **out, gander_error *err)
{
    gander_status status = create(path_file_name(path), out, err);
    return finish(status ? status : read_outlines(*out, path, outlines, count, err), out);
}

static bool gguf_header_runs_past(const Mapping *start)
{
    Checkpoint *scratch;
    GgufSplit unused;
    bool runs_past = create("", &scratch, NULL) == GANDER_OK &&
                     gguf_read(scratch, start, &unused, NULL) != GANDER_OK &&
                     scratch->header_cut_short;
    checkpoint_close(scratch);
    return runs_past;
}

size_t header_size_guess(const Mapping *start)
{
    enum { FIRST_GUESS = 4096, LENGTH_BYTES = 8 };
    Container container;
    if (start->size == 0)
        return FIRST_GUESS;
    if (!recognise_container(start, &container) || container == CONTAINER_PYTORCH)
        return 0;
    if (container == CONTAINER_SAFETENSORS)
        return min_size(LENGTH_BYTES +
                            cursor_unsigned(&(Cursor){start->data, start->size}, LENGTH_BYTES),
                        LONGEST_TEXT);
    /* GGUF states no length, and a vocabulary can make its header many megabytes long. */
    return gguf_header_runs_past(start) ? min_size(start->size * 4, LONGEST_TEXT) : 0;
}

void checkpoint_close(Checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->n_files; i++)
        file_unmap(&checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->tensors);
    free(checkpoint->settings);
    arena_free(&checkpoint->arena);
    free(checkpoint);
}
