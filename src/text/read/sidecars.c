/* The JSON files that transformers writes beside a tokenizer. */
#include "text/read/builder.h"

static gander_status open_sidecar(Builder *builder, const char *name, json_object **out)
{
    return read_optional_json(builder_path(builder, name), true, out, builder->err);
}

gander_status sidecars_open(Builder *builder)
{
    Sidecars *sidecars = &builder->sidecars;
    TRY(open_sidecar(builder, "tokenizer_config.json", &sidecars->tokenizer_config));
    TRY(open_sidecar(builder, "special_tokens_map.json", &sidecars->special_tokens));
    TRY(open_sidecar(builder, "added_tokens.json", &sidecars->added_tokens));
    TRY(open_sidecar(builder, "generation_config.json", &sidecars->generation_config));
    return open_sidecar(builder, "config.json", &sidecars->config);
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

const char *sidecars_class(const Sidecars *sidecars)
{
    const char *name = json_member_string(sidecars->tokenizer_config, "tokenizer_class");
    name = name ? name : json_member_string(sidecars->config, "tokenizer_class");
    return name ? name : "";
}

const char *sidecars_model_type(const Sidecars *sidecars)
{
    const char *name = json_member_string(sidecars->config, "model_type");
    return name ? name : "";
}

/* A token that the tokenizer's own file has added is not changed by a sidecar. */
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

/* A token that the settings name is a string, or an object with a content. */
static Text spelling_of(json_object *token)
{
    json_object *content = json_member(token, "content");
    return json_text(content ? content : token);
}

/* Adds a spelling to the keys of `named`. Some settings name ordinary text, as "!" for padding,
 * which must stay text; so only spellings in brackets count. */
static gander_status collect_name(json_object *named, json_object *token, gander_error *err)
{
    Text spelling = spelling_of(token);
    if (spelling.length < 3 || (spelling.bytes[0] != '<' && spelling.bytes[0] != '['))
        return GANDER_OK;
    return json_object_object_add(named, spelling.bytes, NULL) == 0 ? GANDER_OK : FAIL_MEMORY(err);
}

/* In the order in which transformers gives ids to those that have none. */
static gander_status collect_names(const Sidecars *sidecars, json_object *named, gander_error *err)
{
    static const char *const keys[] = {
        "bos_token",           "eos_token", "unk_token",  "sep_token",
        "pad_token",           "cls_token", "mask_token", "additional_special_tokens",
        "extra_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *value = json_member(sidecars->tokenizer_config, keys[i]);
        value = value ? value : json_member(sidecars->special_tokens, keys[i]);
        if (!json_object_is_type(value, json_type_array))
            TRY(collect_name(named, value, err));
        else
            for (size_t at = 0; at < json_object_array_length(value); at++)
                TRY(collect_name(named, json_object_array_get_idx(value, at), err));
    }
    return GANDER_OK;
}

/* {"<pad>": 32000} */
static gander_status read_tokens_by_content(Builder *builder, json_object *tokens,
                                            json_object *named)
{
    json_object_iter entry;
    json_object_object_foreachC(tokens, entry)
    {
        AddedToken token = {json_id(entry.val),
                            .special = json_object_object_get_ex(named, entry.key, NULL)};
        if (is_new(builder, text_of(entry.key), token.id))
            TRY(builder_add_added_token(builder, text_of(entry.key), token, false));
    }
    return GANDER_OK;
}

static bool is_added(const AddedTokens *added, Text spelling)
{
    return trie_longest(&added->by_spelling, spelling).length == spelling.length;
}

/* Whether some file has added a token of this spelling, to be found as it is or once normalised. */
static gander_status find_added(Builder *builder, Text spelling, bool *out)
{
    const gander_tokenizer *t = builder->tokenizer;
    builder->scratch.length = 0;
    TRY(tokenizer_normalize(t, spelling, &builder->scratch, builder->err));
    *out = is_added(&t->added, spelling) || is_added(&t->added_normalized, spelling) ||
           is_added(&t->added_normalized, text_buffer_view(&builder->scratch));
    return GANDER_OK;
}

/* transformers makes a special token of each name that no file has added: under its id in the
 * vocabulary, or else under the next, which is of use only if the model has a row for it. */
static gander_status add_named_tokens(Builder *builder, json_object *named)
{
    const Vocabulary *vocabulary = &builder->tokenizer->vocabulary;
    int64_t rows = json_id(json_member(builder->sidecars.config, "vocab_size"));
    json_object_iter entry;
    json_object_object_foreachC(named, entry)
    {
        Text spelling = text_of(entry.key);
        bool is_known;
        TRY(find_added(builder, spelling, &is_known));
        if (is_known)
            continue;
        AddedToken token = {vocabulary_find(vocabulary, spelling), .special = true};
        if (token.id < 0 && (rows < 0 || (int64_t)vocabulary->count < rows))
            token.id = (int64_t)vocabulary->count;
        if (token.id >= 0 && vocabulary_kind(vocabulary, token.id) < TOKEN_ADDED)
            TRY(builder_add_added_token(builder, spelling, token, false));
    }
    return GANDER_OK;
}

static gander_status read_added_tokens(Builder *builder, json_object *named)
{
    const Sidecars *sidecars = &builder->sidecars;
    json_object *by_id =
        json_member_of_type(sidecars->tokenizer_config, "added_tokens_decoder", json_type_object);
    if (by_id)
        TRY(error_at(builder->err, read_tokens_by_id(builder, by_id), "tokenizer_config.json"));
    if (builder->tokenizer->kind != TOKENIZER_WORLD) /* Its files name tokens that it lacks. */
        TRY(collect_names(sidecars, named, builder->err));
    if (json_object_is_type(sidecars->added_tokens, json_type_object))
        TRY(error_at(builder->err, read_tokens_by_content(builder, sidecars->added_tokens, named),
                     "added_tokens.json"));
    return add_named_tokens(builder, named);
}

/* The id of "bos_token" or "eos_token", or -1. */
static int32_t named_token(const Builder *builder, const json_object *file, const char *key)
{
    json_object *token = json_member(file, key);
    return token ? builder_find(builder, spelling_of(token)) : -1;
}

/* A config.json often keeps a library's default, such as 2, which in many vocabularies is "#". So
 * once generation_config.json has named the ends, others count only if they are not text. */
static gander_status read_end_ids(Builder *builder, const json_object *file)
{
    const json_object *ids = json_member(file, "eos_token_id"),
                      *own = builder->sidecars.generation_config;
    bool is_list = json_object_is_type(ids, json_type_array);
    bool is_overruled = file != own && json_member(own, "eos_token_id");
    for (size_t i = 0; i < (is_list ? json_object_array_length(ids) : 1); i++) {
        int64_t id = json_id(is_list ? json_object_array_get_idx(ids, i) : ids);
        if (!is_overruled || vocabulary_kind(&builder->tokenizer->vocabulary, id) >= TOKEN_ADDED)
            TRY(builder_add_end(builder, id));
    }
    return GANDER_OK;
}

static void read_framing(const json_object *file, const char *key, Framing *framing)
{
    if (json_member_of_type(file, key, json_type_boolean))
        *framing = json_member_bool(file, key, false) ? FRAMING_ADD : FRAMING_OMIT;
}

gander_status read_sidecars(Builder *builder)
{
    const Sidecars *sidecars = &builder->sidecars;
    const json_object *settings = sidecars->tokenizer_config;
    json_object *named = json_object_new_object();
    gander_status status = named ? read_added_tokens(builder, named) : FAIL_MEMORY(builder->err);
    json_object_put(named);
    TRY(status);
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
