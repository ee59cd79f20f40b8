/* Reading JSON as text. What a model wrote is checked to the letter of RFC 8259 and handed on as it
 * is, since json-c takes more than clients do, and saturates large numbers. */
#ifndef BASE_JSON_TEXT_H
#define BASE_JSON_TEXT_H

#include "base/json_write.h"
#include "base/text_cursor.h"

/* Takes a value, after any white space. After a failure the cursor is at the fault. */
bool json_take_value(TextCursor *c, Text *value);

/* The type of the one value that `text` is, if it is one. */
bool json_text_type(Text text, json_type *type);

/* The value of a member of `object`, which is valid JSON; empty if there is none. */
Text json_text_member(Text object, const char *key);

/* Appends the text of `string`, which is a valid JSON string. Half of a surrogate pair becomes
 * U+FFFD, and then the result is false. */
bool json_unquote(TextBuffer *out, Text string);

#endif
