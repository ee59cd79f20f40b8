/* Writing JSON as text. A tree of json-c's would take many times the memory, and its writer leaves
 * text out when an allocation fails. */
#ifndef BASE_JSON_WRITE_H
#define BASE_JSON_WRITE_H

#include "base/buffer.h"
#include "base/json.h"

/* The characters that may be escaped by a letter, as \n is, in place of a number. */
#define JSON_LETTERED "\"\\\b\f\n\r\t"

typedef struct JsonEscape {
    char text[sizeof "\\ud83e\\udd86"];
} JsonEscape;

static inline bool json_needs_escape(int32_t code)
{
    return (code >= 0 && code < ' ') || code == '"' || code == '\\';
}

/* These two escape the characters of `lettered`, which is some or all of JSON_LETTERED, by a
 * letter, and any others by number. */
JsonEscape json_escape(int32_t code, const char *lettered);
void json_write_escaped(TextBuffer *out, Text text, const char *lettered);

/* These write as Python's json.dumps() does with ensure_ascii=False. */
void json_write(TextBuffer *out, json_object *value);
void json_write_string(TextBuffer *out, Text text);
void json_write_key(TextBuffer *out, Text key);

/* Writes "key": "text", and a comma. */
void json_write_member(TextBuffer *out, const char *key, Text text);

/* Writes the members of `object` but the one named `omitted`, each followed by a comma. */
void json_write_members(TextBuffer *out, json_object *object, const char *omitted);

/* Writes a closing bracket, in place of any comma. */
void json_write_end(TextBuffer *out, char bracket);

/* Appends `format`, in which ' stands for ", and these for JSON values:
 *
 *     %s    a string, or null         %zu, %d   an integer       %i   true or false
 *     %.*s  a string of that length   %g        a number         %p   a json_object
 *
 * Here alone, bytes that are not UTF-8 become U+FFFD. The functions above pass them on. */
void json_printf(TextBuffer *out, const char *format, ...) PRINTF_LIKE(2);

/* Appends a comma, unless a list, an object or the buffer has only just begun. */
void json_separate(TextBuffer *out);

#endif
