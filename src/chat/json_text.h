/* JSON as text. What a model wrote is checked to the letter of RFC 8259 and handed on as it is,
 * since json-c takes more than clients do, and saturates large numbers. */
#ifndef CHAT_JSON_TEXT_H
#define CHAT_JSON_TEXT_H

#include "base/json.h"
#include "chat/text_cursor.h"

/* Takes a value, after any white space. After a failure the cursor is at the fault. */
bool json_take_value(TextCursor *c, Text *value);

/* The type of the one value that `text` is, if it is one. */
bool json_text_type(Text text, json_type *type);

/* The value of a member of `object`, which is valid JSON; empty if there is none. */
Text json_text_member(Text object, const char *key);

/* These write as Python does by default, but for leaving all of Unicode as it is. */
void json_write(TextBuffer *out, json_object *value);
void json_write_string(TextBuffer *out, Text text);
void json_write_key(TextBuffer *out, Text key);

/* Writes "key": "text", and a comma. */
void json_write_member(TextBuffer *out, const char *key, Text text);

/* Writes the members of `object` but the one named `omitted`, each followed by a comma. */
void json_write_members(TextBuffer *out, json_object *object, const char *omitted);

/* Writes a closing bracket, in place of any comma. */
void json_write_end(TextBuffer *out, char bracket);

/* Of a string; its bytes are NULL for anything else. */
Text json_string_text(json_object *value);

#endif
