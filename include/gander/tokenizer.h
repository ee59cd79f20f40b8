/* Text to token ids and back. A tokenizer never changes, so threads may share one. */
#ifndef GANDER_TOKENIZER_H
#define GANDER_TOKENIZER_H

#include "gander/base.h"

typedef struct gander_tokenizer gander_tokenizer;
typedef struct gander_decoder gander_decoder; /* Turns a stream of ids into whole characters. */

enum {
    GANDER_ENCODE_NO_BOS = 1, /* Add none of the tokens that the tokenizer puts around a text. */
    GANDER_ENCODE_PLAIN_TEXT = 2, /* Text that spells a special token stays text. */
    /* The text is a chat template's own. There, and only there, RWKV World reads the names that
     * templates give its id 0, such as <|rwkv_tokenizer_end_of_text|>, as that id. */
    GANDER_ENCODE_TEMPLATE = 4,
};

/* Loads the tokenizer of a model (a hub name, folder or file), or a tokenizer file alone:
 * tokenizer.json, tokenizer.model or an RWKV World vocabulary. `progress` may be NULL. */
GANDER_API gander_status gander_tokenizer_load(const char *name, const gander_progress *progress,
                                               gander_tokenizer **out, gander_error *err);
GANDER_API void gander_tokenizer_free(gander_tokenizer *tokenizer);

/* "RWKV World", "byte-level BPE", "SentencePiece BPE" or "SentencePiece Unigram". */
GANDER_API const char *gander_tokenizer_kind(const gander_tokenizer *tokenizer);

/* One more than the highest id that has a text. A model may have more rows, as padding. */
GANDER_API size_t gander_tokenizer_size(const gander_tokenizer *tokenizer);

/* The ids that begin and end a text, or -1 where there is none. */
GANDER_API int32_t gander_tokenizer_bos(const gander_tokenizer *tokenizer);
GANDER_API int32_t gander_tokenizer_eos(const gander_tokenizer *tokenizer);

/* Returns what the tokenizer's files give for `key`, or NULL. The keys are "chat_template",
 * "bos_token", "eos_token", "unk_token", "pad_token" and "sep_token". The bytes belong to the
 * tokenizer and need not end in NUL. */
GANDER_API const char *gander_tokenizer_setting(const gander_tokenizer *tokenizer, const char *key,
                                                size_t *length);

/* Encodes `length` bytes, with `flags` from GANDER_ENCODE_*. The caller frees *tokens with
 * gander_free(). Bytes that are not UTF-8 are encoded as bytes, where the vocabulary allows. */
GANDER_API gander_status gander_encode(const gander_tokenizer *tokenizer, const char *text,
                                       size_t length, unsigned flags, int32_t **tokens,
                                       size_t *n_tokens, gander_error *err);

/* The bytes of one token, which may be part of a character; a special token gives its spelling.
 * They belong to the tokenizer and need not end in NUL. An id with no text has length 0. */
GANDER_API const char *gander_token_bytes(const gander_tokenizer *tokenizer, int32_t token,
                                          size_t *length);

/* The tokenizer must outlive the decoder. With `at_start`, the ids begin a text, so the space
 * that SentencePiece puts before a text is dropped. */
GANDER_API gander_status gander_decoder_create(const gander_tokenizer *tokenizer, bool at_start,
                                               gander_decoder **out, gander_error *err);
GANDER_API void gander_decoder_free(gander_decoder *decoder);

/* Returns the text that `token` completes: valid UTF-8 of *length bytes and a NUL, which lasts
 * until the next call. An unfinished character is held back, bytes that cannot be one become
 * U+FFFD, and special tokens give nothing. It never allocates. */
GANDER_API const char *gander_decoder_push(gander_decoder *decoder, int32_t token, size_t *length);

/* Returns U+FFFD if a character is still unfinished, and otherwise an empty text. */
GANDER_API const char *gander_decoder_flush(gander_decoder *decoder, size_t *length);

#endif
