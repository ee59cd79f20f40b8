/* `gander dummy`: a model with random weights, as a GGUF file or as a Hugging Face folder. */
#include "base/inputs.h"
#include "base/json_write.h"
#include "export/writer.h"
#include "format/save.h"
#include "gander/export.h"
#include "models/blocks/draft_head.h"
#include "models/qwen_tower.h"
#include "text/spelling.h"
#include "text/tokenizer_parts.h"
#include "text/vocabulary.h"

/* A model with a vision tower has these special tokens too. */
static const struct {
    const char *key, *text; /* config.json gives the id under this key. */
} image_tokens[] = {{"vision_start_token_id", "<|vision_start|>"},
                    {"vision_end_token_id", "<|vision_end|>"},
                    {"image_token_id", "<|image_pad|>"}};

/* A dummy's tokenizer has a token for each byte, a few special ones, and one that reads "<N>" for
 * each further row N of the model. */
typedef struct ByteVocabulary {
    bool is_world;
    size_t first_byte, first_special, n_specials;
    const char *specials[3]; /* The first ends a text. */
    const char *chat_template;
    size_t n_image_tokens, image_ids[COUNT_OF(image_tokens)];
} ByteVocabulary;

enum { N_BYTES = 256 };

static const ByteVocabulary world_vocabulary = {
    .is_world = true,
    .first_byte = 1,
    .n_specials = 1,
    .specials = {"<|rwkv_tokenizer_end_of_text|>"},
    .chat_template = "{{ bos_token }}{% for message in messages %}"
                     "{{ message['role'] | capitalize }}: {{ message['content'] }}\n\n{% endfor %}"
                     "{% if add_generation_prompt %}Assistant:{% endif %}",
};

static const ByteVocabulary chatml_vocabulary = {
    .first_special = N_BYTES,
    .n_specials = 3,
    .specials = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"},
    .chat_template = "{% for message in messages %}"
                     "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
                     "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
};

/* ChatML, where a message's content may also be a list of texts and images. */
static const char image_chat_template[] =
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% elif message['content'] %}{% for part in message['content'] %}"
    "{% if 'image' in part or 'image_url' in part or part['type'] == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/* NULL unless the token is special. */
static const char *special_text(const ByteVocabulary *v, size_t id)
{
    for (size_t i = 0; i < v->n_image_tokens; i++)
        if (id == v->image_ids[i])
            return image_tokens[i].text;
    bool is_special = id >= v->first_special && id < v->first_special + v->n_specials;
    return is_special ? v->specials[id - v->first_special] : NULL;
}

static void spell_token(const ByteVocabulary *v, size_t id, TextBuffer *out)
{
    if (id >= v->first_byte && id < v->first_byte + N_BYTES)
        spelling_write_byte_level((Text){&(char){(char)(id - v->first_byte)}, 1}, out);
    else if (special_text(v, id))
        append_string(out, special_text(v, id));
    else
        text_buffer_printf(out, "<%zu>", id);
}

/* Writes tokenizer.json up to its vocabulary. World takes the longest match, which that file knows
 * as WordPiece. */
static void put_pipeline(const ByteVocabulary *v, size_t rows, TextBuffer *out)
{
    static const char *const byte_level_sections[] = {"pre_tokenizer", "decoder"};
    json_printf(out, "{'version': '1.0',\n'added_tokens': [");
    for (size_t id = 0; id < rows; id++) {
        if (!special_text(v, id))
            continue;
        json_separate(out);
        json_printf(out,
                    "\n  {'id': %zu, 'content': %s, 'special': true, 'normalized': false, "
                    "'single_word': false, 'lstrip': false, 'rstrip': false}",
                    id, special_text(v, id));
    }
    append_string(out, "],\n");
    for (size_t i = 0; i < COUNT_OF(byte_level_sections); i++)
        json_printf(out,
                    "%s: {'type': 'ByteLevel', 'add_prefix_space': false, 'trim_offsets': false, "
                    "'use_regex': %i},\n",
                    byte_level_sections[i], !v->is_world);
    if (v->is_world)
        json_printf(out,
                    "'model': {'type': 'WordPiece', 'continuing_subword_prefix': '', "
                    "'max_input_chars_per_word': 1000000, 'unk_token': %s",
                    v->specials[0]);
    else
        json_printf(out, "'model': {'type': 'BPE', 'merges': []");
}

static gander_status byte_vocabulary_tokenizer(const ByteVocabulary *v, size_t rows,
                                               TextBuffer *out, gander_error *err)
{
    size_t least = N_BYTES + v->n_specials + v->n_image_tokens;
    if (rows < least || rows > MAX_TOKENS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "vocab_size is %zu, but a byte vocabulary needs from %zu to %d; change it",
                    rows, least, MAX_TOKENS);
    put_pipeline(v, rows, out);
    json_printf(out, ", 'vocab': {");
    TextBuffer token = {0};
    for (size_t id = 0; id < rows; id++) {
        token.length = 0;
        spell_token(v, id, &token);
        json_separate(out);
        json_printf(out, "\n  %.*s: %zu", SPAN(text_buffer_view(&token)), id);
    }
    append_string(out, "}}}\n");
    out->failed |= token.failed;
    free(token.bytes);
    return text_buffer_status(out, err);
}

/* This key in config.json marks a folder as a dummy, which may be replaced. */
#define DUMMY_MARK "gander_dummy"

/* Takes over `value`, which is NULL if there was no memory for it. */
static gander_status set(json_object *config, const char *key, json_object *value,
                         gander_error *err)
{
    if (value && json_set_member(config, key, value))
        return GANDER_OK;
    json_object_put(value);
    return FAIL_MEMORY(err);
}

static gander_status copy_member(json_object *to, const json_object *from, const char *key,
                                 gander_error *err)
{
    json_object *value = json_member(from, key);
    return value ? set(to, key, json_object_get(value), err) : GANDER_OK;
}

static gander_status parse_own(const Architecture *a, json_object **out, gander_error *err)
{
    char *text = strdup(a->dummy_config);
    if (!text)
        return FAIL_MEMORY(err);
    restore_quotes(text);
    gander_status status = json_parse(text, strlen(text), a->name, out, err);
    free(text);
    return status;
}

/* A multimodal model's config gives its text model. */
static gander_status choose_sizes(json_object *own, json_object *given, json_object **out,
                                  gander_error *err)
{
    json_object *text = json_member_of_type(given, "text_config", json_type_object);
    json_object *config = *out = json_object_get(text ? text : given ? given : own);
    if (text)
        TRY(copy_member(config, given, "tie_word_embeddings", err));
    if (!json_member(config, "architectures"))
        TRY(copy_member(config, own, "architectures", err));
    return GANDER_OK;
}

/* The last special token ends a turn. */
static gander_status set_ids(json_object *config, const ByteVocabulary *v, gander_error *err)
{
    int64_t first = (int64_t)v->first_special, last = first + (int64_t)v->n_specials - 1;
    TRY(set(config, "bos_token_id", json_object_new_int64(first), err));
    TRY(set(config, "pad_token_id", json_object_new_int64(first), err));
    return set(config, "eos_token_id", json_object_new_int64(last), err);
}

static gander_status complete(json_object *config, const Architecture *a, const ByteVocabulary *v,
                              DataType type, gander_error *err)
{
    static const char *const stale[] = {"quantization_config", "quantization", "auto_map",
                                        "torch_dtype", "_name_or_path"};
    for (size_t i = 0; i < COUNT_OF(stale); i++)
        json_object_object_del(config, stale[i]);
    if (!json_member(config, "model_type"))
        TRY(set(config, "model_type", json_object_new_string(a->model_types[0].name), err));
    const char *dtype = type == TYPE_F32 ? "float32" : type == TYPE_F16 ? "float16" : "bfloat16";
    TRY(set(config, "dtype", json_object_new_string(dtype), err));
    TRY(set(config, DUMMY_MARK, json_object_new_boolean(true), err));
    return set_ids(config, v, err);
}

/* Takes the ids that `given` states, unless the vocabulary has no room for one. Then they follow
 * the other special tokens. */
static void choose_image_ids(const json_object *given, size_t rows, ByteVocabulary *v)
{
    size_t first_free = v->first_special + v->n_specials;
    bool fit = true;
    for (size_t i = 0; i < COUNT_OF(image_tokens); i++) {
        size_t id = (size_t)json_object_get_int64(json_member(given, image_tokens[i].key));
        fit &= id >= first_free && id < rows && !special_text(v, id);
        v->image_ids[v->n_image_tokens++] = id;
    }
    for (size_t i = 0; !fit && i < COUNT_OF(image_tokens); i++)
        v->image_ids[i] = first_free + i;
    v->chat_template = image_chat_template;
}

/* transformers names the class of a model with a tower after that of its text model. */
static gander_status set_multimodal_class(json_object *config, const json_object *own,
                                          gander_error *err)
{
    json_object *classes = json_member(own, "architectures");
    const char *name = json_object_get_string(json_object_array_get_idx(classes, 0));
    char *list = mem_printf("[\"%.*sConditionalGeneration\"]",
                            (int)(strlen(name) - strlen("CausalLM")), name);
    classes = list ? json_tokener_parse(list) : NULL;
    free(list);
    return set(config, "architectures", classes, err);
}

/* Makes *config, which is a text model's, the text_config of one that also has the tower of
 * `given`. The two may be one object. */
static gander_status add_tower(json_object **config, const json_object *own,
                               const json_object *given, const Architecture *a, ByteVocabulary *v,
                               gander_error *err)
{
    json_object *text = *config;
    /* Inventing the network then refuses another family's config, whose type must not be hidden. */
    if (architecture_with_model_type(json_text(json_member(text, "model_type")).bytes) != a)
        return GANDER_OK;
    json_object *whole = json_object_new_object();
    if (!whole)
        return FAIL_MEMORY(err);
    *config = whole;
    TRY(set(whole, "text_config", text, err));
    TRY(copy_member(whole, given, "vision_config", err));
    json_object *vision = json_member(whole, "vision_config");
    if (!json_member(vision, "out_hidden_size") && json_member(text, "hidden_size"))
        TRY(set(vision, "out_hidden_size", json_object_get(json_member(text, "hidden_size")), err));
    choose_image_ids(given, (size_t)json_object_get_int64(json_member(text, "vocab_size")), v);
    for (size_t i = 0; i < COUNT_OF(image_tokens); i++) {
        TRY(set(whole, image_tokens[i].key, json_object_new_int64((int64_t)v->image_ids[i]), err));
        json_object_object_del(text, image_tokens[i].key);
    }
    json_object_object_del(text, "vision_config");
    json_object_object_del(text, "architectures");
    TRY(set_multimodal_class(whole, own, err));
    TRY(set(whole, "model_type", json_object_new_string(a->model_types[1].name), err));
    TRY(copy_member(whole, text, "tie_word_embeddings", err));
    TRY(copy_member(whole, text, "dtype", err));
    return copy_member(whole, text, DUMMY_MARK, err);
}

/* Takes the sizes from the file `path`, or if that is NULL from the architecture, and the rest from
 * the dummy. Even after a failure, the caller releases *out with json_object_put(). */
static gander_status dummy_config(const Architecture *architecture, const char *path,
                                  ByteVocabulary *vocabulary, DataType type, json_object **out,
                                  gander_error *err)
{
    json_object *own = NULL, *given = *out = NULL;
    gander_status status = parse_own(architecture, &own, err);
    if (status == GANDER_OK && path)
        status = json_read_file(path, &given, err);
    if (status == GANDER_OK && given && !json_object_is_type(given, json_type_object))
        status = FAIL(err, GANDER_ERROR_FORMAT, "%s holds a list; name a config.json", path);
    if (status == GANDER_OK)
        status = choose_sizes(own, given, out, err);
    if (status == GANDER_OK)
        status = complete(*out, architecture, vocabulary, type, err);
    if (status == GANDER_OK && architecture->tower &&
        json_member_of_type(given, "vision_config", json_type_object))
        status = add_tower(out, own, given, architecture, vocabulary, err);
    json_object_put(own);
    json_object_put(given);
    return status;
}

enum { TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_FILE, N_FILES };
enum { N_TEXT_FILES = WEIGHTS_FILE };

static const char *const file_names[N_FILES] = {
    [TOKENIZER_FILE] = "tokenizer.json",  [TOKENIZER_CONFIG_FILE] = "tokenizer_config.json",
    [CONFIG_FILE] = "config.json",        [PROCESSOR_FILE] = "preprocessor_config.json",
    [WEIGHTS_FILE] = "model.safetensors",
};

typedef struct Folder {
    const char *path, *file_paths[N_FILES];
    OutputFile files[N_FILES];
    bool created, was_empty;
    Arena arena;
} Folder;

static bool is_own_name(const char *name)
{
    for (size_t i = 0; i < N_FILES; i++)
        if (strcmp(name, file_names[i]) == 0)
            return true;
    return false;
}

static bool holds_dummy(const Folder *f)
{
    json_object *config = NULL;
    json_read_file(f->file_paths[CONFIG_FILE], &config, NULL);
    bool marked = json_member(config, DUMMY_MARK);
    json_object_put(config);
    return marked;
}

static gander_status check_replaceable(Folder *f, gander_error *err)
{
    const FolderEntry *entry;
    TRY(folder_list(f->path, &f->arena, &entry, err));
    f->was_empty = !entry->name;
    for (bool is_dummy = holds_dummy(f); entry->name; entry++)
        if (!is_dummy || !is_own_name(entry->name))
            return FAIL(err, GANDER_ERROR_IO,
                        "%s holds %s, which is no part of a dummy; name a new or empty folder",
                        f->path, entry->name);
    return GANDER_OK;
}

static gander_status open_folder(Folder *f, gander_error *err)
{
    for (size_t i = 0; i < N_FILES; i++)
        if (!(f->file_paths[i] = path_in(&f->arena, f->path, file_names[i])))
            return FAIL_MEMORY(err);
    if (path_is_folder(f->path))
        return check_replaceable(f, err);
    const char *verb = path_exists(f->path) ? "write a folder as" : "write";
    f->was_empty = f->created = folder_create(f->path, 0777);
    return f->created ? GANDER_OK : FAIL_ERRNO(err, verb, f->path);
}

/* An empty text gets no file. `tower` may be zeroed. */
static gander_status fill(Folder *f, const Manifest *manifest, const Manifest *tower,
                          const Text texts[N_TEXT_FILES], const WriteOptions *options,
                          gander_error *err)
{
    TRY(open_folder(f, err));
    for (size_t i = 0; i < N_TEXT_FILES; i++) {
        if (texts[i].length == 0)
            continue;
        TRY(output_open(&f->files[i], f->file_paths[i], err));
        TRY(output_write(&f->files[i], texts[i].bytes, texts[i].length, err));
        if (fflush(f->files[i].stream) != 0)
            return FAIL_ERRNO(err, "write", f->file_paths[i]);
    }
    OutputFile *weights = &f->files[WEIGHTS_FILE];
    size_t count = manifest->count + tower->count;
    Tensor *tensors = arena_alloc(&f->arena, count, sizeof *tensors);
    if (!tensors)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        tensors[i] =
            i < manifest->count ? manifest->tensors[i] : tower->tensors[i - manifest->count];
    TRY(output_open(weights, f->file_paths[WEIGHTS_FILE], err));
    TRY(safetensors_write_header(tensors, count, "{\"format\":\"pt\"}", weights, err));
    TRY(stream_tensors(manifest, options, 1, weights, err));
    return tower->network ? stream_tensors(tower, options, 1, weights, err) : GANDER_OK;
}

/* No file gets its name until all have been written, so a failure leaves the folder as it was. */
static gander_status write_folder(const Manifest *manifest, const Manifest *tower,
                                  const Text texts[N_TEXT_FILES], const WriteOptions *options,
                                  const char *path, gander_error *err)
{
    Folder f = {path};
    gander_status status = fill(&f, manifest, tower, texts, options, err);
    /* The weights go first, as they are the likeliest to fail. */
    for (size_t i = N_FILES; i-- > 0;)
        status = output_close(&f.files[i], status, err);
    if (status == GANDER_OK && !tower->network) /* An earlier dummy may have had one. */
        remove(f.file_paths[PROCESSOR_FILE]);
    for (size_t i = 0; status != GANDER_OK && f.was_empty && i < N_FILES; i++)
        remove(f.file_paths[i]);
    if (status != GANDER_OK && f.created)
        remove(path);
    arena_free(&f.arena);
    return status;
}

typedef struct Dummy {
    WriteOptions write;
    ByteVocabulary vocabulary;
    json_object *config;
    const char *config_text;
    Checkpoint *settings;
    Network network, tower;
    Manifest manifest, tower_manifest;
    TextBuffer tokenizer_json, tokenizer_config, processor_config;
    gander_tokenizer *tokenizer;
    Inputs inputs;
} Dummy;

const char *gander_architecture_name(size_t index)
{
    const Architecture *architecture = architecture_at(index);
    return architecture ? architecture->name : NULL;
}

static gander_status make_tower(Dummy *d, gander_error *err)
{
    TRY(network_open_tower(&d->tower, &d->network, d->settings, err));
    const Patching *p = tower_patching(&d->tower);
    if (p->out_width != d->network.width)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "vision_config.out_hidden_size is %zu, but the text model's hidden_size is %zu; "
            "make them equal",
            p->out_width, d->network.width);
    json_printf(&d->processor_config,
                "{\n  'image_processor_type': 'Qwen2VLImageProcessorFast',\n"
                "  'processor_class': 'Qwen3VLProcessor',\n"
                "  'size': {'shortest_edge': %zu, 'longest_edge': %zu},\n"
                "  'patch_size': %zu,\n  'merge_size': %zu,\n  'temporal_patch_size': 2,\n"
                "  'image_mean': [0.5, 0.5, 0.5],\n  'image_std': [0.5, 0.5, 0.5]\n}\n",
                p->min_pixels, p->max_pixels, p->patch_side, p->token_side);
    return text_buffer_status(&d->processor_config, err);
}

static void set_original_type(const Network *network, DataType original)
{
    for (Binding *b = network->bindings; b; b = b->next)
        b->weight.type = b->weight.is_vector ? TYPE_F32 : original;
}

static gander_status make_network(Dummy *d, const Architecture *architecture,
                                  const char *config_path, gander_error *err)
{
    /* A quantised dummy is as if converted from 16 bits, which its low-rank matrices keep. */
    DataType original = type_is_quantised(d->write.mix.base) ? TYPE_F16 : d->write.mix.base;
    const char *name = config_path ? config_path : architecture->name;
    d->vocabulary = architecture->ends_at_zero ? world_vocabulary : chatml_vocabulary;
    TRY(dummy_config(architecture, config_path, &d->vocabulary, original, &d->config, err));
    d->config_text = json_object_to_json_string_ext(d->config, JSON_C_TO_STRING_PRETTY |
                                                                   JSON_C_TO_STRING_SPACED);
    if (!d->config_text)
        return FAIL_MEMORY(err);
    bool has_tower = d->vocabulary.n_image_tokens;
    const json_object *text = has_tower ? json_member(d->config, "text_config") : d->config;
    /* transformers' defaults for these are a model of many gigabytes. */
    if (!(json_member(text, "num_hidden_layers") || json_member(text, "num_layers")) ||
        !(json_member(text, "hidden_size") || json_member(text, "d_model")))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s lacks num_hidden_layers or hidden_size; give both", name);
    TRY(checkpoint_open_config(d->config_text, name, &d->settings, err));
    TRY(error_at(err, network_invent(&d->network, architecture, d->settings, err), name));
    gander_status status = draft_head_bind(&d->network, d->settings, err);
    if (status != GANDER_ERROR_NOT_FOUND)
        TRY(error_at(err, status, name));
    if (has_tower)
        TRY(error_at(err, make_tower(d, err), name));
    set_original_type(&d->network, original);
    set_original_type(&d->tower, original);
    size_t rows = d->network.vocabulary;
    return error_at(err, byte_vocabulary_tokenizer(&d->vocabulary, rows, &d->tokenizer_json, err),
                    name);
}

static gander_status save_gguf(Dummy *d, const char *path, gander_error *err)
{
    TRY(tokenizer_from_text(text_buffer_view(&d->tokenizer_json), path, &d->tokenizer, err));
    d->tokenizer->bos = d->tokenizer->eos;
    Text *names = d->tokenizer->chat.named_tokens;
    names[NAMED_BOS] = names[NAMED_EOS] =
        vocabulary_text(&d->tokenizer->vocabulary, d->tokenizer->eos);
    d->tokenizer->chat.source = text_of(d->vocabulary.chat_template);
    return write_gguf_files(&d->manifest, &d->tower_manifest, d->tokenizer, &d->write, path, err);
}

static gander_status save_folder(Dummy *d, const char *path, gander_error *err)
{
    const ByteVocabulary *v = &d->vocabulary;
    char *config = mem_printf("%s/config.json", path);
    gander_status status = config ? inputs_check_spared(&d->inputs, config, err) : FAIL_MEMORY(err);
    free(config);
    TRY(status);
    json_printf(&d->tokenizer_config,
                "{\n  'tokenizer_class': 'PreTrainedTokenizerFast',\n  'bos_token': %s,\n"
                "  'eos_token': %s,\n  'chat_template': %s\n}\n",
                v->specials[0], v->specials[0], v->chat_template);
    TRY(text_buffer_status(&d->tokenizer_config, err));
    const Text texts[N_TEXT_FILES] = {
        [TOKENIZER_FILE] = text_buffer_view(&d->tokenizer_json),
        [TOKENIZER_CONFIG_FILE] = text_buffer_view(&d->tokenizer_config),
        [CONFIG_FILE] = text_of(d->config_text),
        [PROCESSOR_FILE] = text_buffer_view(&d->processor_config),
    };
    return write_folder(&d->manifest, &d->tower_manifest, texts, &d->write, path, err);
}

static gander_status make(Dummy *d, const char *name, const char *path,
                          const gander_dummy_options *options, gander_error *err)
{
    const Architecture *architecture;
    gander_error why;
    if (architecture_named(name ? name : "", &architecture, &why) != GANDER_OK)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s", why.message);
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the model to write has no name; give a path");
    TRY(write_options_make(&d->write, options->type ? options->type : "F32", options->threads,
                           options->progress, err));
    d->write.seed = options->seed;
    bool gguf = path_has_suffix(path, ".gguf");
    if (!gguf && type_is_quantised(d->write.mix.base))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a folder cannot hold %s; choose F32, F16 or BF16, or end the name in .gguf",
                    d->write.mix.name);
    TRY(make_network(d, architecture, options->config, err));
    TRY(manifest_make(&d->manifest, &d->network, gguf, &d->write.mix, err));
    if (d->tower.architecture)
        TRY(manifest_make(&d->tower_manifest, &d->tower, gguf, &d->write.mix, err));
    return gguf ? save_gguf(d, path, err) : save_folder(d, path, err);
}

gander_status gander_dummy(const char *architecture, const char *path,
                           const gander_dummy_options *options, gander_error *err)
{
    gander_dummy_options own;
    TRY(options_read(&own, sizeof own, options, err));
    Dummy d = {0};
    Inputs *outer = inputs_collect(&d.inputs);
    gander_status status = make(&d, architecture, path, &own, err);
    inputs_collect(outer);
    inputs_free(&d.inputs);
    gander_tokenizer_free(d.tokenizer);
    free(d.tokenizer_json.bytes);
    free(d.tokenizer_config.bytes);
    free(d.processor_config.bytes);
    manifest_free(&d.manifest);
    manifest_free(&d.tower_manifest);
    network_free(&d.network);
    network_free(&d.tower);
    checkpoint_close(d.settings);
    json_object_put(d.config);
    return status;
}
