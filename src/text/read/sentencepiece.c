/* tokenizer.model: SentencePiece's ModelProto, in the wire format of protocol buffers. */
#include "text/read/builder.h"

#include <stdio.h>

/* The numbers of the fields that bear on encoding, in each message. */
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3, MODEL_DENORMALIZER = 5 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_TYPE = 3, TRAINER_SPACE_AS_SUFFIX = 24, TRAINER_BOS = 41, TRAINER_EOS = 42 };
enum { RULE_NAME = 1, RULE_CHARACTER_MAP = 2, RULE_PREFIX = 3, RULE_SQUEEZE = 4, RULE_MARKS = 5 };

typedef struct Field {
    uint64_t number;
    uint64_t value; /* Of a varint. */
    Text bytes;     /* Of any other field. */
} Field;

/* Seven bits to a byte, lowest first; the top bit says that more follow. */
static bool take_varint(Text *message, uint64_t *out)
{
    *out = 0;
    for (unsigned shift = 0; shift < 64 && message->length; shift += 7) {
        uint8_t byte = (uint8_t)message->bytes[0];
        *message = text_from(*message, 1);
        *out |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* False at the end of the message, or where it is broken. */
static bool take_field(Text *message, Field *out)
{
    enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
    uint64_t tag, length;
    if (!take_varint(message, &tag))
        return false;
    *out = (Field){.number = tag >> 3, .bytes = text_of("")};
    uint64_t wire_type = tag & 7;
    if (wire_type == VARINT)
        return take_varint(message, &out->value);
    if (wire_type == FIXED32 || wire_type == FIXED64)
        length = wire_type == FIXED32 ? 4 : 8;
    else if (wire_type != DELIMITED || !take_varint(message, &length))
        return false;
    if (length > message->length)
        return false;
    out->bytes = text_slice(*message, 0, length);
    *message = text_from(*message, length);
    return true;
}

static bool is_whole(Text message)
{
    for (Field field; message.length;)
        if (!take_field(&message, &field))
            return false;
    return true;
}

/* An absent field has no bytes, and the value `fallback`. */
static Field find_field(Text message, uint64_t number, uint64_t fallback)
{
    Field found = {number, fallback, text_of("")};
    for (Field field; take_field(&message, &field);)
        if (field.number == number)
            found = field;
    return found;
}

static gander_status read_piece(Builder *builder, Text piece, int64_t id)
{
    Text spelling = find_field(piece, PIECE_TEXT, 0).bytes;
    Text score_bytes = find_field(piece, PIECE_SCORE, 0).bytes;
    int64_t type = (int64_t)find_field(piece, PIECE_TYPE, PIECE_NORMAL).value;
    float score = 0;
    if (!is_whole(piece) || spelling.length == 0)
        return FAIL_DAMAGED(builder->err, "piece %d is broken", (int)id);
    if (score_bytes.length == sizeof score)
        memcpy(&score, score_bytes.bytes, sizeof score);
    if (type == PIECE_UNUSED)
        return FAIL_UNSUPPORTED(builder->err, "the UNUSED piece \"%.*s\"", TEXT_SHOWN(spelling));
    return builder_add_piece(builder, id, spelling, type, type == PIECE_USER_DEFINED ? 0 : score);
}

static gander_status read_model_type(Text trainer, bool *is_unigram, gander_error *err)
{
    enum { UNIGRAM = 1, BPE = 2 };
    uint64_t type = find_field(trainer, TRAINER_TYPE, UNIGRAM).value;
    *is_unigram = type == UNIGRAM;
    if (type != BPE && type != UNIGRAM)
        return FAIL_UNSUPPORTED(err, "SentencePiece's word or character model");
    if (find_field(trainer, TRAINER_SPACE_AS_SUFFIX, false).value)
        return FAIL_UNSUPPORTED(err, "treat_whitespace_as_suffix");
    return GANDER_OK;
}

static gander_status check_no_character_map(Text rule, gander_error *err)
{
    Text name = find_field(rule, RULE_NAME, 0).bytes;
    if (find_field(rule, RULE_CHARACTER_MAP, 0).bytes.length)
        return FAIL_UNSUPPORTED(err, "the normalisation rule \"%.*s\"", TEXT_SHOWN(name));
    return GANDER_OK;
}

static gander_status read_normalizer(Builder *builder, Text rule)
{
    if (!builder->tokenizer->unigram.is_used)
        TRY(check_no_character_map(rule, builder->err));
    TRY(steps_add_map(&builder->tokenizer->normalizer,
                      find_field(rule, RULE_CHARACTER_MAP, 0).bytes, builder->err));
    if (!find_field(rule, RULE_MARKS, true).value)
        return FAIL_UNSUPPORTED(builder->err, "escape_whitespaces = false");
    SpaceRules rules = {
        .prefix = find_field(rule, RULE_PREFIX, true).value
                      ? sidecars_space_prefix(&builder->sidecars)
                      : PREFIX_NEVER,
        .squeeze = find_field(rule, RULE_SQUEEZE, true).value != 0,
    };
    builder->tokenizer->strips_space = rules.prefix != PREFIX_NEVER;
    return builder_add_space_steps(builder, &builder->tokenizer->normalizer, rules);
}

/* T5's sentinels follow the pieces, from the last down to <extra_id_0>. Only a sidecar counts them.
 */
static gander_status add_sentinels(Builder *builder)
{
    enum { USUAL_COUNT = 100, MOST = 1 << 16 };
    const Sidecars *sidecars = &builder->sidecars;
    const json_object *stated = json_member(sidecars->tokenizer_config, "extra_ids");
    bool is_t5 = strcmp(sidecars_model_type(sidecars), "t5") == 0;
    int64_t count = stated ? json_id(stated) : is_t5 ? USUAL_COUNT : 0;
    if (count < 0 || count > MOST)
        return FAIL_MISWRITTEN(builder->err, "extra_ids is not a number from 0 to %d", MOST);
    if (builder_find(builder, text_of("<extra_id_0>")) >= 0)
        return GANDER_OK;
    while (count-- > 0) {
        char spelling[32];
        snprintf(spelling, sizeof spelling, "<extra_id_%d>", (int)count);
        AddedToken token = {(int64_t)builder->tokenizer->vocabulary.count, .special = true};
        TRY(builder_add_added_token(builder, text_of(spelling), token, false));
    }
    return GANDER_OK;
}

gander_status read_sentencepiece_file(Builder *builder, Text file)
{
    gander_tokenizer *tokenizer = builder->tokenizer;
    /* These two follow the pieces, so a file that is cut between fields lacks them. */
    Text trainer = find_field(file, MODEL_TRAINER, 0).bytes;
    Text normalizer = find_field(file, MODEL_NORMALIZER, 0).bytes;
    if (!is_whole(file) || !trainer.length || !is_whole(trainer) || !normalizer.length ||
        !is_whole(normalizer))
        return FAIL_DAMAGED(builder->err, "the SentencePiece model is cut short or broken");
    TRY(read_model_type(trainer, &tokenizer->unigram.is_used, builder->err));
    TRY(check_no_character_map(find_field(file, MODEL_DENORMALIZER, 0).bytes, builder->err));
    TRY(read_normalizer(builder, normalizer));

    tokenizer->kind = TOKENIZER_SENTENCEPIECE;
    tokenizer->bpe.by_score = tokenizer->bpe.fuse_unknown = true;
    int64_t id = 0;
    for (Field field; take_field(&file, &field);)
        if (field.number == MODEL_PIECE)
            TRY(read_piece(builder, field.bytes, id++));
    TRY(vocabulary_index(&tokenizer->vocabulary, builder->err));

    builder->add_bos = FRAMING_ADD;
    builder_set_bos(builder, (int64_t)find_field(trainer, TRAINER_BOS, 1).value);
    if (tokenizer->unigram.is_used && tokenizer->bos < 0) { /* As T5's is. */
        builder->add_bos = FRAMING_OMIT;
        builder->add_eos = FRAMING_ADD;
        TRY(add_sentinels(builder));
    }
    return builder_add_end(builder, (int64_t)find_field(trainer, TRAINER_EOS, 2).value);
}
