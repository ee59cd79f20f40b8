#include "export/dummy_config.h"

#include "export/folder.h"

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
    static const char *const untrue[] = {"quantization_config", "quantization", "auto_map",
                                         "torch_dtype", "_name_or_path"};
    for (size_t i = 0; i < COUNT_OF(untrue); i++)
        json_object_object_del(config, untrue[i]);
    if (!json_member(config, "model_type"))
        TRY(set(config, "model_type", json_object_new_string(a->model_types[0].name), err));
    const char *dtype = type == TYPE_F32 ? "float32" : type == TYPE_F16 ? "float16" : "bfloat16";
    TRY(set(config, "dtype", json_object_new_string(dtype), err));
    TRY(set(config, DUMMY_MARK, json_object_new_boolean(true), err));
    return set_ids(config, v, err);
}

gander_status dummy_config(const Architecture *architecture, const char *path,
                           const ByteVocabulary *vocabulary, DataType type, json_object **out,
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
    json_object_put(own);
    json_object_put(given);
    return status == GANDER_OK ? complete(*out, architecture, vocabulary, type, err) : status;
}
