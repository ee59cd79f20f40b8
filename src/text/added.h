/* Added tokens, such as <|im_start|>: found whole in a text, before it is split into words. */
#ifndef TEXT_ADDED_H
#define TEXT_ADDED_H

#include "text/trie.h"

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
void added_tokens_free(AddedTokens *added);

/* The stage that appends added tokens to `out`, and hands the text between them to `next`. */
typedef struct AddedStage {
    const AddedTokens *added;
    unsigned flags; /* GANDER_ENCODE_* */
    IdList *out;
    Stage next;
    bool takes_data; /* A piece with no marks is all from a message. */
} AddedStage;

gander_status added_stage_take(void *self, Piece piece, gander_error *err);

/* Whether `text` spells, anywhere, a token that a message must not. */
bool added_tokens_spell_control(const AddedTokens *added, Text text);

#endif
