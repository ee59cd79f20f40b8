/* Reads a Pooling from GGUF's keys, or from the files of sentence-transformers. */
#include "base/json.h"
#include "format/names.h"
#include "hub/name.h"
#include "models/loading/settings.h"

#include <stdio.h>

enum { MAX_PROJECTION_VALUES = 1 << 27, LONGEST_PROMPT = 64 << 10 };

static const char *const kind_names[] = {NULL, "mean", "cls", "last"};

const char *pooling_name(PoolingKind kind)
{
    return kind_names[kind];
}

gander_status pooling_named(const char *name, PoolingKind *out, gander_error *err)
{
    for (*out = POOLING_MEAN; *out <= POOLING_LAST; ++*out)
        if (strcmp(name, kind_names[*out]) == 0)
            return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT, "no pooling \"%.80s\": choose last, mean or cls", name);
}

ProjectionName projection_name(size_t index, const char *part)
{
    ProjectionName name;
    snprintf(name.text, sizeof name.text, "dense_%zu.%s", index + 2, part);
    return name;
}

#define REFUSE(err, format, ...) \
    FAIL(err, GANDER_ERROR_UNSUPPORTED, format ", which gander cannot compute", __VA_ARGS__)

/* ---- What both forms share ---- */

static gander_status decode(Network *n, const Tensor *tensor, const float **out, gander_error *err)
{
    const TypeInfo *type = type_info(tensor->type);
    if (!type->decode || tensor->type == TYPE_F8_E4M3)
        return REFUSE(err, "tensor %s has type %s", tensor->name, type->name);
    float *values = arena_alloc(&n->arena, tensor->n_values, sizeof *values);
    if (!values)
        return FAIL_MEMORY(err);
    type->decode(values, tensor->data, tensor->n_values);
    *out = values;
    return GANDER_OK;
}

/* `bias` may be NULL. */
static gander_status add_projection(Network *n, const Tensor *weight, const Tensor *bias,
                                    const char *activation, gander_error *err)
{
    Pooling *p = &n->pooling;
    if (p->n_projections == MAX_PROJECTIONS)
        return REFUSE(err, "it has more than %d Dense modules", MAX_PROJECTIONS);
    if (strcmp(activation, "Tanh") != 0 && strcmp(activation, "Identity") != 0)
        return REFUSE(err, "a Dense module has the activation \"%s\"", activation);
    if (!weight || weight->rank != 2 || !weight->n_values ||
        (bias && bias->n_values != weight->shape[0]))
        return FAIL_DAMAGED(err, "a Dense module needs a matrix, and any bias must fit it");
    if (weight->n_values > MAX_PROJECTION_VALUES)
        return REFUSE(err, "a Dense module has more than %d weights", MAX_PROJECTION_VALUES);
    Projection projection = {weight->shape[1], weight->shape[0],
                             .has_tanh = strcmp(activation, "Tanh") == 0};
    TRY(decode(n, weight, &projection.weight, err));
    if (bias)
        TRY(decode(n, bias, &projection.bias, err));
    p->projections[p->n_projections++] = projection;
    return GANDER_OK;
}

/* A Text with NULL bytes stands for a value that is no string. */
static gander_status add_prompt(Network *n, Text name, Text text, gander_error *err)
{
    Pooling *p = &n->pooling;
    if (p->n_prompts == MAX_PROMPTS)
        return FAIL_MISWRITTEN(err, "it has more than %d prompts", MAX_PROMPTS);
    if (!name.bytes || !text.bytes || name.length + text.length > LONGEST_PROMPT ||
        strlen(text.bytes) != text.length)
        return FAIL_MISWRITTEN(err, "a prompt must be a text of at most %d bytes", LONGEST_PROMPT);
    if (!p->prompts && !(p->prompts = arena_alloc(&n->arena, MAX_PROMPTS, sizeof *p->prompts)))
        return FAIL_MEMORY(err);
    NamedPrompt prompt = {arena_string(&n->arena, name.bytes, name.length),
                          arena_string(&n->arena, text.bytes, text.length)};
    if (!prompt.name || !prompt.text)
        return FAIL_MEMORY(err);
    p->prompts[p->n_prompts++] = prompt;
    return GANDER_OK;
}

/* `name` may be NULL. */
static gander_status set_default_prompt(Pooling *p, const char *name, gander_error *err)
{
    for (size_t i = 0; name && i < p->n_prompts; i++)
        if (strcmp(p->prompts[i].name, name) == 0)
            p->default_prompt = p->prompts[i].name;
    if (name && !p->default_prompt)
        return FAIL_MISWRITTEN(err, "the default prompt \"%s\" is not among its prompts", name);
    return GANDER_OK;
}

/* ---- GGUF ---- */

static size_t list_length(const Setting *list)
{
    return list && list->kind == SETTING_LIST ? list->length : 0;
}

static Text text_at(const Setting *list, size_t index)
{
    const Setting *item = &list->items[index];
    return item->kind == SETTING_STRING ? (Text){item->string, item->length} : (Text){0};
}

static const Tensor *take_tensor(Network *n, size_t index, const char *part)
{
    size_t count;
    const Tensor *tensor = checkpoint_tensor(n->checkpoint, projection_name(index, part).text);
    if (tensor)
        n->tensor_is_used[tensor - checkpoint_tensors(n->checkpoint, &count)] = true;
    return tensor;
}

static gander_status read_gguf(Network *n, gander_error *err)
{
    const Checkpoint *c = n->checkpoint;
    Pooling *p = &n->pooling;
    TRY(checkpoint_bool(c, KEY_LACKS_HEAD, &n->lacks_head, err));
    if (!find_setting(n, KEY_POOLING_TYPE, NULL))
        return GANDER_OK;
    p->is_stated = true;
    size_t kind = 0;
    TRY(setting_size(n, KEY_POOLING_TYPE, NULL, &kind, err));
    if (kind > POOLING_LAST)
        return REFUSE(err, "its " KEY_POOLING_TYPE " is %zu, as a reranker's is", kind);
    p->kind = (PoolingKind)kind;
    TRY(setting_flag(n, KEY_NORMALIZES, NULL, &p->normalizes, err));
    const Setting *activations = checkpoint_setting(c, KEY_ACTIVATIONS);
    for (size_t i = 0; i < list_length(activations); i++) {
        Text activation = text_at(activations, i);
        TRY(add_projection(n, take_tensor(n, i, "weight"), take_tensor(n, i, "bias"),
                           activation.bytes ? activation.bytes : "", err));
    }
    TRY(checkpoint_bool(c, KEY_EXCLUDES_PROMPT, &p->excludes_prompt, err));
    TRY(checkpoint_size(c, KEY_DIMENSIONS, &p->dimensions, err));
    const Setting *prompts = checkpoint_setting(c, KEY_PROMPTS);
    for (size_t i = 0; i + 1 < list_length(prompts); i += 2)
        TRY(add_prompt(n, text_at(prompts, i), text_at(prompts, i + 1), err));
    const char *name = NULL;
    TRY(checkpoint_string(c, KEY_DEFAULT_PROMPT, &name, err));
    return set_default_prompt(p, name, err);
}

/* ---- sentence-transformers ---- */

/* `folder` is the one that the file is in. */
typedef gander_status FileReader(Network *n, const char *folder, json_object *json,
                                 gander_error *err);

static gander_status read_file(Network *n, const char *folder, const char *name, bool is_required,
                               FileReader *read, gander_error *err)
{
    const char *path = path_in(&n->arena, folder, name);
    json_object *json;
    gander_status status = read_optional_json(path, true, &json, err);
    if (status == GANDER_OK && json)
        status = error_at(err, read(n, folder, json, err), name);
    else if (status == GANDER_OK && is_required)
        status = FAIL(err, GANDER_ERROR_FORMAT, "%s/%s is missing; download it with the model",
                      path_file_name(folder), name);
    json_object_put(json);
    return status;
}

/* Python names a class with the modules that it is in, and those change between releases. */
static const char *class_within(const char *package, const char *name)
{
    return text_starts_with(text_of(name), text_of(package)) ? strrchr(name, '.') + 1 : name;
}

/* Newer releases name the mode, or a list of them. Older ones have a flag for each. */
static gander_status read_pooling_module(Network *n, const char *folder, json_object *config,
                                         gander_error *err)
{
    static const struct {
        const char *name, *flag;
        PoolingKind kind;
    } modes[] = {{"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
                 {"cls", "pooling_mode_cls_token", POOLING_CLS},
                 {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
                 {"max", "pooling_mode_max_tokens"},
                 {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
                 {"weightedmean", "pooling_mode_weightedmean_tokens"}};
    (void)folder;
    json_object *named = json_member(config, "pooling_mode");
    if (json_object_is_type(named, json_type_array) && json_object_array_length(named) == 1)
        named = json_object_array_get_idx(named, 0);
    size_t count = 0, chosen = 0; /* With no flag set, it is the mean. */
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        if (named ? text_is(json_text(named), modes[i].name)
                  : json_member_bool(config, modes[i].flag, false)) {
            chosen = i;
            count++;
        }
    }
    if (count > 1)
        return REFUSE(err, "it joins %zu pooling modes", count);
    if (named && !count)
        return REFUSE(err, "its pooling_mode is %.200s", json_object_get_string(named));
    if (!modes[chosen].kind)
        return REFUSE(err, "its pooling mode is %s", modes[chosen].name);
    n->pooling.kind = modes[chosen].kind;
    n->pooling.excludes_prompt = !json_member_bool(config, "include_prompt", true);
    return GANDER_OK;
}

/* A module can be told to work on each token's vector, and not on the pooled one. */
static gander_status check_module_input(Network *n, const char *folder, json_object *config,
                                        gander_error *err)
{
    static const char *const keys[] = {"module_input_name", "module_output_name"};
    (void)n, (void)folder;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char *name = json_member_string(config, keys[i]);
        if (name && strcmp(name, "sentence_embedding") != 0)
            return REFUSE(err, "its %s is \"%s\"", keys[i], name);
    }
    return GANDER_OK;
}

static gander_status read_dense_module(Network *n, const char *folder, json_object *config,
                                       gander_error *err)
{
    TRY(check_module_input(n, folder, config, err));
    if (json_member_bool(config, "use_residual", false))
        return REFUSE(err, "a Dense module has %s", "use_residual");
    const char *activation = json_member_string(config, "activation_function");
    Checkpoint *file;
    TRY(checkpoint_open(folder, &file, err));
    gander_status status = add_projection(
        n, checkpoint_tensor(file, "linear.weight"), checkpoint_tensor(file, "linear.bias"),
        activation ? class_within("torch.", activation) : "Tanh", err);
    if (status == GANDER_OK)
        status = checkpoint_check_unchanged(file, err);
    checkpoint_close(file);
    return status;
}

/* The modules must be a Transformer, a Pooling, any Dense modules and perhaps a Normalize. */
static gander_status read_module(Network *n, const char *root, size_t index, json_object *module,
                                 gander_error *err)
{
    const char *type = json_member_string(module, "type");
    const char *path = json_member_string(module, "path");
    if (!type || !path || (*path && !path_stays_inside(path)))
        return FAIL_MISWRITTEN(err, "module %zu needs a type, and a path inside the model's folder",
                               index);
    const char *class = class_within("sentence_transformers.", type);
    const char *folder = path_in(&n->arena, root, path);
    if (!folder)
        return FAIL_MEMORY(err);
    if (index == 0 && !*path && strcmp(class, "Transformer") == 0)
        return GANDER_OK;
    if (index == 1 && *path && strcmp(class, "Pooling") == 0)
        return read_file(n, folder, "config.json", true, read_pooling_module, err);
    if (index > 1 && *path && !n->pooling.normalizes && strcmp(class, "Dense") == 0)
        return read_file(n, folder, "config.json", true, read_dense_module, err);
    if (index < 2 || strcmp(class, "Normalize") != 0)
        return REFUSE(err, "module %zu is %s", index, type);
    n->pooling.normalizes = true;
    return read_file(n, folder, "config.json", false, check_module_input, err);
}

static gander_status read_modules(Network *n, const char *folder, json_object *list,
                                  gander_error *err)
{
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    if (count == 0 || count > MAX_MODULES)
        return FAIL_MISWRITTEN(err, "it must be a list of 1 to %d modules", MAX_MODULES);
    n->pooling.normalizes = false;
    for (size_t i = 0; i < count; i++)
        TRY(read_module(n, folder, i, json_object_array_get_idx(list, i), err));
    return GANDER_OK;
}

static gander_status read_prompts(Network *n, const char *folder, json_object *config,
                                  gander_error *err)
{
    (void)folder;
    json_object *prompts = json_member_of_type(config, "prompts", json_type_object);
    json_object_iter entry;
    if (prompts) {
        json_object_object_foreachC(prompts, entry)
        {
            if (entry.val)
                TRY(add_prompt(n, text_of(entry.key), json_string_text(entry.val), err));
        }
    }
    int dimensions = json_object_get_int(json_member(config, "truncate_dim"));
    n->pooling.dimensions = dimensions > 0 ? (size_t)dimensions : 0;
    return set_default_prompt(&n->pooling, json_member_string(config, "default_prompt_name"), err);
}

/* Refuses the settings with which the Transformer module would read a text differently. */
static gander_status check_transformer(Network *n, const char *folder, json_object *config,
                                       gander_error *err)
{
    static const char *const overrides[] = {"config_args", "config_kwargs", "model_args",
                                            "model_kwargs"};
    (void)n, (void)folder;
    if (json_member_bool(config, "do_lower_case", false))
        return REFUSE(err, "it sets %s", "do_lower_case");
    if (json_member(json_member(config, "modality_config"), "message"))
        return REFUSE(err, "its %s puts each text in a chat template", "modality_config");
    for (size_t i = 0; i < COUNT_OF(overrides); i++)
        if (!json_member_bool(json_member(config, overrides[i]), "is_causal", true))
            return REFUSE(err, "its %s.is_causal asks for attention to later tokens", overrides[i]);
    return GANDER_OK;
}

/* transformers has these architectures built in. An embedding model that brings its own code for
 * one nearly always does so to attend to later tokens, and no setting need say so. */
static gander_status check_own_code(const Network *n, gander_error *err)
{
    static const char *const built_in[] = {"llama", "qwen2", "qwen3", "qwen3moe", "lfm2", NULL};
    if (checkpoint_setting(n->checkpoint, "auto_map.AutoModel") &&
        text_is_among(text_of(n->architecture->name), built_in))
        return REFUSE(err, "setting %s gives it code of its own, such as non-causal attention",
                      "auto_map.AutoModel");
    return GANDER_OK;
}

static gander_status read_folder(Network *n, gander_error *err)
{
    const char *folder = checkpoint_folder(n->checkpoint);
    const char *modules = folder ? path_in(&n->arena, folder, "modules.json") : "";
    if (!modules)
        return FAIL_MEMORY(err);
    /* Weights that came without a config have nothing to do with the files beside them. */
    n->pooling.is_stated = *n->model_type && path_exists(modules);
    TRY(check_own_code(n, err));
    if (!n->pooling.is_stated)
        return GANDER_OK;
    TRY(read_file(n, folder, "modules.json", true, read_modules, err));
    TRY(read_file(n, folder, "sentence_bert_config.json", false, check_transformer, err));
    return read_file(n, folder, "config_sentence_transformers.json", false, read_prompts, err);
}

gander_status pooling_read(Network *n, gander_error *err)
{
    Pooling *p = &n->pooling;
    p->normalizes = true;
    if (!n->invented)
        (is_gguf(n) ? read_gguf : read_folder)(n, &p->refusal);
    return p->refusal.status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}

void pooling_fit(Network *n)
{
    Pooling *p = &n->pooling;
    size_t width = n->width;
    for (size_t i = 0; i < p->n_projections && !p->refusal.status; i++) {
        if (p->projections[i].inputs != width)
            error_set(&p->refusal, GANDER_ERROR_FORMAT,
                      "a Dense module takes %zu values, but is given %zu; " CORRECT_SETTINGS,
                      p->projections[i].inputs, width);
        width = p->projections[i].outputs;
    }
    p->dimensions = min_size(p->dimensions, width);
    p->kind = p->refusal.status ? POOLING_NONE : p->kind;
    if (p->is_stated) { /* So `convert` names no pooling where it could keep only a part of one. */
        note_size(n, KEY_POOLING_TYPE, p->kind);
        note(n, KEY_NORMALIZES, (Setting){SETTING_BOOL, .integer = p->normalizes});
    }
    if (p->is_stated && n->limit.length)
        n->context = min_size(n->context, n->limit.length);
    /* e5-mistral states a context far beyond its sliding window, but was trained within that. */
    if (p->is_stated && n->window)
        n->context = min_size(n->context, n->window);
}
