/* What the rest of the library asks of a tokenizer, beyond gander/tokenizer.h. */
#ifndef TEXT_TOKENIZER_H
#define TEXT_TOKENIZER_H

#include "format/checkpoint.h"
#include "gander/tokenizer.h"
#include "text/stage.h"

enum { NAMED_BOS, NAMED_EOS, NAMED_UNKNOWN, NAMED_PADDING, NAMED_SEPARATOR, N_NAMED_TOKENS };

/* "bos_token" and its like, as templates and tokenizer_config.json call them. */
extern const char *const named_token_keys[N_NAMED_TOKENS];

/* What a tokenizer's files say about chat, which src/chat interprets. A Text that the files lack
 * has NULL bytes. */
typedef struct ChatSettings {
    Text source, tool_source; /* Jinja. Some models have a second template, for use with tools. */
    Text named_tokens[N_NAMED_TOKENS];
    Arena arena;
} ChatSettings;

/* Reads a file of Jinja or, if its name ends in .json, of JSON. */
gander_status chat_settings_read_file(ChatSettings *chat, const char *path, gander_error *err);

/* Finds the tokenizer inside a checkpoint or beside it. With `use_hub`, a bare RWKV file whose
 * vocabulary has a known size takes it from the hub. GANDER_ERROR_NOT_FOUND means that there is
 * none. */
gander_status tokenizer_for_checkpoint(const Checkpoint *checkpoint, bool use_hub,
                                       const gander_progress *progress, gander_tokenizer **out,
                                       gander_error *err);

/* Appends the ids of a rendered chat template. `own` has a byte for each of the text's, which is 0
 * where a message supplied it; no such byte becomes part of a token that shapes a conversation. */
gander_status tokenizer_encode_chat(const gander_tokenizer *tokenizer, Text text,
                                    const uint8_t *own, IdList *out, gander_error *err);

/* Writes the tokenizer as GGUF's keys. Pads the vocabulary to a model's `rows`. Refuses, by name,
 * what GGUF cannot express. */
struct GgufHeader;
gander_status write_gguf_tokenizer(struct GgufHeader *header, const gander_tokenizer *tokenizer,
                                   size_t rows, gander_error *err);

const ChatSettings *tokenizer_chat_settings(const gander_tokenizer *tokenizer);
bool tokenizer_is_world(const gander_tokenizer *tokenizer);

/* Whether `token` ends a generated text, by any of the model's files. */
bool tokenizer_is_end(const gander_tokenizer *tokenizer, int32_t token);

/* Whether `token` only fills a row of the model, and must never be sampled. */
bool tokenizer_is_padding(const gander_tokenizer *tokenizer, int32_t token);

/* Whether `token` is found whole before a text is split, and so never merges with its neighbours.
 * The special ones among these decode to nothing. */
bool tokenizer_is_added(const gander_tokenizer *tokenizer, int32_t token);
bool tokenizer_is_special(const gander_tokenizer *tokenizer, int32_t token);

/* Has the effect of `at_start`, for a decoder that was made before that was known. */
void decoder_begin_text(gander_decoder *decoder);

/* Whether the tokens so far end inside a character. */
bool decoder_is_waiting(const gander_decoder *decoder);

/* The most bytes that one call of gander_decoder_push() or _flush() returns. */
size_t tokenizer_longest_text(const gander_tokenizer *tokenizer);

#endif
