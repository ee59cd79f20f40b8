/* tokenizer.json: its model and its added tokens. */
#include "text/read/builder.h"

/* WordPiece takes the longest match. Without a mark on the later parts of a word, that is World. */
static bool is_world(const json_object *model)
{
    const char *type = json_member_string(model, "type");
    const char *mark = json_member_string(model, "continuing_subword_prefix");
    return type && strcmp(type, "WordPiece") == 0 && mark && !*mark;
}

static gander_status check_bpe(const json_object *model, gander_error *err)
{
    static const char *const marks[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = json_member_string(model, "type");
    if (!type) /* Early files leave it to be told from the other members. */
        type = json_member(model, "merges")                           ? "BPE"
               : json_member_of_type(model, "vocab", json_type_array) ? "Unigram"
                                                                      : "WordPiece";
    if (strcmp(type, "BPE") != 0)
        return FAIL_LACKING(err, "the %s model", type);
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (json_text(json_member(model, marks[i])).length)
            return FAIL_LACKING(err, "BPE with %s", marks[i]);
    if (json_object_get_double(json_member(model, "dropout")) != 0)
        return FAIL_LACKING(err, "BPE with dropout");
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
    return builder_add_whole(builder, content, token, is_normalized);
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
    if (!is_world(model))
        TRY(check_bpe(model, builder->err));

    TRY(read_json_pipeline(builder, root)); /* Which tells how the vocabulary is spelled. */
    bool is_byte_level = tokenizer->bpe.starts_from_bytes;
    tokenizer->kind = is_byte_level ? TOKENIZER_BYTE_LEVEL : TOKENIZER_SENTENCEPIECE;
    if (is_world(model) && !is_byte_level)
        return FAIL_LACKING(builder->err, "WordPiece without the ByteLevel pre_tokenizer");
    if (is_world(model))
        TRY(builder_start_world(builder));

    json_object *vocabulary = json_member_of_type(model, "vocab", json_type_object);
    if (!vocabulary)
        return FAIL_MISWRITTEN(builder->err, "model.vocab is missing, or is not an object");
    TRY(read_json_vocabulary(builder, vocabulary,
                             !is_byte_level && json_member_bool(model, "byte_fallback", false)));
    if (!is_world(model))
        TRY(read_bpe(builder, model));
    TRY(read_added_tokens(builder, root));
    TRY(check_frame(builder, &tokenizer->before));
    return check_frame(builder, &tokenizer->after);
}
