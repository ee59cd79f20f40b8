/* Finding a model's tokenizer, and handing it to the reader for its form. */
#include "base/inputs.h"
#include "base/utf8.h"
#include "gander/hub.h"
#include "text/read/builder.h"

#define WORLD_FILE "rwkv_vocab_v20230424.txt"

enum { WORLD_SIZE = 65530, WORLD_ROWS = 65536, NEOX_SIZE = 50277, NEOX_ROWS = 50304 };

/* Where a tokenizer may be. Each list ends with NULL. */
typedef struct Places {
    const char *files[9]; /* In the model's folder. */
    const char *hub_names[3];
} Places;

static const Places usual_places = {{"tokenizer.json", "tokenizer.model", "spiece.model",
                                     WORLD_FILE, "tiktoken.model", "qwen.tiktoken", "tekken.json",
                                     "vocab.json"}};
static const Places world_places = {
    {WORLD_FILE, "tokenizer.json"},
    {"fla-hub/rwkv7-0.4B-g1/" WORLD_FILE, "RWKV/v6-Finch-1B6-HF/" WORLD_FILE},
};
static const Places neox_places = {
    {"20B_tokenizer.json", "tokenizer.json"},
    {"EleutherAI/gpt-neox-20b/tokenizer.json", "EleutherAI/pythia-160m/tokenizer.json"},
};

static gander_status start_building(Builder *builder, gander_error *err)
{
    *builder = (Builder){.tokenizer = tokenizer_create(), .folder = ".", .err = err};
    return builder->tokenizer ? GANDER_OK : FAIL_MEMORY(err);
}

/* Hands the tokenizer over if `status`, the outcome of reading it, is GANDER_OK. */
static gander_status stop_building(Builder *builder, gander_status status, const char *name,
                                   gander_tokenizer **out)
{
    if (status == GANDER_OK)
        status = error_at(builder->err, builder_finish(builder), name);
    if (status == GANDER_OK)
        *out = builder->tokenizer;
    else
        gander_tokenizer_free(builder->tokenizer);
    sidecars_close(&builder->sidecars);
    arena_free(&builder->paths);
    free(builder->scratch.bytes);
    return status;
}

/* A SentencePiece model begins with a piece, which begins with its text: field 1 twice, each with a
 * length. A text file that begins with a blank line can look the same, but no score or type
 * follows. */
static bool is_sentencepiece(Text file)
{
    enum { PIECE_OR_TEXT = 0x0a, SCORE = 0x15, TYPE = 0x18 };
    const uint8_t *bytes = (const uint8_t *)file.bytes;
    if (file.length < 4 || bytes[0] != PIECE_OR_TEXT || bytes[2] != PIECE_OR_TEXT ||
        bytes[3] + 2 > bytes[1])
        return false;
    size_t next = 4 + (size_t)bytes[3];
    bool piece_ends = bytes[3] + 2 == bytes[1] || next >= file.length;
    return piece_ends || bytes[next] == SCORE || bytes[next] == TYPE;
}

static char first_visible(Text text)
{
    for (size_t i = 0; i < text.length; i++)
        if (!unicode_is_space((uint8_t)text.bytes[i]))
            return text.bytes[i];
    return '\0';
}

static gander_status read_with_merges(Builder *builder, json_object *vocab, const Mapping *file)
{
    Text merges = {file->size ? (const char *)file->data : "", file->size};
    TRY(check_download(file, "merges.txt", builder->err));
    TRY(check_text_length(file->size, "merges.txt", builder->err));
    merges = utf8_skip_mark(merges);
    TRY(utf8_check(merges, "merges.txt", builder->err));
    return read_vocab_and_merges(builder, vocab, merges);
}

static gander_status read_vocab_json(Builder *builder, json_object *vocab)
{
    const char *path = builder_path(builder, "merges.txt");
    if (!path)
        return FAIL_MEMORY(builder->err);
    if (!path_exists(path))
        return FAIL(builder->err, GANDER_ERROR_FORMAT,
                    "it has no merges.txt beside it; put the model's there");
    Mapping merges;
    TRY(file_map(path, &merges, builder->err));
    gander_status status = read_with_merges(builder, vocab, &merges);
    file_unmap(&merges);
    return status;
}

/* A vocab.json that has been renamed is known by its id for the letter a. */
static gander_status read_json_file(Builder *builder, json_object *root, const char *path)
{
    if (json_member_of_type(root, "a", json_type_int) ||
        (path_has_suffix(path, "vocab.json") &&
         !json_member_of_type(root, "model", json_type_object)))
        return read_vocab_json(builder, root);
    if (json_member_of_type(root, "vocab", json_type_array))
        return read_tekken_json(builder, root);
    return read_tokenizer_json(builder, root);
}

/* The form is told from the content, since users rename files. */
static gander_status read_file(Builder *builder, const Mapping *file, const char *path)
{
    Text text = {(const char *)file->data, file->size};
    gander_error *err = builder->err;
    TRY(check_download(file, path, err));
    TRY(check_text_length(file->size, path, err));
    if (is_sentencepiece(text))
        return error_at(err, read_sentencepiece_file(builder, text), path);
    text = utf8_skip_mark(text);
    TRY(utf8_check(text, path, err));
    if (is_tiktoken(text))
        return error_at(err, read_tiktoken_file(builder, text, path), path);
    char first = first_visible(text);
    bool is_world = first >= '0' && first <= '9';
    if (!is_world && first != '{')
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s is not a model or a tokenizer; name a model, a tokenizer.json, a "
                    "SentencePiece tokenizer.model, a vocab.json, or a vocabulary of tiktoken or "
                    "RWKV World",
                    path);
    if (is_world)
        return error_at(err, read_world_file(builder, text), path);
    json_object *root;
    TRY(json_parse(file->data, file->size, path, &root, err));
    gander_status status = read_json_file(builder, root, path);
    json_object_put(root);
    mem_trim(); /* The tree was many times the size of the tokenizer. */
    return error_at(err, status, path);
}

static gander_status read_with_sidecars(Builder *builder, const Mapping *file, const char *path)
{
    if (!(builder->folder = arena_take(&builder->paths, path_folder(path))))
        return FAIL_MEMORY(builder->err);
    TRY(sidecars_open(builder));
    TRY(read_file(builder, file, path));
    TRY(error_at(builder->err, read_sidecars(builder), builder->folder));
    return read_chat_sidecars(builder);
}

/* Loads a tokenizer's file, with the settings that lie beside it. */
static gander_status load_file(const char *path, gander_tokenizer **out, gander_error *err)
{
    Builder builder;
    TRY(start_building(&builder, err));
    Mapping file;
    gander_status status = file_map(path, &file, err);
    if (status == GANDER_OK)
        status = read_with_sidecars(&builder, &file, path);
    file_unmap(&file);
    return stop_building(&builder, status, path, out);
}

gander_status tokenizer_from_text(Text file, const char *name, gander_tokenizer **out,
                                  gander_error *err)
{
    Builder builder;
    TRY(start_building(&builder, err));
    const Mapping bytes = {(const uint8_t *)file.bytes, file.length};
    return stop_building(&builder, read_file(&builder, &bytes, name), name, out);
}

static gander_status load_gguf(const Checkpoint *gguf, gander_tokenizer **out, gander_error *err)
{
    Builder builder;
    TRY(start_building(&builder, err));
    const char *name = checkpoint_name(gguf);
    return stop_building(&builder, error_at(err, read_gguf_tokenizer(&builder, gguf), name), name,
                         out);
}

/* Succeeds, and leaves *out NULL, if the folder has none of the files. */
static gander_status try_folder(const char *folder, const Places *places, gander_tokenizer **out,
                                gander_error *err)
{
    for (const char *const *file = places->files; *file && !*out; file++) {
        char *path = mem_printf("%s/%s", folder, *file);
        if (!path)
            return FAIL_MEMORY(err);
        gander_status status = path_exists(path) ? load_file(path, out, err) : GANDER_OK;
        free(path);
        TRY(status);
    }
    return GANDER_OK;
}

static gander_pull_options pull_options(const gander_progress *progress)
{
    return (gander_pull_options){.size = sizeof(gander_pull_options),
                                 .progress = progress ? *progress : (gander_progress){0},
                                 .tokenizer_only = true,
                                 .prefer_cache = true};
}

static gander_status load_from_hub(const char *model, const Places *places,
                                   const gander_progress *progress, gander_tokenizer **out,
                                   gander_error *err)
{
    gander_pull_options options = pull_options(progress);
    gander_error first = {0}, later;
    for (const char *const *name = places->hub_names; *name; name++) {
        gander_error *cause = name == places->hub_names ? &first : &later;
        char *path;
        gander_status status = gander_pull(*name, &options, &path, cause);
        if (status == GANDER_ERROR_CANCELLED || status == GANDER_ERROR_MEMORY)
            return FAIL(err, status, "%s", cause->message);
        if (status == GANDER_OK) {
            status = load_file(path, out, err);
            gander_free(path);
            return status;
        }
    }
    return FAIL(err, GANDER_ERROR_NOT_FOUND,
                "%s has no %s beside it, and the download failed (%.500s); pass it with "
                "--tokenizer FILE",
                model, places->files[0], first.message);
}

/* BlinkDL's files come with no tokenizer, but the height of their embedding tells which it is. */
static const Places *places_for(const Checkpoint *checkpoint)
{
    const Tensor *embedding = checkpoint_tensor(checkpoint, "emb.weight");
    size_t rows = embedding && embedding->rank == 2 ? embedding->shape[0] : 0;
    if (rows == WORLD_ROWS)
        return &world_places;
    return rows == NEOX_SIZE || rows == NEOX_ROWS ? &neox_places : &usual_places;
}

/* A World file that was cut at the end of a line is still valid. Only its model's size shows that
 * tokens are missing. */
static gander_status check_complete(const Checkpoint *checkpoint, const gander_tokenizer *tokenizer,
                                    gander_error *err)
{
    const Setting *rows = checkpoint_setting(checkpoint, "vocab_size");
    bool needs_all = places_for(checkpoint) == &world_places ||
                     (rows && rows->kind == SETTING_INTEGER && rows->integer == WORLD_ROWS);
    if (needs_all && tokenizer->kind == TOKENIZER_WORLD && tokenizer->vocabulary.count < WORLD_SIZE)
        return FAIL_DAMAGED(err, "%s: its " WORLD_FILE " ends at id %zu, before id %d",
                            checkpoint_name(checkpoint), tokenizer->vocabulary.count - 1,
                            WORLD_SIZE - 1);
    return GANDER_OK;
}

gander_status tokenizer_for_checkpoint(const Checkpoint *checkpoint, bool use_hub,
                                       const gander_progress *progress, gander_tokenizer **out,
                                       gander_error *err)
{
    *out = NULL;
    if (checkpoint_container(checkpoint) == CONTAINER_GGUF)
        return load_gguf(checkpoint, out, err);
    const char *name = checkpoint_name(checkpoint), *folder = checkpoint_folder(checkpoint);
    const Places *places = places_for(checkpoint);
    if (folder)
        TRY(try_folder(folder, places, out, err));
    if (!*out && use_hub && places->hub_names[0])
        TRY(load_from_hub(name, places, progress, out, err));
    if (!*out)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s has no tokenizer beside it; pass one with --tokenizer FILE", name);
    gander_status status = check_complete(checkpoint, *out, err);
    if (status != GANDER_OK) {
        gander_tokenizer_free(*out);
        *out = NULL;
    }
    return status;
}

/* A model that lends its tokenizer is an input too, so no output may replace its weights. */
static void note_weights(const char *folder)
{
    Checkpoint *checkpoint;
    if (inputs_are_collected() && checkpoint_open(folder, &checkpoint, NULL) == GANDER_OK)
        checkpoint_close(checkpoint);
}

static gander_status load_path(const char *path, const gander_progress *progress,
                               gander_tokenizer **out, gander_error *err)
{
    if (path_is_folder(path)) { /* Its weights are not needed, and may be absent. */
        TRY(try_folder(path, &usual_places, out, err));
        if (*out) {
            note_weights(path);
            return GANDER_OK;
        }
    } else {
        Mapping file;
        TRY(file_map(path, &file, err));
        Container unused;
        bool is_model = recognise_container(&file, &unused);
        file_unmap(&file);
        if (!is_model)
            return load_file(path, out, err);
    }
    Checkpoint *checkpoint;
    gander_status status = checkpoint_open(path, &checkpoint, err);
    if (status == GANDER_ERROR_NOT_FOUND && path_is_folder(path))
        return FAIL(err, status,
                    "%s has no tokenizer.json, tokenizer.model, spiece.model, tiktoken.model, "
                    "tekken.json, vocab.json or " WORLD_FILE "; name the tokenizer's file",
                    path);
    TRY(status);
    status = tokenizer_for_checkpoint(checkpoint, true, progress, out, err);
    checkpoint_close(checkpoint);
    return status;
}

static gander_status find_path(const char *name, const gander_progress *progress, char **path,
                               gander_error *err)
{
    /* A repository of bare weights has no tokenizer. The weights tell which one is needed, so they
     * are used if they are cached, but they are not downloaded for that alone. */
    const gander_pull_options cached_weights = {.size = sizeof cached_weights, .offline = true};
    const gander_pull_options options = pull_options(progress);
    gander_status status = gander_pull(name, &options, path, err);
    if (status == GANDER_ERROR_NOT_FOUND &&
        gander_pull(name, &cached_weights, path, NULL) == GANDER_OK)
        return GANDER_OK;
    return status;
}

gander_status gander_tokenizer_load(const char *name, const gander_progress *progress,
                                    gander_tokenizer **out, gander_error *err)
{
    *out = NULL;
    if (!name)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_tokenizer_load() needs a name");
    char *path;
    TRY(find_path(name, progress, &path, err));
    gander_status status = load_path(path, progress, out, err);
    gander_free(path);
    return status;
}
