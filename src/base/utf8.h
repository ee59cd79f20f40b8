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

/* The first character of `text`, which is not empty. */
static inline Character utf8_first(Text text)
{
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    uint8_t lead = bytes[0];
    if (lead < 0x80)
        return (Character){lead, 1};
    if (lead < 0xc2 || lead > 0xf4)
        return (Character){CHARACTER_INVALID, 1};
    size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF. */
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t code = lead & (0x7f >> length);
    for (size_t i = 1; i < length; i++, lowest = 0x80, highest = 0xbf) {
        if (i == text.length)
            return (Character){CHARACTER_UNFINISHED, 1};
        if (bytes[i] < lowest || bytes[i] > highest)
            return (Character){CHARACTER_INVALID, 1};
        code = code << 6 | (bytes[i] & 0x3f);
    }
    return (Character){code, length};
}

/* The same for its last character. */
Character utf8_last(Text text);

/* The number of characters in a text that is UTF-8. */
size_t utf8_count(Text text);

/* The length of the longest prefix that is UTF-8. */
size_t utf8_valid_length(Text text);

/* Without the byte order mark that some editors put first. */
Text utf8_skip_mark(Text file);

/* Fails, naming the line, unless all of a file is UTF-8 with no NUL. `name` is for the message. */
gander_status utf8_check(Text file, const char *name, gander_error *err);

/* The line, counted from 1, that holds text[offset]. */
size_t line_number_at(const char *text, size_t offset);

#endif
