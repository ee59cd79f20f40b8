/* The JSON files that transformers writes beside a tokenizer. */
#include "text/builder.h"

static gander_status open_sidecar(const char *folder, const char *name, json_object **out,
                                  gander_error *err)
{
    char *path = mem_printf("%s/%s", folder, name);
    if (!path)
        return FAIL_MEMORY(err);
    Mapping file = {0};
    gander_status status = GANDER_OK;
    if (path_exists(path)) {
        status = file_map(path, &file, err);
        if (status == GANDER_OK)
            status = check_download(&file, path, err);
        if (status == GANDER_OK)
            status = json_parse(file.data, file.size, path, out, err);
        if (status == GANDER_OK)
            status = utf8_check((Text){(const char *)file.data, file.size}, path, err);
    }
    file_unmap(&file);
    free(path);
    return status;
}

gander_status sidecars_open(Sidecars *sidecars, const char *folder, gander_error *err)
{
    *sidecars = (Sidecars){0};
    TRY(open_sidecar(folder, "tokenizer_config.json", &sidecars->tokenizer_config, err));
    TRY(open_sidecar(folder, "special_tokens_map.json", &sidecars->special_tokens, err));
    TRY(open_sidecar(folder, "added_tokens.json", &sidecars->added_tokens, err));
    TRY(open_sidecar(folder, "generation_config.json", &sidecars->generation_config, err));
    return open_sidecar(folder, "config.json", &sidecars->config, err);
}

void sidecars_close(Sidecars *sidecars)
{
    json_object_put(sidecars->tokenizer_config);
    json_object_put(sidecars->special_tokens);
    json_object_put(sidecars->added_tokens);
    json_object_put(sidecars->generation_config);
    json_object_put(sidecars->config);
    *sidecars = (Sidecars){0};
}

SpacePrefix sidecars_space_prefix(const Sidecars *sidecars)
{
    if (!json_member_bool(sidecars->tokenizer_config, "add_prefix_space", true))
        return PREFIX_NEVER;
    return json_member_bool(sidecars->tokenizer_config, "legacy", true) ? PREFIX_ALWAYS
                                                                        : PREFIX_FIRST;
}

/* Where the tokenizer's own file has already added a token, its word stands. */
static bool is_new(const Builder *builder, Text content, int64_t id)
{
    return vocabulary_kind(&builder->tokenizer->vocabulary, id) < TOKEN_ADDED &&
           !builder_is_filler(builder, content, id);
}

/* {"32000": {"content": "<pad>", ...}} */
static gander_status read_tokens_by_id(Builder *builder, json_object *tokens)
{
    json_object_iter entry;
    json_object_object_foreachC(tokens, entry)
    {
        uint32_t id;
        if (!text_to_number(text_of(entry.key), 10, &id))
            return FAIL_MISWRITTEN(builder->err, "\"%s\" is not an id", entry.key);
        if (is_new(builder, json_text(json_member(entry.val, "content")), id))
            TRY(read_json_added_token(builder, entry.val, id, false));
    }
    return GANDER_OK;
}

/* {"<pad>": 32000} */
static gander_status read_tokens_by_content(Builder *builder, json_object *tokens)
{
    json_object_iter entry;
    json_object_object_foreachC(tokens, entry)
    {
        AddedToken token = {.id = json_id(entry.val)};
        if (is_new(builder, text_of(entry.key), token.id))
            TRY(builder_add_whole(builder, text_of(entry.key), token, false));
    }
    return GANDER_OK;
}

/* The id of "bos_token" or "eos_token", which is a string or an object with a content; or -1. */
static int32_t named_token(const Builder *builder, const json_object *file, const char *key)
{
    json_object *token = json_member(file, key), *content = json_member(token, "content");
    return token ? builder_find(builder, json_text(content ? content : token)) : -1;
}

static gander_status read_end_ids(Builder *builder, const json_object *file)
{
    const json_object *ids = json_member(file, "eos_token_id");
    if (!json_object_is_type(ids, json_type_array))
        return builder_add_end(builder, json_id(ids));
    for (size_t i = 0; i < json_object_array_length(ids); i++)
        TRY(builder_add_end(builder, json_id(json_object_array_get_idx(ids, i))));
    return GANDER_OK;
}

static void read_framing(const json_object *file, const char *key, Framing *framing)
{
    if (json_member_of_type(file, key, json_type_boolean))
        *framing = json_member_bool(file, key, false) ? FRAMING_ADD : FRAMING_OMIT;
}

gander_status read_sidecars(Builder *builder, const Sidecars *sidecars)
{
    const json_object *settings = sidecars->tokenizer_config;
    json_object *by_id = json_member_of_type(settings, "added_tokens_decoder", json_type_object);
    if (by_id)
        TRY(error_at(builder->err, read_tokens_by_id(builder, by_id), "tokenizer_config.json"));
    if (json_object_is_type(sidecars->added_tokens, json_type_object))
        TRY(error_at(builder->err, read_tokens_by_content(builder, sidecars->added_tokens),
                     "added_tokens.json"));
    read_framing(settings, "add_bos_token", &builder->add_bos);
    read_framing(settings, "add_eos_token", &builder->add_eos);

    /* Every file's ends count. For BOS and EOS, the tokenizer's settings overrule its own file,
     * and the model's configs, which often hold a library's defaults, only fill a gap. */
    const json_object *naming[] = {sidecars->special_tokens, settings};
    for (size_t i = 0; i < COUNT_OF(naming); i++) {
        builder_set_bos(builder, named_token(builder, naming[i], "bos_token"));
        TRY(builder_set_eos(builder, named_token(builder, naming[i], "eos_token")));
    }
    const json_object *configs[] = {sidecars->generation_config, sidecars->config,
                                    json_member(sidecars->config, "text_config")};
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        if (builder->tokenizer->bos < 0)
            builder_set_bos(builder, json_id(json_member(configs[i], "bos_token_id")));
        TRY(read_end_ids(builder, configs[i]));
    }
    return GANDER_OK;
}
