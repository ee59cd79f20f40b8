/* Building a tokenizer from its files: one reader for each form, and what the readers share.
 * Their messages do not name the file; the caller adds that. */
#ifndef TEXT_READ_BUILDER_H
#define TEXT_READ_BUILDER_H

#include "base/json.h"
#include "text/spelling.h"
#include "text/tokenizer_parts.h"

enum { PRESET_NAMES = 10, PRESET_SPLITS = 6 };

/* GGUF does not store how a byte-level tokenizer finds words. It stores a name for that, in
 * tokenizer.ggml.pre, and a preset says what the name means. Each list ends at its first NULL, or
 * when it is full. */
typedef struct SplitPreset {
    const char *names[PRESET_NAMES];   /* The first is written. */
    const char *splits[PRESET_SPLITS]; /* Each cuts up the pieces that the one before left. */
    bool nfc, add_bos;                 /* Where the file does not say. */
    bool ignore_merges;
} SplitPreset;

/* NULL after the last. */
const SplitPreset *split_preset_at(size_t index);

/* NULL for an unknown name. */
const SplitPreset *split_preset_find(const char *name);

/* Appends the preset's pre-tokenizer. */
gander_status split_preset_add_steps(const SplitPreset *preset, bool leading_space, Steps *steps,
                                     gander_error *err);

/* What the files say about a token at one end of every text. */
typedef enum Framing { FRAMING_AS_IS, FRAMING_ADD, FRAMING_OMIT } Framing;

/* Which pieces of a text SentencePiece begins with a space. */
typedef enum SpacePrefix { PREFIX_ALWAYS, PREFIX_FIRST, PREFIX_NEVER } SpacePrefix;

/* The JSON files beside a tokenizer's own, each NULL where it is absent. */
typedef struct Sidecars {
    json_object *tokenizer_config, *special_tokens, *added_tokens, *generation_config, *config;
} Sidecars;

typedef struct Builder {
    gander_tokenizer *tokenizer;
    Framing add_bos, add_eos;
    bool squeeze_is_due; /* In tokenizer.json: see defer_squeeze(). */
    Sidecars sidecars;   /* Files that hold only a vocabulary leave the rest to these. */
    const char *folder;  /* Where the tokenizer's file is. */
    Arena paths;
    TextBuffer scratch;
    gander_error *err;
} Builder;

/* The path of a file in the builder's folder, or NULL when out of memory. */
static inline const char *builder_path(Builder *builder, const char *name)
{
    return path_in(&builder->paths, builder->folder, name);
}

gander_status read_world_file(Builder *builder, Text file);
gander_status read_sentencepiece_file(Builder *builder, Text file);
gander_status read_tiktoken_file(Builder *builder, Text file, const char *path);
gander_status read_tekken_json(Builder *builder, const json_object *root);
gander_status read_vocab_and_merges(Builder *builder, json_object *vocab, Text merges);
gander_status read_tokenizer_json(Builder *builder, const json_object *root);
gander_status read_gguf_tokenizer(Builder *builder, const Checkpoint *gguf);

/* Whether a file's first line is a token in base64 and its rank. */
bool is_tiktoken(Text file);

/* An object from spellings to ids, as in tokenizer.json and vocab.json. */
gander_status read_json_vocabulary(Builder *builder, json_object *vocabulary, bool has_byte_pieces);

/* One entry of a list of added tokens. */
gander_status read_json_added_token(Builder *builder, const json_object *entry, int64_t id,
                                    bool is_normalized);

/* The whole number that `value` holds, or -1. */
static inline int64_t json_id(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
}

/* Makes the tokenizer a World one, with its id 0. */
gander_status builder_start_world(Builder *builder);

void builder_start_byte_level(Builder *builder);

/* Has a byte-level tokenizer merge as tiktoken does: first the pair that makes the lowest id. Call
 * it once the tokens are in. */
void builder_merge_by_id(Builder *builder);

/* Gives a byte-level tokenizer the normaliser and pre-tokenizer of the preset of this name. */
gander_status builder_use_preset(Builder *builder, const char *name, bool leading_space);

/* Adds a token of the vocabulary, as tokenizer.json spells it for this kind of tokenizer. */
gander_status builder_add_spelled(Builder *builder, int64_t id, Text spelling);

/* Lets a piece such as "<0x0A>" stand in for its byte. */
gander_status builder_make_byte(Builder *builder, int64_t id, Text spelling);

/* Adds a token that is looked for whole: in the text as given, or else as normalised. */
gander_status builder_add_added_token(Builder *builder, Text content, AddedToken token,
                                      bool is_normalized);

/* Whether an added token only fills one of World's padding rows, and so must be ignored. */
bool builder_is_filler(const Builder *builder, Text content, int64_t id);

/* Appends a merge: from its spelled halves, or from a line that has a space between them. */
gander_status builder_add_merge(Builder *builder, Text left, Text right);
gander_status builder_add_merge_line(Builder *builder, Text line);

/* The types of token, as SentencePiece and GGUF both number them. */
typedef enum PieceType {
    PIECE_NORMAL = 1,
    PIECE_UNKNOWN,
    PIECE_CONTROL,
    PIECE_USER_DEFINED,
    PIECE_UNUSED,
    PIECE_BYTE,
} PieceType;

/* Adds a token of any type. */
gander_status builder_add_piece(Builder *builder, int64_t id, Text spelling, int64_t type,
                                float score);

typedef struct SpaceRules {
    SpacePrefix prefix;
    bool unless_present; /* A piece that begins with a space gets no second one. */
    bool squeeze;        /* Runs of spaces become one, and those at either end go. */
} SpaceRules;

/* Appends the steps by which SentencePiece turns spaces into marks. */
gander_status builder_add_space_steps(Builder *builder, Steps *steps, SpaceRules rules);

/* Reads "always", "first" or "never". */
gander_status builder_read_prefix(Builder *builder, const char *scheme, SpacePrefix *out);

/* Appends to the ids that end a text, or to those put before or after every text. */
gander_status builder_list_id(Builder *builder, IdList *list, int32_t id);

/* The id of the token that is spelled so, or -1. */
int32_t builder_find(const Builder *builder, Text spelling);

/* These ignore an id that has no token, as published configs often name one. The EOS is always an
 * end token, and the first end token becomes the EOS if there is none yet. */
void builder_set_bos(Builder *builder, int64_t id);
gander_status builder_set_eos(Builder *builder, int64_t id);
gander_status builder_add_end(Builder *builder, int64_t id);

/* Whether an id is one of the special tokens that usually end a text, such as </s>. */
bool is_usual_end(const Vocabulary *vocabulary, int32_t id);

/* Makes those end tokens, for files that may not list theirs. */
gander_status builder_add_usual_ends(Builder *builder);

/* Checks and completes the tokenizer, once all its files are read. */
gander_status builder_finish(Builder *builder);

/* Reads the sidecars in the builder's folder. Even after a failure, call sidecars_close(). */
gander_status sidecars_open(Builder *builder);
void sidecars_close(Sidecars *sidecars);
SpacePrefix sidecars_space_prefix(const Sidecars *sidecars);

/* The class of transformers that would read the vocabulary, and the model's type; or "". */
const char *sidecars_class(const Sidecars *sidecars);
const char *sidecars_model_type(const Sidecars *sidecars);

/* Takes more added tokens, the BOS and the end tokens from the builder's sidecars. */
gander_status read_sidecars(Builder *builder);

/* These take the chat template and the named tokens, once the rest has been read. */
gander_status read_chat_sidecars(Builder *builder);
gander_status read_gguf_chat(Builder *builder, const Checkpoint *gguf);

/* Empty if the setting is NULL or no string. */
static inline Text setting_text(const Setting *s)
{
    return s && s->kind == SETTING_STRING ? (Text){s->string, s->length} : text_of("");
}

#endif
