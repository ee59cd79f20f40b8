/* The chat template and the named tokens, from a tokenizer's files or from GGUF. */
#include "text/gguf_keys.h"
#include "text/read/builder.h"

const char *const named_token_keys[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                        "sep_token"};

/* An empty text is as good as none. */
static gander_status keep(ChatSettings *chat, Text *place, Text text, gander_error *err)
{
    if (text.length == 0)
        return GANDER_OK;
    *place = (Text){arena_string(&chat->arena, text.bytes, text.length), text.length};
    return place->bytes ? GANDER_OK : FAIL_MEMORY(err);
}

/* A JSON file has one template, or a list of named ones. */
static gander_status read_templates(ChatSettings *chat, const json_object *file, gander_error *err)
{
    json_object *templates = json_member(file, "chat_template");
    if (!json_object_is_type(templates, json_type_array))
        return keep(chat, &chat->source, json_text(templates), err);
    for (size_t i = 0; i < json_object_array_length(templates); i++) {
        const json_object *entry = json_object_array_get_idx(templates, i);
        Text name = json_text(json_member(entry, "name"));
        Text source = json_text(json_member(entry, "template"));
        if (text_is(name, "default"))
            TRY(keep(chat, &chat->source, source, err));
        else if (text_is(name, "tool_use"))
            TRY(keep(chat, &chat->tool_source, source, err));
    }
    return GANDER_OK;
}

static gander_status read_jinja_file(ChatSettings *chat, Text *place, const char *path,
                                     gander_error *err)
{
    Mapping file;
    TRY(file_map(path, &file, err));
    gander_status status = check_text_length(file.size, path, err);
    if (status == GANDER_OK)
        status = keep(chat, place, (Text){(const char *)file.data, file.size}, err);
    file_unmap(&file);
    return status;
}

static gander_status read_file(ChatSettings *chat, Text *place, const char *path, gander_error *err)
{
    if (!path_has_suffix(path, ".json"))
        return read_jinja_file(chat, place, path, err);
    json_object *json;
    TRY(json_read_file(path, &json, err));
    gander_status status = read_templates(chat, json, err);
    json_object_put(json);
    return status;
}

gander_status chat_settings_read_file(ChatSettings *chat, const char *path, gander_error *err)
{
    return read_file(chat, &chat->source, path, err);
}

static gander_status keep_spelling(Builder *builder, size_t which, int64_t id)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    return keep(&tokenizer->chat, &tokenizer->chat.named_tokens[which],
                vocabulary_text(&tokenizer->vocabulary, id), builder->err);
}

static gander_status read_named_tokens(Builder *builder, const Sidecars *sidecars)
{
    ChatSettings *chat = &builder->tokenizer->chat;
    const json_object *files[] = {sidecars->special_tokens, sidecars->tokenizer_config};
    if (!files[0] && !files[1]) {
        TRY(keep_spelling(builder, NAMED_BOS, builder->tokenizer->bos));
        return keep_spelling(builder, NAMED_EOS, builder->tokenizer->eos);
    }
    for (size_t f = 0; f < COUNT_OF(files); f++) {
        for (size_t i = 0; i < N_NAMED_TOKENS; i++) {
            json_object *token = json_member(files[f], named_token_keys[i]);
            json_object *content = json_member(token, "content");
            TRY(keep(chat, &chat->named_tokens[i], json_text(content ? content : token),
                     builder->err));
        }
    }
    /* Some World releases call id 0 "<s>", which would be read as text. */
    return builder->tokenizer->kind == TOKENIZER_WORLD ? keep_spelling(builder, NAMED_BOS, 0)
                                                       : GANDER_OK;
}

gander_status read_chat_sidecars(Builder *builder)
{
    const Sidecars *sidecars = &builder->sidecars;
    ChatSettings *chat = &builder->tokenizer->chat;
    const struct {
        const char *name;
        Text *place;
    } overruling[] = {
        {"chat_template.json", &chat->source},
        {"chat_template.jinja", &chat->source},
        {"additional_chat_templates/tool_use.jinja", &chat->tool_source},
    };
    TRY(read_templates(chat, sidecars->tokenizer_config, builder->err));
    for (size_t i = 0; i < COUNT_OF(overruling); i++) {
        const char *path = builder_path(builder, overruling[i].name);
        if (!path)
            return FAIL_MEMORY(builder->err);
        if (path_exists(path))
            TRY(read_file(chat, overruling[i].place, path, builder->err));
    }
    return read_named_tokens(builder, sidecars);
}

static Text gguf_text(const Checkpoint *gguf, const char *key)
{
    return setting_text(checkpoint_setting(gguf, key));
}

gander_status read_gguf_chat(Builder *builder, const Checkpoint *gguf)
{
    static const char *const id_keys[N_NAMED_TOKENS] = {
        [NAMED_UNKNOWN] = "tokenizer.ggml.unknown_token_id",
        [NAMED_PADDING] = "tokenizer.ggml.padding_token_id",
        [NAMED_SEPARATOR] = "tokenizer.ggml.seperator_token_id", /* GGUF's spelling. */
    };
    ChatSettings *chat = &builder->tokenizer->chat;
    for (size_t i = NAMED_UNKNOWN; i < N_NAMED_TOKENS; i++) {
        const Setting *id = checkpoint_setting(gguf, id_keys[i]);
        if (id && id->kind == SETTING_INTEGER)
            TRY(keep_spelling(builder, i, id->integer));
    }
    TRY(keep_spelling(builder, NAMED_BOS, builder->tokenizer->bos));
    TRY(keep_spelling(builder, NAMED_EOS, builder->tokenizer->eos));
    const Setting *names = checkpoint_setting(gguf, KEY_NAMED_TOKENS);
    for (size_t i = 0;
         names && names->kind == SETTING_LIST && i < min_size(names->length, N_NAMED_TOKENS); i++) {
        chat->named_tokens[i] = (Text){0};
        TRY(keep(chat, &chat->named_tokens[i], setting_text(&names->items[i]), builder->err));
    }
    TRY(keep(chat, &chat->source, gguf_text(gguf, "tokenizer.chat_template"), builder->err));
    return keep(chat, &chat->tool_source, gguf_text(gguf, "tokenizer.chat_template.tool_use"),
                builder->err);
}
