/* The table of tokens: from an id to its text, and from a key to its id. */
#ifndef TEXT_VOCABULARY_H
#define TEXT_VOCABULARY_H

#include "text/stage.h"

enum { MAX_TOKENS = 1 << 22, MAX_TOKEN_LENGTH = 1 << 16 };

typedef enum TokenKind {
    TOKEN_PADDING, /* An id that no file gives a text. */
    TOKEN_NORMAL,
    TOKEN_ADDED,   /* Found in a text before it is split into words. */
    TOKEN_SPECIAL, /* The same, but it is a signal to the model, and not shown. */
} TokenKind;

typedef struct StoredText {
    uint32_t start, length;
} StoredText;

typedef struct Token {
    StoredText text; /* What it decodes to. */
    StoredText key;  /* What it encodes, after normalising; empty if words never make it. */
    float score;     /* SentencePiece makes the higher first. */
    TokenKind kind;
} Token;

/* A zeroed Vocabulary is empty. */
typedef struct Vocabulary {
    Token *tokens;
    size_t count, capacity;
    TextBuffer store; /* Every text and key, end to end. */
    size_t longest_text;
    int32_t *index; /* A hash table of ids by key; -1 is a free slot. */
    size_t index_size;
} Vocabulary;

/* Adds a normal token, whose id must be free. */
gander_status vocabulary_add(Vocabulary *vocabulary, int64_t id, Text text, Text key,
                             gander_error *err);

/* Gives a token, which need not exist yet, a new kind and text. It keeps any key. */
gander_status vocabulary_set(Vocabulary *vocabulary, int64_t id, TokenKind kind, Text text,
                             gander_error *err);

/* Any id may be asked about: one outside the table is padding, and has no text or key. */
TokenKind vocabulary_kind(const Vocabulary *vocabulary, int64_t id);
Text vocabulary_text(const Vocabulary *vocabulary, int64_t id);
Text vocabulary_key(const Vocabulary *vocabulary, int64_t id);

/* Call once, when all keys are in, to use vocabulary_find(). */
gander_status vocabulary_index(Vocabulary *vocabulary, gander_error *err);

/* The lowest id that has this key, or -1. */
int32_t vocabulary_find(const Vocabulary *vocabulary, Text key);
void vocabulary_free(Vocabulary *vocabulary);

#endif
