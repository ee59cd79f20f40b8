/* The tokenizer in a GGUF file's settings. */
#include "text/builder.h"
#include "text/presets.h"

#define KEY(name) "tokenizer.ggml." name

static Text setting_text(const Setting *setting)
{
    return (Text){setting->string, setting->length};
}

/* *out is NULL for an absent list. With `tokens`, the list has an item for each of them. */
static gander_status find_list(const Checkpoint *gguf, const char *key, SettingKind kind,
                               const Setting *tokens, const Setting **out, gander_error *err)
{
    const Setting *list = *out = checkpoint_setting(gguf, key);
    if (!list)
        return GANDER_OK;
    if (list->kind != SETTING_LIST || (list->length && list->items[0].kind != kind))
        return FAIL_DAMAGED(err, "%s is not a list of %s", key,
                            kind == SETTING_STRING ? "strings" : "the right numbers");
    if (tokens && list->length != tokens->length)
        return FAIL_DAMAGED(err, "%s has %zu items, but there are %zu tokens", key, list->length,
                            tokens->length);
    return GANDER_OK;
}

static gander_status add_world_token(Builder *builder, int64_t id, Text spelling)
{
    builder->scratch.length = 0;
    if (!spelling_read_python(spelling, true, &builder->scratch))
        return FAIL_DAMAGED(builder->err, "the token \"%.*s\" has a bad escape",
                            TEXT_SHOWN(spelling));
    TRY(text_buffer_status(&builder->scratch, builder->err));
    Text bytes = text_buffer_view(&builder->scratch);
    return vocabulary_add(&builder->tokenizer->vocabulary, id, bytes, bytes, builder->err);
}

static gander_status read_tokens(Builder *builder, const Checkpoint *gguf)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const bool is_world = tokenizer->kind == TOKENIZER_WORLD;
    const Setting *tokens, *types, *scores;
    TRY(find_list(gguf, KEY("tokens"), SETTING_STRING, NULL, &tokens, builder->err));
    TRY(find_list(gguf, KEY("token_type"), SETTING_INTEGER, tokens, &types, builder->err));
    TRY(find_list(gguf, KEY("scores"), SETTING_REAL, tokens, &scores, builder->err));
    if (!tokens || (tokenizer->bpe.by_score && !scores))
        return FAIL_DAMAGED(builder->err, "%s is missing", tokens ? KEY("scores") : KEY("tokens"));
    for (int64_t id = is_world ? 1 : 0; (size_t)id < tokens->length; id++) {
        Text spelling = setting_text(&tokens->items[id]);
        int64_t type = types ? types->items[id].integer : PIECE_NORMAL;
        if (type == PIECE_UNUSED || spelling_is_padding(spelling, id))
            continue;
        if (is_world && type == PIECE_NORMAL)
            TRY(add_world_token(builder, id, spelling));
        else
            TRY(builder_add_piece(builder, id, spelling, type,
                                  scores ? (float)scores->items[id].real : 0));
    }
    return is_world ? GANDER_OK : vocabulary_index(&tokenizer->vocabulary, builder->err);
}

static gander_status read_world(Builder *builder, const Checkpoint *gguf)
{
    TRY(builder_start_world(builder));
    return read_tokens(builder, gguf);
}

static gander_status read_nfc(Builder *builder, const Checkpoint *gguf, bool nfc)
{
    const Step step = {.kind = STEP_NORMALIZE, .form = FORM_NFC};
    TRY(checkpoint_bool(gguf, KEY("normalizer.nfc"), &nfc, builder->err));
    return nfc ? steps_add(&builder->tokenizer->normalizer, step, builder->err) : GANDER_OK;
}

/* A vocabulary of single bytes needs no merges, and no rule for finding words. */
static bool has_only_bytes(const Vocabulary *vocabulary)
{
    for (int32_t id = 0; (size_t)id < vocabulary->count; id++)
        if (vocabulary_kind(vocabulary, id) == TOKEN_NORMAL &&
            vocabulary_key(vocabulary, id).length > 1)
            return false;
    return true;
}

static gander_status read_byte_level(Builder *builder, const Checkpoint *gguf)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    tokenizer->kind = TOKENIZER_BYTE_LEVEL;
    tokenizer->bpe.starts_from_bytes = true;
    TRY(read_tokens(builder, gguf));
    const bool only_bytes = has_only_bytes(&tokenizer->vocabulary);

    const Setting *merges;
    TRY(find_list(gguf, KEY("merges"), SETTING_STRING, NULL, &merges, builder->err));
    if (!merges && !only_bytes)
        return FAIL_DAMAGED(builder->err, KEY("merges") " is missing");
    for (size_t i = 0; merges && i < merges->length; i++)
        TRY(builder_add_merge_line(builder, setting_text(&merges->items[i])));

    const char *name = "default"; /* Which says nothing of the model, so it has no preset. */
    TRY(checkpoint_string(gguf, KEY("pre"), &name, builder->err));
    const SplitPreset *preset = split_preset_find(name);
    if (!preset)
        return only_bytes ? GANDER_OK : FAIL_LACKING(builder->err, KEY("pre") " \"%s\"", name);
    tokenizer->bpe.ignore_merges = preset->ignore_merges;
    builder->add_bos = preset->add_bos ? FRAMING_ADD : FRAMING_OMIT;
    bool add_space = false;
    TRY(checkpoint_bool(gguf, KEY("add_space_prefix"), &add_space, builder->err));
    if (add_space)
        TRY(steps_add_leading_space(&tokenizer->pre_tokenizer, builder->err));
    for (size_t i = 0; i < PRESET_SPLITS && preset->splits[i]; i++)
        TRY(steps_add_split(&tokenizer->pre_tokenizer, preset->splits[i], builder->err));
    return read_nfc(builder, gguf, preset->nfc);
}

static gander_status read_space_rules(Builder *builder, const Checkpoint *gguf, SpaceRules *rules)
{
    bool add_space = true;
    const char *scheme = NULL;
    TRY(checkpoint_bool(gguf, KEY("add_space_prefix"), &add_space, builder->err));
    TRY(checkpoint_bool(gguf, KEY("remove_extra_whitespaces"), &rules->squeeze, builder->err));
    TRY(checkpoint_string(gguf, KEY("metaspace.prepend_scheme"), &scheme, builder->err));
    rules->prefix = add_space ? PREFIX_ALWAYS : PREFIX_NEVER;
    rules->unless_present = scheme != NULL; /* As Metaspace has it, unlike SentencePiece. */
    return scheme ? builder_read_prefix(builder, scheme, &rules->prefix) : GANDER_OK;
}

static gander_status read_sentencepiece(Builder *builder, const Checkpoint *gguf)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const Setting *character_map = checkpoint_setting(gguf, KEY("precompiled_charsmap"));
    if (character_map && character_map->length)
        return FAIL_LACKING(builder->err, KEY("precompiled_charsmap"));
    SpaceRules rules = {0};
    TRY(read_space_rules(builder, gguf, &rules));
    TRY(read_nfc(builder, gguf, false));
    TRY(builder_add_space_steps(builder, &tokenizer->normalizer, rules));
    tokenizer->strips_space = rules.prefix != PREFIX_NEVER;
    tokenizer->kind = TOKENIZER_SENTENCEPIECE;
    tokenizer->bpe.by_score = tokenizer->bpe.fuse_unknown = true;
    TRY(read_tokens(builder, gguf));
    builder->add_bos = FRAMING_ADD;
    builder_set_bos(builder, builder_find(builder, text_of("<s>")));
    if (tokenizer->bpe.unknown < 0) /* Some converters type it as a control token. */
        tokenizer->bpe.unknown = builder_find(builder, text_of("<unk>"));
    return GANDER_OK;
}

static int64_t find_id(const Checkpoint *gguf, const char *key)
{
    const Setting *id = checkpoint_setting(gguf, key);
    return id && id->kind == SETTING_INTEGER ? id->integer : -1;
}

static gander_status read_framing(const Checkpoint *gguf, const char *key, Framing *framing,
                                  gander_error *err)
{
    bool add = *framing == FRAMING_ADD;
    TRY(checkpoint_bool(gguf, key, &add, err));
    *framing = add ? FRAMING_ADD : FRAMING_OMIT;
    return GANDER_OK;
}

gander_status read_gguf_tokenizer(Builder *builder, const Checkpoint *gguf)
{
    const char *model = "none";
    TRY(checkpoint_string(gguf, KEY("model"), &model, builder->err));
    if (strcmp(model, "rwkv") == 0)
        TRY(read_world(builder, gguf));
    else if (strcmp(model, "gpt2") == 0)
        TRY(read_byte_level(builder, gguf));
    else if (strcmp(model, "llama") == 0)
        TRY(read_sentencepiece(builder, gguf));
    else if (strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0)
        return FAIL(builder->err, GANDER_ERROR_NOT_FOUND,
                    "it holds no tokenizer; pass one with --tokenizer FILE");
    else
        return FAIL_LACKING(builder->err, KEY("model") " \"%s\"", model);

    TRY(read_framing(gguf, KEY("add_bos_token"), &builder->add_bos, builder->err));
    TRY(read_framing(gguf, KEY("add_eos_token"), &builder->add_eos, builder->err));
    builder_set_bos(builder, find_id(gguf, KEY("bos_token_id")));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eos_token_id"))));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eot_token_id"))));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eom_token_id"))));
    TRY(builder_add_usual_ends(builder)); /* Conversion keeps one EOS from a model's list. */
    return read_gguf_chat(builder, gguf);
}
