/* The tokenizer in a GGUF file's settings. */
#include "text/gguf_keys.h"
#include "text/read/builder.h"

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

static gander_status add_flagged_token(Builder *builder, int64_t id, Text spelling, int64_t type,
                                       int64_t flags)
{
    const AddedToken token = {id, .special = type != PIECE_USER_DEFINED,
                              .lstrip = flags & FLAG_LSTRIP, .rstrip = flags & FLAG_RSTRIP,
                              .single_word = flags & FLAG_SINGLE_WORD};
    if (type == PIECE_UNKNOWN)
        builder->tokenizer->bpe.unknown = (int32_t)id;
    TRY(builder_add_spelled(builder, id, spelling));
    builder->tokenizer->vocabulary.tokens[id].score = -1; /* 0 marks SentencePiece's own symbols. */
    return builder_add_added_token(builder, spelling, token, flags & FLAG_NORMALIZED);
}

static gander_status read_tokens(Builder *builder, const Checkpoint *gguf)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const bool is_world = tokenizer->kind == TOKENIZER_WORLD;
    const Setting *tokens, *types, *scores, *flags;
    TRY(find_list(gguf, KEY("tokens"), SETTING_STRING, NULL, &tokens, builder->err));
    TRY(find_list(gguf, KEY("token_type"), SETTING_INTEGER, tokens, &types, builder->err));
    TRY(find_list(gguf, KEY("scores"), SETTING_REAL, tokens, &scores, builder->err));
    TRY(find_list(gguf, KEY_TOKEN_FLAGS, SETTING_INTEGER, tokens, &flags, builder->err));
    if (!tokens || (tokenizer->bpe.by_score && !scores))
        return FAIL_DAMAGED(builder->err, "%s is missing", tokens ? KEY("scores") : KEY("tokens"));
    for (int64_t id = is_world ? 1 : 0; (size_t)id < tokens->length; id++) {
        Text spelling = setting_text(&tokens->items[id]);
        int64_t type = types ? types->items[id].integer : PIECE_NORMAL;
        if (type == PIECE_UNUSED || spelling_is_padding(spelling, id))
            continue;
        if (is_world && type == PIECE_NORMAL)
            TRY(add_world_token(builder, id, spelling));
        else if (flags && flags->items[id].integer)
            TRY(add_flagged_token(builder, id, spelling, type, flags->items[id].integer));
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
    TRY(checkpoint_bool(gguf, KEY("normalizer.nfc"), &nfc, builder->err));
    return nfc ? steps_add_nfc(&builder->tokenizer->normalizer, builder->err) : GANDER_OK;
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

static bool lists_token(const Checkpoint *gguf, const char *spelling)
{
    const Setting *tokens = checkpoint_setting(gguf, KEY("tokens"));
    for (size_t i = 0; tokens && tokens->kind == SETTING_LIST && i < tokens->length; i++)
        if (tokens->items[i].kind == SETTING_STRING &&
            strcmp(tokens->items[i].string, spelling) == 0)
            return true;
    return false;
}

/* Files from before May 2024 name no pre-tokenizer. Qwen1.5 and Llama 3 can be told without. */
static gander_status read_preset_name(const Checkpoint *gguf, const char **name, gander_error *err)
{
    const char *architecture = "";
    TRY(checkpoint_string(gguf, KEY("pre"), name, err));
    TRY(checkpoint_string(gguf, "general.architecture", &architecture, err));
    if (!*name && strcmp(architecture, "qwen2") == 0)
        *name = "qwen2";
    if (!*name && lists_token(gguf, "<|start_header_id|>"))
        *name = "llama-bpe";
    return GANDER_OK;
}

static gander_status read_merges(Builder *builder, const Checkpoint *gguf, const char *preset,
                                 bool only_bytes)
{
    const Setting *merges;
    TRY(find_list(gguf, KEY("merges"), SETTING_STRING, NULL, &merges, builder->err));
    /* llama.cpp lets Kimi's files do without, as its vocabulary is tiktoken's. */
    bool by_id = !merges && preset && strcmp(preset, "kimi-k2") == 0;
    TRY(checkpoint_bool(gguf, KEY_MERGES_BY_ID, &by_id, builder->err));
    if (by_id) {
        builder_merge_by_id(builder);
        return GANDER_OK;
    }
    if (!merges && !only_bytes)
        return FAIL_DAMAGED(builder->err, KEY("merges") " is missing");
    for (size_t i = 0; merges && i < merges->length; i++)
        TRY(builder_add_merge_line(builder, setting_text(&merges->items[i])));
    return GANDER_OK;
}

static gander_status use_preset(Builder *builder, const Checkpoint *gguf, const SplitPreset *preset)
{
    bool add_space = false;
    builder->tokenizer->bpe.ignore_merges = preset->ignore_merges;
    const char *architecture = "";
    TRY(checkpoint_string(gguf, "general.architecture", &architecture, builder->err));
    /* Nemotron has Mistral's pattern, but begins with no BOS. */
    bool is_nemotron = text_starts_with(text_of(architecture), text_of("nemotron_h"));
    builder->add_bos = preset->add_bos && !is_nemotron ? FRAMING_ADD : FRAMING_OMIT;
    TRY(checkpoint_bool(gguf, KEY("add_space_prefix"), &add_space, builder->err));
    TRY(split_preset_add_steps(preset, add_space, &builder->tokenizer->pre_tokenizer,
                               builder->err));
    return read_nfc(builder, gguf, preset->nfc);
}

static gander_status read_byte_level(Builder *builder, const Checkpoint *gguf)
{
    const char *name = NULL;
    builder_start_byte_level(builder);
    TRY(read_preset_name(gguf, &name, builder->err));
    const SplitPreset *preset = name ? split_preset_find(name) : NULL;
    if (preset) /* First, as some added tokens pass through its normaliser. */
        TRY(use_preset(builder, gguf, preset));
    TRY(read_tokens(builder, gguf));
    const bool only_bytes = has_only_bytes(&builder->tokenizer->vocabulary);
    TRY(read_merges(builder, gguf, name, only_bytes));
    if (preset || only_bytes)
        return GANDER_OK;
    return name
               ? FAIL_UNSUPPORTED(builder->err, KEY("pre") " \"%s\"", name)
               : FAIL_UNSUPPORTED(builder->err,
                                  "a file without " KEY("pre") ", which says how words are found,");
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

static gander_status read_character_map(Builder *builder, const Checkpoint *gguf)
{
    const Setting *bytes;
    TRY(find_list(gguf, KEY("precompiled_charsmap"), SETTING_INTEGER, NULL, &bytes, builder->err));
    if (bytes && bytes->length && !builder->tokenizer->unigram.is_used)
        return FAIL_UNSUPPORTED(builder->err, KEY("precompiled_charsmap"));
    builder->scratch.length = 0;
    for (size_t i = 0; bytes && i < bytes->length; i++)
        text_buffer_append_byte(&builder->scratch, (char)bytes->items[i].integer);
    TRY(text_buffer_status(&builder->scratch, builder->err));
    return steps_add_map(&builder->tokenizer->normalizer, text_buffer_view(&builder->scratch),
                         builder->err);
}

static gander_status read_sentencepiece(Builder *builder, const Checkpoint *gguf)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    TRY(read_character_map(builder, gguf));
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

/* Gemma 4: BPE over characters, by a list of merges. Its scores mean nothing. */
static gander_status read_gemma4(Builder *builder, const Checkpoint *gguf)
{
    /* Converters type these as text, so that a reply's parser sees them. gander's sees them anyway.
     */
    static const char *const markers[] = {
        "<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
        "<|tool_response>", "<tool_response|>", "<|\"|>",       NULL};
    gander_tokenizer *tokenizer = builder->tokenizer;
    TRY(builder_add_space_steps(builder, &tokenizer->normalizer, (SpaceRules){PREFIX_NEVER}));
    tokenizer->kind = TOKENIZER_SENTENCEPIECE;
    tokenizer->bpe.fuse_unknown = true;
    TRY(read_tokens(builder, gguf));
    for (size_t i = 0; i < tokenizer->added.count; i++) {
        AddedToken *added = &tokenizer->added.items[i];
        if (text_is_among(vocabulary_text(&tokenizer->vocabulary, added->id), markers)) {
            added->special = true;
            tokenizer->vocabulary.tokens[added->id].kind = TOKEN_SPECIAL;
        }
    }
    if (tokenizer->bpe.unknown < 0)
        tokenizer->bpe.unknown = builder_find(builder, text_of("<unk>"));
    builder_set_bos(builder, builder_find(builder, text_of("<bos>")));
    builder->add_bos = FRAMING_ADD;
    return read_merges(builder, gguf, NULL, false);
}

static gander_status read_unigram(Builder *builder, const Checkpoint *gguf)
{
    builder->tokenizer->unigram.is_used = true;
    TRY(read_sentencepiece(builder, gguf));
    builder->add_bos = FRAMING_OMIT;
    builder->add_eos = FRAMING_ADD;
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

static gander_status read_ends(Builder *builder, const Checkpoint *gguf)
{
    const Setting *all;
    TRY(find_list(gguf, KEY_ENDS, SETTING_INTEGER, NULL, &all, builder->err));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eos_token_id"))));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eot_token_id"))));
    TRY(builder_add_end(builder, find_id(gguf, KEY("eom_token_id"))));
    for (size_t i = 0; all && i < all->length; i++)
        TRY(builder_add_end(builder, all->items[i].integer));
    /* Other converters keep one EOS from a model's list. */
    return all ? GANDER_OK : builder_add_usual_ends(builder);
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
    else if (strcmp(model, "gemma4") == 0)
        TRY(read_gemma4(builder, gguf));
    else if (strcmp(model, "t5") == 0)
        TRY(read_unigram(builder, gguf));
    else if (strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0)
        return FAIL(builder->err, GANDER_ERROR_NOT_FOUND,
                    "it holds no tokenizer; pass one with --tokenizer FILE");
    else
        return FAIL_UNSUPPORTED(builder->err, KEY("model") " \"%s\"", model);

    /* Gemma 4 needs its BOS, although early files say otherwise. */
    const char *bos_key = strcmp(model, "gemma4") == 0 ? KEY_ADDS_BOS : KEY("add_bos_token");
    TRY(read_framing(gguf, bos_key, &builder->add_bos, builder->err));
    TRY(read_framing(gguf, KEY("add_eos_token"), &builder->add_eos, builder->err));
    builder_set_bos(builder, find_id(gguf, KEY("bos_token_id")));
    TRY(read_ends(builder, gguf));
    TRY(checkpoint_bool(gguf, KEY_STRIPS_SPACE, &builder->tokenizer->strips_space, builder->err));
    return read_gguf_chat(builder, gguf);
}
