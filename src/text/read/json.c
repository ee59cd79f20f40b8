/* tokenizer.json. */
#include "base/base64.h"
#include "text/read/builder.h"

#include <float.h>
#include <math.h>

/* Its normaliser, pre-tokenizer, post-processor and decoder are each a component with a "type", or
 * a Sequence of them. */

typedef struct Section Section;

typedef struct Component {
    const char *type;
    /* NULL for a component that changes neither ids nor text. */
    gander_status (*read)(Builder *builder, const Section *section, const json_object *json);
    bool only_splits;
} Component;

struct Section {
    const char *key, *sequence_key;
    const Component *components; /* Up to one without a type. */
    Steps *steps;                /* Where the section's steps go, if it has any. */
};

static Text member_text(const json_object *json, const char *key)
{
    return json_text(json_member(json, key));
}

static bool member_is(const json_object *json, const char *key, const char *value)
{
    return text_equals(member_text(json, key), text_of(value));
}

static gander_status read_component(Builder *builder, const Section *section,
                                    const json_object *json)
{
    const char *type = json_member_string(json, "type");
    if (!type)
        return FAIL_MISWRITTEN(builder->err, "a %s has no type", section->key);
    const Component *component = section->components;
    while (component->type && strcmp(component->type, type) != 0)
        component++;
    if (!component->type)
        return FAIL_UNSUPPORTED(builder->err, "the %s %s", section->key, type);
    /* It would rewrite the byte-level spelling, but the steps here pass on only the bytes. */
    if (section->steps && builder->tokenizer->bpe.starts_from_bytes && !component->only_splits)
        return FAIL_UNSUPPORTED(builder->err, "the %s %s after ByteLevel", section->key, type);
    return component->read ? component->read(builder, section, json) : GANDER_OK;
}

static gander_status read_sequence(Builder *builder, const Section *section,
                                   const json_object *json)
{
    const json_object *list = json_member_of_type(json, section->sequence_key, json_type_array);
    if (!list)
        return FAIL_MISWRITTEN(builder->err, "a Sequence has no list of %s", section->sequence_key);
    for (size_t i = 0; i < json_object_array_length(list); i++)
        TRY(read_component(builder, section, json_object_array_get_idx(list, i)));
    return GANDER_OK;
}

/* Normalisers and pre-tokenizers */

static gander_status read_normal_form(Builder *builder, const Section *section,
                                      const json_object *json)
{
    NormalForm form = member_is(json, "type", "NFC")    ? FORM_NFC
                      : member_is(json, "type", "NFD")  ? FORM_NFD
                      : member_is(json, "type", "NFKC") ? FORM_NFKC
                                                        : FORM_NFKD;
    return steps_add(section->steps, (Step){.kind = STEP_NORMALIZE, .form = form}, builder->err);
}

static gander_status read_prepend(Builder *builder, const Section *section, const json_object *json)
{
    Step step = {.kind = STEP_PREFIX, .text = member_text(json, "prepend")};
    return steps_add(section->steps, step, builder->err);
}

static gander_status add_with_pattern(Builder *builder, const Section *section,
                                      const json_object *json, Step step)
{
    const json_object *pattern = json_member(json, "pattern");
    step.is_literal = json_member(pattern, "String") != NULL;
    step.source = member_text(pattern, step.is_literal ? "String" : "Regex");
    if (step.source.length == 0)
        return FAIL_MISWRITTEN(builder->err, "a %s has no pattern", section->key);
    return steps_add(section->steps, step, builder->err);
}

static gander_status read_precompiled(Builder *builder, const Section *section,
                                      const json_object *json)
{
    if (!builder->tokenizer->unigram.is_used)
        return FAIL_UNSUPPORTED(builder->err, "the normalizer Precompiled, except for Unigram,");
    builder->scratch.length = 0;
    if (!base64_read(member_text(json, "precompiled_charsmap"), &builder->scratch))
        return FAIL_MISWRITTEN(builder->err, "precompiled_charsmap is not base64");
    TRY(text_buffer_status(&builder->scratch, builder->err));
    return steps_add_map(section->steps, text_buffer_view(&builder->scratch), builder->err);
}

/* Converters have spelled SentencePiece's remove_extra_whitespaces in several ways, each of which
 * leaves some spaces that the model never saw in training. So for Unigram these components only
 * note it, and the Metaspace that follows does what SentencePiece does. */
static gander_status defer_squeeze(Builder *builder, const Section *section,
                                   const json_object *json)
{
    if (!builder->tokenizer->unigram.is_used)
        return FAIL_UNSUPPORTED(builder->err, "the %s %s", section->key,
                                json_member_string(json, "type"));
    builder->squeeze_is_due = true;
    return GANDER_OK;
}

static gander_status read_replace(Builder *builder, const Section *section, const json_object *json)
{
    if (builder->tokenizer->unigram.is_used &&
        member_is(json_member(json, "pattern"), "Regex", " {2,}") &&
        (member_is(json, "content", " ") || member_is(json, "content", SPACE_MARK)))
        return defer_squeeze(builder, section, json);
    Step step = {.kind = STEP_REPLACE, .text = member_text(json, "content")};
    return add_with_pattern(builder, section, json, step);
}

static gander_status read_behavior(Builder *builder, const json_object *json, Step *step)
{
    static const char *const names[] = {[SPLIT_ISOLATED] = "Isolated",
                                        [SPLIT_CONTIGUOUS] = "Contiguous",
                                        [SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [SPLIT_WITH_NEXT] = "MergedWithNext",
                                        [SPLIT_REMOVED] = "Removed"};
    Text name = json_member(json, "behavior") ? member_text(json, "behavior") : text_of(names[0]);
    size_t found = 0;
    while (found < COUNT_OF(names) && !text_equals(name, text_of(names[found])))
        found++;
    /* "invert" swaps matches and gaps, which changes nothing when both are kept apart. */
    bool inverts = json_member_bool(json, "invert", false) && found != SPLIT_ISOLATED;
    if (found == COUNT_OF(names) || (inverts && found != SPLIT_REMOVED))
        return FAIL_UNSUPPORTED(builder->err, "Split with the behavior \"%.*s\"%s",
                                TEXT_SHOWN(name), inverts ? ", inverted" : "");
    step->behavior = inverts ? SPLIT_ONLY_MATCHES : (SplitBehavior)found;
    return GANDER_OK;
}

static Step split_step(const Builder *builder, const char *source)
{
    return (Step){.kind = STEP_SPLIT,
                  .source = text_of(source),
                  .on_byte_level = builder->tokenizer->bpe.starts_from_bytes};
}

static gander_status read_split(Builder *builder, const Section *section, const json_object *json)
{
    Step step = split_step(builder, "");
    TRY(read_behavior(builder, json, &step));
    return add_with_pattern(builder, section, json, step);
}

static gander_status read_punctuation(Builder *builder, const Section *section,
                                      const json_object *json)
{
    Step step = split_step(builder, "[\\p{P}!-/:-@\\[-`{-~]");
    TRY(read_behavior(builder, json, &step));
    return steps_add(section->steps, step, builder->err);
}

static gander_status read_digits(Builder *builder, const Section *section, const json_object *json)
{
    bool one_by_one = json_member_bool(json, "individual_digits", false);
    return steps_add(section->steps, split_step(builder, one_by_one ? "\\p{N}" : "\\p{N}+"),
                     builder->err);
}

static gander_status read_byte_level(Builder *builder, const Section *section,
                                     const json_object *json)
{
    builder->tokenizer->bpe.starts_from_bytes = true;
    if (json_member_bool(json, "add_prefix_space", true))
        TRY(steps_add_leading_space(section->steps, builder->err));
    if (json_member_bool(json, "use_regex", true))
        TRY(steps_add_split(section->steps, GPT2_WORDS, builder->err));
    return GANDER_OK;
}

static gander_status read_metaspace_prefix(Builder *builder, const json_object *json,
                                           SpacePrefix *out)
{
    if (!member_is(json, "replacement", SPACE_MARK))
        return FAIL_UNSUPPORTED(builder->err, "Metaspace with the replacement \"%.*s\"",
                                TEXT_SHOWN(member_text(json, "replacement")));
    const char *scheme = json_member_string(json, "prepend_scheme");
    if (!json_member_bool(json, "add_prefix_space", true)) /* The older spelling. */
        scheme = "never";
    return builder_read_prefix(builder, scheme ? scheme : "always", out);
}

static gander_status read_metaspace(Builder *builder, const Section *section,
                                    const json_object *json)
{
    SpaceRules rules = {.unless_present = !builder->squeeze_is_due,
                        .squeeze = builder->squeeze_is_due};
    builder->squeeze_is_due = false;
    TRY(read_metaspace_prefix(builder, json, &rules.prefix));
    TRY(builder_add_space_steps(builder, section->steps, rules));
    if (!rules.squeeze && json_member_bool(json, "split", true))
        TRY(steps_add_split(section->steps, SPACE_MARK "[^" SPACE_MARK "]*", builder->err));
    return GANDER_OK;
}

/* Post-processors */

static gander_status read_template(Builder *builder, const Section *section,
                                   const json_object *json)
{
    const json_object *items = json_member_of_type(json, "single", json_type_array);
    IdList *frame = &builder->tokenizer->before;
    if (!items)
        return FAIL_MISWRITTEN(builder->err, "the %s has no template for a single text",
                               section->key);
    for (size_t i = 0; i < json_object_array_length(items); i++) {
        const json_object *item = json_object_array_get_idx(items, i);
        if (json_member(item, "Sequence")) { /* The text itself. */
            frame = &builder->tokenizer->after;
            continue;
        }
        const char *name = member_text(json_member(item, "SpecialToken"), "id").bytes;
        const json_object *token = json_member(json_member(json, "special_tokens"), name);
        const json_object *ids = json_member_of_type(token, "ids", json_type_array);
        if (!ids)
            return FAIL_MISWRITTEN(builder->err, "the %s has no ids for \"%s\"", section->key,
                                   name);
        for (size_t at = 0; at < json_object_array_length(ids); at++) {
            int64_t id = json_id(json_object_array_get_idx(ids, at));
            TRY(builder_list_id(builder, frame, id >= 0 && id < MAX_TOKENS ? (int32_t)id : -1));
        }
    }
    return GANDER_OK;
}

/* Decoders. Each token's text is worked out as it is loaded, so these only check that the file
 * asks for the same, and learn whether the first space goes. */

static gander_status read_metaspace_decoder(Builder *builder, const Section *section,
                                            const json_object *json)
{
    (void)section;
    SpacePrefix prefix;
    TRY(read_metaspace_prefix(builder, json, &prefix));
    builder->tokenizer->strips_space = prefix != PREFIX_NEVER;
    return GANDER_OK;
}

static gander_status read_replace_decoder(Builder *builder, const Section *section,
                                          const json_object *json)
{
    if (!member_is(json_member(json, "pattern"), "String", SPACE_MARK) ||
        !member_is(json, "content", " "))
        return FAIL_UNSUPPORTED(
            builder->err, "the %s Replace, except of " SPACE_MARK " by a space,", section->key);
    return GANDER_OK;
}

static gander_status read_strip_decoder(Builder *builder, const Section *section,
                                        const json_object *json)
{
    int64_t leading = json_id(json_member(json, "start"));
    if (!member_is(json, "content", " ") || leading > 1 || json_id(json_member(json, "stop")) > 0)
        return FAIL_UNSUPPORTED(builder->err, "the %s Strip, except of one leading space,",
                                section->key);
    builder->tokenizer->strips_space = leading == 1;
    return GANDER_OK;
}

static const Component normalizers[] = {
    {"Sequence", read_sequence}, {"NFC", read_normal_form},
    {"NFD", read_normal_form},   {"NFKC", read_normal_form},
    {"NFKD", read_normal_form},  {"Prepend", read_prepend},
    {"Replace", read_replace},   {"Precompiled", read_precompiled},
    {"Strip", defer_squeeze},    {NULL},
};

static const Component pre_tokenizers[] = {
    {"Sequence", read_sequence},        {"Split", read_split, true},
    {"Digits", read_digits, true},      {"Punctuation", read_punctuation, true},
    {"ByteLevel", read_byte_level},     {"Metaspace", read_metaspace},
    {"WhitespaceSplit", defer_squeeze}, {NULL},
};

static const Component post_processors[] = {
    {"Sequence", read_sequence},
    {"TemplateProcessing", read_template},
    {"ByteLevel"},
    {NULL},
};

static const Component decoders[] = {
    {"Sequence", read_sequence},
    {"Metaspace", read_metaspace_decoder},
    {"Replace", read_replace_decoder},
    {"Strip", read_strip_decoder},
    {"ByteLevel"},
    {"ByteFallback"},
    {"Fuse"},
    {NULL},
};

/* The parts of tokenizer.json that surround its model. */
static gander_status read_json_pipeline(Builder *builder, const json_object *root)
{
    const Section sections[] = {
        {"normalizer", "normalizers", normalizers, &builder->tokenizer->normalizer},
        {"pre_tokenizer", "pretokenizers", pre_tokenizers, &builder->tokenizer->pre_tokenizer},
        {"post_processor", "processors", post_processors},
        {"decoder", "decoders", decoders},
    };
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        const json_object *json = json_member(root, sections[i].key);
        if (json)
            TRY(read_component(builder, &sections[i], json));
    }
    if (builder->squeeze_is_due)
        return FAIL_UNSUPPORTED(builder->err, "Unigram without the Metaspace pre_tokenizer");
    return GANDER_OK;
}

/* ---- The model and the added tokens ---- */

/* WordPiece takes the longest match. Without a mark on the later parts of a word, that is World. */
static bool is_world(const json_object *model)
{
    const char *type = json_member_string(model, "type");
    const char *mark = json_member_string(model, "continuing_subword_prefix");
    return type && strcmp(type, "WordPiece") == 0 && mark && !*mark;
}

/* Early files leave the type to be told from the other members. */
static const char *model_type(const json_object *model)
{
    const char *type = json_member_string(model, "type");
    return type                                                   ? type
           : json_member(model, "merges")                         ? "BPE"
           : json_member_of_type(model, "vocab", json_type_array) ? "Unigram"
                                                                  : "WordPiece";
}

static gander_status check_bpe(const json_object *model, gander_error *err)
{
    static const char *const marks[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = model_type(model);
    if (strcmp(type, "BPE") != 0)
        return FAIL_UNSUPPORTED(err, "the %s model", type);
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (json_text(json_member(model, marks[i])).length)
            return FAIL_UNSUPPORTED(err, "BPE with %s", marks[i]);
    if (json_object_get_double(json_member(model, "dropout")) != 0)
        return FAIL_UNSUPPORTED(err, "BPE with dropout");
    return GANDER_OK;
}

gander_status read_json_vocabulary(Builder *builder, json_object *vocabulary, bool has_byte_pieces)
{
    const TokenizerKind kind = builder->tokenizer->kind;
    json_object_iter entry;
    json_object_object_foreachC(vocabulary, entry)
    {
        Text spelling = text_of(entry.key);
        int64_t id = json_id(entry.val);
        if (kind == TOKENIZER_WORLD && (id == 0 || spelling_is_padding(spelling, id)))
            continue;
        TRY(builder_add_spelled(builder, id, spelling));
        if (has_byte_pieces && spelling_read_byte_piece(spelling) >= 0)
            TRY(builder_make_byte(builder, id, spelling));
    }
    return GANDER_OK;
}

static gander_status read_bpe(Builder *builder, const json_object *model)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    tokenizer->bpe.ignore_merges = json_member_bool(model, "ignore_merges", false);
    tokenizer->bpe.fuse_unknown = json_member_bool(model, "fuse_unk", false);
    TRY(vocabulary_index(&tokenizer->vocabulary, builder->err));
    tokenizer->bpe.unknown =
        vocabulary_find(&tokenizer->vocabulary, json_text(json_member(model, "unk_token")));

    const json_object *merges = json_member_of_type(model, "merges", json_type_array);
    if (!merges)
        return FAIL_MISWRITTEN(builder->err, "model.merges is missing, or is not a list");
    for (size_t i = 0; i < json_object_array_length(merges); i++) {
        json_object *merge = json_object_array_get_idx(merges, i);
        if (json_object_is_type(merge, json_type_array) && json_object_array_length(merge) == 2)
            TRY(builder_add_merge(builder, json_text(json_object_array_get_idx(merge, 0)),
                                  json_text(json_object_array_get_idx(merge, 1))));
        else
            TRY(builder_add_merge_line(builder, json_text(merge)));
    }
    return GANDER_OK;
}

static gander_status read_unigram(Builder *builder, const json_object *model)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const json_object *pieces = json_member_of_type(model, "vocab", json_type_array);
    bool has_bytes = json_member_bool(model, "byte_fallback", false);
    if (tokenizer->kind != TOKENIZER_SENTENCEPIECE)
        return FAIL_UNSUPPORTED(builder->err, "Unigram with ByteLevel");
    if (!pieces)
        return FAIL_MISWRITTEN(builder->err, "Unigram's model.vocab is missing, or is not a list");
    for (size_t id = 0; id < json_object_array_length(pieces); id++) {
        const json_object *pair = json_object_array_get_idx(pieces, id);
        if (!json_object_is_type(pair, json_type_array) || json_object_array_length(pair) != 2)
            return FAIL_MISWRITTEN(builder->err, "piece %zu is not a text and a score", id);
        double score = json_object_get_double(json_object_array_get_idx(pair, 1));
        Text spelling = json_text(json_object_array_get_idx(pair, 0));
        bool is_byte = has_bytes && spelling_read_byte_piece(spelling) >= 0;
        TRY(builder_add_piece(builder, (int64_t)id, spelling, is_byte ? PIECE_BYTE : PIECE_NORMAL,
                              fabs(score) <= FLT_MAX ? (float)score : NAN));
    }
    int64_t unknown = json_id(json_member(model, "unk_id"));
    tokenizer->bpe.unknown = unknown >= 0 && unknown < MAX_TOKENS ? (int32_t)unknown : -1;
    tokenizer->bpe.by_score = true;
    return vocabulary_index(&tokenizer->vocabulary, builder->err);
}

static gander_status read_spellings(Builder *builder, const json_object *model)
{
    json_object *vocabulary = json_member_of_type(model, "vocab", json_type_object);
    if (!vocabulary)
        return FAIL_MISWRITTEN(builder->err, "model.vocab is missing, or is not an object");
    TRY(read_json_vocabulary(builder, vocabulary,
                             !builder->tokenizer->bpe.starts_from_bytes &&
                                 json_member_bool(model, "byte_fallback", false)));
    return is_world(model) ? GANDER_OK : read_bpe(builder, model);
}

gander_status read_json_added_token(Builder *builder, const json_object *entry, int64_t id,
                                    bool is_normalized)
{
    Text content = json_text(json_member(entry, "content"));
    AddedToken token = {
        .id = id,
        .special = json_member_bool(entry, "special", false),
        .lstrip = json_member_bool(entry, "lstrip", false),
        .rstrip = json_member_bool(entry, "rstrip", false),
        .single_word = json_member_bool(entry, "single_word", false),
    };
    if (content.length == 0)
        return FAIL_MISWRITTEN(builder->err, "an added token has no content");
    return builder_add_added_token(builder, content, token, is_normalized);
}

static gander_status read_added_tokens(Builder *builder, const json_object *root)
{
    const json_object *list = json_member_of_type(root, "added_tokens", json_type_array);
    for (size_t i = 0; list && i < json_object_array_length(list); i++) {
        const json_object *entry = json_object_array_get_idx(list, i);
        int64_t id = json_id(json_member(entry, "id"));
        bool is_special = json_member_bool(entry, "special", false);
        if (!builder_is_filler(builder, json_text(json_member(entry, "content")), id))
            TRY(read_json_added_token(builder, entry, id,
                                      json_member_bool(entry, "normalized", !is_special)));
    }
    return GANDER_OK;
}

static gander_status check_frame(const Builder *builder, const IdList *frame)
{
    for (size_t i = 0; i < frame->count; i++)
        if (tokenizer_is_padding(builder->tokenizer, frame->ids[i]))
            return FAIL_MISWRITTEN(builder->err, "the post_processor adds id %d, which is no token",
                                   frame->ids[i]);
    return GANDER_OK;
}

gander_status read_tokenizer_json(Builder *builder, const json_object *root)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const json_object *model = json_member_of_type(root, "model", json_type_object);
    if (!model)
        return FAIL(builder->err, GANDER_ERROR_FORMAT,
                    "this JSON has no \"model\", so it is no tokenizer; name tokenizer.json");
    tokenizer->unigram.is_used = strcmp(model_type(model), "Unigram") == 0;
    if (!is_world(model) && !tokenizer->unigram.is_used)
        TRY(check_bpe(model, builder->err));

    TRY(read_json_pipeline(builder, root)); /* Which tells how the vocabulary is spelled. */
    bool is_byte_level = tokenizer->bpe.starts_from_bytes;
    tokenizer->kind = is_byte_level ? TOKENIZER_BYTE_LEVEL : TOKENIZER_SENTENCEPIECE;
    if (is_world(model) && !is_byte_level)
        return FAIL_UNSUPPORTED(builder->err, "WordPiece without the ByteLevel pre_tokenizer");
    if (is_world(model))
        TRY(builder_start_world(builder));

    TRY((tokenizer->unigram.is_used ? read_unigram : read_spellings)(builder, model));
    TRY(read_added_tokens(builder, root));
    TRY(check_frame(builder, &tokenizer->before));
    return check_frame(builder, &tokenizer->after);
}
