/* Reading UTF-8 that may be broken or unfinished, as a model's output often is. */
#ifndef BASE_UTF8_H
#define BASE_UTF8_H

#include "base/text.h"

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

/* Without the byte order mark that some editors put first. */
Text utf8_skip_mark(Text file);

/* Fails, naming the line, unless all of a file is UTF-8 with no NUL. `name` is for the message. */
gander_status utf8_check(Text file, const char *name, gander_error *err);

/* The line, counted from 1, that holds text[offset]. */
size_t line_number_at(const char *text, size_t offset);

#endif
