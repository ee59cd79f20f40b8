#include "text/read/builder.h"

#include <inttypes.h>

/* World's id 0 is not in its vocabulary file, and each packager has named it differently. */
static const char *const world_end_spellings[] = {"<|rwkv_tokenizer_end_of_text|>",
                                                  "<|endoftext|>"};

static TextBuffer *cleared_scratch(Builder *builder)
{
    builder->scratch.length = 0;
    return &builder->scratch;
}

gander_status builder_start_world(Builder *builder)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    const AddedToken end = {.id = 0, .special = true, .template_only = true};
    tokenizer->kind = TOKENIZER_WORLD;
    tokenizer->bos = tokenizer->eos = 0;
    for (size_t i = 0; i < COUNT_OF(world_end_spellings); i++)
        TRY(added_tokens_add(&tokenizer->added, text_of(world_end_spellings[i]), end,
                             builder->err));
    TRY(id_list_append(&tokenizer->ends, 0, builder->err));
    return vocabulary_set(&tokenizer->vocabulary, 0, TOKEN_SPECIAL, text_of(world_end_spellings[0]),
                          builder->err);
}

void builder_start_byte_level(Builder *builder)
{
    builder->tokenizer->kind = TOKENIZER_BYTE_LEVEL;
    builder->tokenizer->bpe.starts_from_bytes = true;
}

void builder_merge_by_id(Builder *builder)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    tokenizer->bpe.by_score = tokenizer->bpe.ignore_merges = true;
    for (size_t id = 0; id < tokenizer->vocabulary.count; id++)
        tokenizer->vocabulary.tokens[id].score = -(float)id;
}

gander_status builder_use_preset(Builder *builder, const char *name, bool leading_space)
{
    const SplitPreset *preset = split_preset_find(name);
    if (preset->nfc)
        TRY(steps_add_nfc(&builder->tokenizer->normalizer, builder->err));
    return split_preset_add_steps(preset, leading_space, &builder->tokenizer->pre_tokenizer,
                                  builder->err);
}

gander_status builder_add_spelled(Builder *builder, int64_t id, Text spelling)
{
    Vocabulary *vocabulary = &builder->tokenizer->vocabulary;
    TextBuffer *bytes = cleared_scratch(builder);
    bool is_piece = builder->tokenizer->kind == TOKENIZER_SENTENCEPIECE;
    if (is_piece)
        spelling_read_piece(spelling, bytes);
    else if (!spelling_read_byte_level(spelling, bytes)) /* Then no word can make it. */
        return vocabulary_add(vocabulary, id, spelling, text_of(""), builder->err);
    TRY(text_buffer_status(bytes, builder->err));
    Text text = text_buffer_view(bytes);
    return vocabulary_add(vocabulary, id, text, is_piece ? spelling : text, builder->err);
}

gander_status builder_make_byte(Builder *builder, int64_t id, Text spelling)
{
    int byte = spelling_read_byte_piece(spelling);
    if (byte < 0)
        return FAIL_MISWRITTEN(builder->err, "the byte token \"%.*s\" is not like <0x0A>",
                               TEXT_SHOWN(spelling));
    const char text = (char)byte;
    builder->tokenizer->bpe.byte_ids[byte] = (int32_t)id;
    return vocabulary_set(&builder->tokenizer->vocabulary, id, TOKEN_NORMAL, (Text){&text, 1},
                          builder->err);
}

gander_status builder_add_added_token(Builder *builder, Text content, AddedToken token,
                                      bool is_normalized)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    TextBuffer *scratch = cleared_scratch(builder);
    if (tokenizer->kind == TOKENIZER_SENTENCEPIECE && !token.special)
        spelling_read_piece(content, scratch);
    else
        text_buffer_append(scratch, content);
    TRY(text_buffer_status(scratch, builder->err));
    /* Its text no longer tells U+2581 from a space. Converting needs that, so the key keeps it. */
    if (tokenizer->kind == TOKENIZER_SENTENCEPIECE &&
        !text_equals(content, text_buffer_view(scratch)) &&
        vocabulary_kind(&tokenizer->vocabulary, token.id) == TOKEN_PADDING)
        TRY(vocabulary_add(&tokenizer->vocabulary, token.id, content, content, builder->err));
    TRY(vocabulary_set(&tokenizer->vocabulary, token.id,
                       token.special ? TOKEN_SPECIAL : TOKEN_ADDED, text_buffer_view(scratch),
                       builder->err));
    if (!is_normalized)
        return added_tokens_add(&tokenizer->added, content, token, builder->err);
    TRY(tokenizer_normalize(tokenizer, content, cleared_scratch(builder), builder->err));
    return added_tokens_add(&tokenizer->added_normalized, text_buffer_view(scratch), token,
                            builder->err);
}

bool builder_is_filler(const Builder *builder, Text content, int64_t id)
{
    /* Many repositories declare a blank line as their EOS, so transformers appends it as id 65530.
     * The model has only ever seen it as id 261. */
    return builder->tokenizer->kind == TOKENIZER_WORLD &&
           (text_is(content, "\n\n") || spelling_is_padding(content, id));
}

static bool append_key(const Builder *builder, Text spelling, TextBuffer *out)
{
    if (builder->tokenizer->kind != TOKENIZER_SENTENCEPIECE)
        return spelling_read_byte_level(spelling, out);
    text_buffer_append(out, spelling);
    return true;
}

gander_status builder_add_merge(Builder *builder, Text left, Text right)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    TextBuffer *joined = cleared_scratch(builder);
    bool is_valid = append_key(builder, left, joined);
    size_t left_length = joined->length;
    is_valid = is_valid && append_key(builder, right, joined);
    TRY(text_buffer_status(joined, builder->err));
    if (is_valid)
        TRY(bpe_add_merge(&tokenizer->bpe, &tokenizer->vocabulary, text_buffer_view(joined),
                          left_length, &is_valid, builder->err));
    if (!is_valid)
        return FAIL_MISWRITTEN(
            builder->err,
            "the merge of \"%.*s\" and \"%.*s\" needs a token that the vocabulary "
            "lacks",
            TEXT_SHOWN(left), TEXT_SHOWN(right));
    return GANDER_OK;
}

gander_status builder_add_merge_line(Builder *builder, Text line)
{
    const char *space = memchr(line.bytes, ' ', line.length);
    if (!space)
        return FAIL_MISWRITTEN(builder->err, "the merge \"%.*s\" is not two tokens",
                               TEXT_SHOWN(line));
    size_t at = (size_t)(space - line.bytes);
    return builder_add_merge(builder, text_slice(line, 0, at), text_from(line, at + 1));
}

gander_status builder_add_piece(Builder *builder, int64_t id, Text spelling, int64_t type,
                                float score)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    TRY(builder_add_spelled(builder, id, spelling));
    tokenizer->vocabulary.tokens[id].score = score;
    AddedToken whole = {.id = id, .special = type != PIECE_USER_DEFINED};
    switch (type) {
    case PIECE_NORMAL:
        return GANDER_OK;
    case PIECE_BYTE:
        return builder_make_byte(builder, id, spelling);
    case PIECE_UNKNOWN:
        tokenizer->bpe.unknown = (int32_t)id;
        return builder_add_added_token(builder, spelling, whole, false);
    case PIECE_CONTROL:
        return builder_add_added_token(builder, spelling, whole, false);
    case PIECE_USER_DEFINED:
        /* SentencePiece's own user-defined tokens have score 0, and are already normalised. Tokens
         * that were added to the model later have another score. */
        if (!tokenizer->bpe.by_score || score != 0)
            return builder_add_added_token(builder, spelling, whole, false);
        tokenizer->vocabulary.tokens[id].kind = TOKEN_ADDED;
        return added_tokens_add(&tokenizer->added_normalized, spelling, whole, builder->err);
    default:
        return FAIL_UNSUPPORTED(builder->err, "type %" PRId64 " of the token \"%.*s\"", type,
                                TEXT_SHOWN(spelling));
    }
}

static gander_status add_replace(Builder *builder, Steps *steps, const char *source,
                                 const char *text)
{
    Step step = {.kind = STEP_REPLACE, .source = text_of(source), .text = text_of(text)};
    return steps_add(steps, step, builder->err);
}

gander_status builder_add_space_steps(Builder *builder, Steps *steps, SpaceRules rules)
{
    const Step prefix = {.kind = STEP_PREFIX,
                         .text = text_of(SPACE_MARK),
                         .first_only = rules.prefix == PREFIX_FIRST,
                         .unless_present = rules.unless_present};
    if (rules.squeeze)
        TRY(add_replace(builder, steps, "(?-m)^ +| (?= )", ""));
    TRY(add_replace(builder, steps, " ", SPACE_MARK));
    if (rules.prefix != PREFIX_NEVER)
        TRY(steps_add(steps, prefix, builder->err));
    if (rules.squeeze)
        TRY(add_replace(builder, steps, "(?-m)(?<!" SPACE_MARK ")" SPACE_MARK "++$", ""));
    return GANDER_OK;
}

gander_status builder_read_prefix(Builder *builder, const char *scheme, SpacePrefix *out)
{
    static const char *const names[] = {
        [PREFIX_ALWAYS] = "always", [PREFIX_FIRST] = "first", [PREFIX_NEVER] = "never"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(scheme, names[i]) == 0) {
            *out = (SpacePrefix)i;
            return GANDER_OK;
        }
    return FAIL_UNSUPPORTED(builder->err, "the prepend_scheme \"%s\"", scheme);
}

gander_status builder_list_id(Builder *builder, IdList *list, int32_t id)
{
    enum { MOST_IDS = 1024 };
    if (list->count == MOST_IDS)
        return FAIL_MISWRITTEN(builder->err, "more than %d tokens begin or end a text", MOST_IDS);
    return id_list_append(list, id, builder->err);
}

int32_t builder_find(const Builder *builder, Text spelling)
{
    const Vocabulary *vocabulary = &builder->tokenizer->vocabulary;
    for (int32_t id = 0; (size_t)id < vocabulary->count; id++)
        if (vocabulary_kind(vocabulary, id) >= TOKEN_ADDED &&
            text_equals(vocabulary_text(vocabulary, id), spelling))
            return id;
    return vocabulary_find(vocabulary, spelling);
}

/* World begins and ends with id 0, whatever its files say: many name 1 and 2, which are bytes, or
 * 261, a blank line, or 65530, which is padding. */
static bool may_frame(const gander_tokenizer *tokenizer, int64_t id)
{
    return tokenizer->kind != TOKENIZER_WORLD &&
           vocabulary_kind(&tokenizer->vocabulary, id) != TOKEN_PADDING;
}

void builder_set_bos(Builder *builder, int64_t id)
{
    if (may_frame(builder->tokenizer, id))
        builder->tokenizer->bos = (int32_t)id;
}

gander_status builder_set_eos(Builder *builder, int64_t id)
{
    if (may_frame(builder->tokenizer, id))
        builder->tokenizer->eos = (int32_t)id;
    return builder_add_end(builder, id);
}

gander_status builder_add_end(Builder *builder, int64_t id)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    if (!may_frame(tokenizer, id))
        return GANDER_OK;
    if (tokenizer->eos < 0)
        tokenizer->eos = (int32_t)id;
    if (tokenizer_is_end(tokenizer, (int32_t)id))
        return GANDER_OK;
    return builder_list_id(builder, &tokenizer->ends, (int32_t)id);
}

static const char *const usual_ends[] = {
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "[EOS]",
    "[EOT]",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|observation|>",
};

bool is_usual_end(const Vocabulary *vocabulary, int32_t id)
{
    for (size_t i = 0; vocabulary_kind(vocabulary, id) == TOKEN_SPECIAL && i < COUNT_OF(usual_ends);
         i++)
        if (text_equals(vocabulary_text(vocabulary, id), text_of(usual_ends[i])))
            return true;
    return false;
}

gander_status builder_add_usual_ends(Builder *builder)
{
    for (size_t i = 0; i < COUNT_OF(usual_ends); i++) {
        int32_t id = builder_find(builder, text_of(usual_ends[i]));
        if (is_usual_end(&builder->tokenizer->vocabulary, id))
            TRY(builder_add_end(builder, id));
    }
    return GANDER_OK;
}

static gander_status build_world_trie(gander_tokenizer *tokenizer, gander_error *err)
{
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    for (int32_t id = 0; (size_t)id < vocabulary->count; id++)
        if (vocabulary_kind(vocabulary, id) != TOKEN_SPECIAL)
            TRY(trie_insert(&tokenizer->world, vocabulary_key(vocabulary, id), id, err));
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++) {
        const char text = (char)byte;
        if (trie_longest(&tokenizer->world, (Text){&text, 1}).length == 0)
            return FAIL_MISWRITTEN(err, "the World vocabulary has no token for the byte 0x%02x",
                                   byte);
    }
    return GANDER_OK;
}

static gander_status apply_framing(IdList *frame, Framing framing, int32_t id, gander_error *err)
{
    if (framing == FRAMING_OMIT)
        frame->count = 0;
    if (framing == FRAMING_ADD && frame->count == 0 && id >= 0)
        return id_list_append(frame, id, err);
    return GANDER_OK;
}

gander_status builder_finish(Builder *builder)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    if (tokenizer->vocabulary.count == 0)
        return FAIL_MISWRITTEN(builder->err, "the vocabulary is empty");
    if (tokenizer->kind == TOKENIZER_WORLD)
        TRY(build_world_trie(tokenizer, builder->err));
    if (tokenizer->unigram.is_used)
        TRY(unigram_index(&tokenizer->unigram, &tokenizer->vocabulary, tokenizer->bpe.unknown,
                          tokenizer->bpe.byte_ids, builder->err));
    if (tokenizer->eos < 0)
        TRY(builder_add_usual_ends(builder));
    if (tokenizer->bos < 0 && tokenizer->before.count)
        tokenizer->bos = tokenizer->before.ids[0];
    TRY(apply_framing(&tokenizer->before, builder->add_bos, tokenizer->bos, builder->err));
    return apply_framing(&tokenizer->after, builder->add_eos, tokenizer->eos, builder->err);
}
