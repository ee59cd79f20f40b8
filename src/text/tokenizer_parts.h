/* What a tokenizer is made of. The readers fill this in, and nothing changes it afterwards. */
#ifndef TEXT_TOKENIZER_PARTS_H
#define TEXT_TOKENIZER_PARTS_H

#include "text/bpe.h"
#include "text/steps.h"
#include "text/tokenizer.h"
#include "text/trie.h"
#include "text/unigram.h"

/* A token such as <|im_start|>, which is found whole in a text before that is split into words. */
typedef struct AddedToken {
    int64_t id;
    bool special;       /* GANDER_ENCODE_PLAIN_TEXT leaves it as text. */
    bool template_only; /* It is text, except under GANDER_ENCODE_TEMPLATE. */
    bool lstrip;        /* It swallows the white space before it. */
    bool rstrip;        /* And after it. */
    bool single_word;   /* It is text where it touches a word. */
} AddedToken;

/* A zeroed AddedTokens is empty. */
typedef struct AddedTokens {
    AddedToken *items;
    size_t count, capacity;
    Trie by_spelling; /* To a place in `items`. */
} AddedTokens;

gander_status added_tokens_add(AddedTokens *added, Text spelling, AddedToken token,
                               gander_error *err);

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
    Trie world;      /* Turns words into tokens for RWKV's World tokenizer. */
    Bpe bpe;         /* Does so for the other kinds. */
    Unigram unigram; /* Or this does, for SentencePiece. */

    IdList before, after; /* Put around every text. */
    IdList ends;          /* Each of these ends a generated text. */
    int32_t bos, eos;     /* -1 where there is none. */
    bool strips_space;    /* Decoding drops a space that begins the text. */
    ChatSettings chat;
};

/* An empty tokenizer, or NULL when out of memory. */
gander_tokenizer *tokenizer_create(void);

/* From the text of a tokenizer's file, with nothing beside it. `name` is for messages. */
gander_status tokenizer_from_text(Text file, const char *name, gander_tokenizer **out,
                                  gander_error *err);

/* Appends `text` as the normaliser leaves it. */
gander_status tokenizer_normalize(const gander_tokenizer *tokenizer, Text text, TextBuffer *out,
                                  gander_error *err);

#endif
