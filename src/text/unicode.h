/* UTF-8 that may be broken, classes of characters, and the normal forms. */
#ifndef TEXT_UNICODE_H
#define TEXT_UNICODE_H

#include "text/text.h"

enum { LONGEST_CHARACTER = 4 };

/* In place of a code point. */
enum { CHARACTER_INVALID = -1, CHARACTER_UNFINISHED = -2 };

typedef struct Character {
    int32_t code;
    size_t length; /* A byte that begins no whole character stands alone, with length 1. */
} Character;

/* The character at either end of `text`, which is not empty. */
Character utf8_first(Text text);
Character utf8_last(Text text);

/* The length of the longest prefix that is UTF-8. */
size_t utf8_valid_length(Text text);

/* Fails, naming the line, unless all of a file is UTF-8. */
gander_status utf8_check(Text file, const char *name, gander_error *err);
void utf8_append(TextBuffer *buffer, int32_t code);

/* What \s and \w match. */
bool unicode_is_space(int32_t code);
bool unicode_is_word(int32_t code);

/* Without the white space at one end. */
Text text_trim_start(Text text);
Text text_trim_end(Text text);

typedef enum NormalForm { FORM_NFC, FORM_NFD, FORM_NFKC, FORM_NFKD } NormalForm;

/* Appends `text` in a normal form. Bytes that are not UTF-8 stay as they are. */
gander_status unicode_normalize(Text text, NormalForm form, TextBuffer *out, gander_error *err);

#endif
