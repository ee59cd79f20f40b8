/* What a tokenizer is made of. The readers fill this in, and nothing changes it afterwards. */
#ifndef TEXT_TOKENIZER_PARTS_H
#define TEXT_TOKENIZER_PARTS_H

#include "text/added.h"
#include "text/bpe.h"
#include "text/steps.h"
#include "text/tokenizer.h"

typedef enum TokenizerKind {
    TOKENIZER_WORLD,
    TOKENIZER_BYTE_LEVEL,
    TOKENIZER_SENTENCEPIECE,
} TokenizerKind;

struct gander_tokenizer {
    TokenizerKind kind;
    Vocabulary vocabulary;

    /* A text goes through these, in this order. */
    AddedTokens added;
    Steps normalizer;
    AddedTokens added_normalized;
    Steps pre_tokenizer;
    Trie world; /* Makes tokens of the words for World, */
    Bpe bpe;    /* and this for the other kinds. */

    IdList before, after; /* Put around every text. */
    IdList ends;          /* Each of these ends a generated text. */
    int32_t bos, eos;     /* -1 where there is none. */
    bool strips_space;    /* Decoding drops a space that begins the text. */
    ChatSettings chat;
};

/* An empty tokenizer, or NULL when out of memory. */
gander_tokenizer *tokenizer_create(void);

/* Appends `text` as the normaliser leaves it. */
gander_status tokenizer_normalize(const gander_tokenizer *tokenizer, Text text, TextBuffer *out,
                                  gander_error *err);

#endif
