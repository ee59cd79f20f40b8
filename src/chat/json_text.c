#include "chat/json_text.h"

#include <inttypes.h>
#include <stdio.h>

enum { DEEPEST = 48 }; /* What json_parse() takes, less the messages around a call's arguments. */

#define DIGITS "0123456789"

static bool take_one_of(TextCursor *c, const char *bytes)
{
    return next_is_one_of(c, bytes) && take_bytes(c, 1).length;
}

static bool take_escape(TextCursor *c)
{
    if (!take_text(c, "u"))
        return take_one_of(c, "\"\\/bfnrt");
    for (int i = 0; i < 4; i++)
        if (!take_one_of(c, DIGITS "abcdefABCDEF"))
            return false;
    return true;
}

static bool take_string(TextCursor *c)
{
    if (!take_text(c, "\""))
        return false;
    for (int byte; (byte = next_byte(c)) >= ' ';) {
        take_bytes(c, 1);
        if (byte == '"')
            return true;
        if (byte == '\\' && !take_escape(c))
            return false;
    }
    return false;
}

static bool take_number(TextCursor *c)
{
    take_text(c, "-");
    if (!take_text(c, "0") && !take_run(c, DIGITS))
        return false;
    if (take_text(c, ".") && !take_run(c, DIGITS))
        return false;
    if (!take_one_of(c, "eE"))
        return true;
    take_one_of(c, "+-");
    return take_run(c, DIGITS);
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than DEEPEST. */
static bool take_value(TextCursor *c, size_t depth)
{
    skip_space(c);
    if (next_is_one_of(c, "\""))
        return take_string(c);
    if (!next_is_one_of(c, "[{"))
        return take_text(c, "true") || take_text(c, "false") || take_text(c, "null") ||
               take_number(c);
    bool is_object = take_bytes(c, 1).bytes[0] == '{';
    const char *end = is_object ? "}" : "]";
    if (take_after_space(c, end))
        return true;
    do {
        skip_space(c);
        if (is_object && !(take_string(c) && take_after_space(c, ":")))
            return false;
        if (depth == DEEPEST || !take_value(c, depth + 1))
            return false;
    } while (take_after_space(c, ","));
    return take_text(c, end);
}

bool json_take_value(TextCursor *c, Text *value)
{
    skip_space(c);
    Text start = c->rest;
    bool found = take_value(c, 0);
    *value = taken_since(c, start);
    return found;
}

bool json_text_type(Text text, json_type *type)
{
    TextCursor c = {text};
    Text value;
    if (!json_take_value(&c, &value))
        return false;
    TextCursor integer = {value};
    take_run(&integer, "-" DIGITS);
    char first = value.bytes[0];
    *type = first == '{'                   ? json_type_object
            : first == '['                 ? json_type_array
            : first == '"'                 ? json_type_string
            : first == 'n'                 ? json_type_null
            : first == 't' || first == 'f' ? json_type_boolean
            : integer.rest.length          ? json_type_double
                                           : json_type_int;
    skip_space(&c);
    return c.rest.length == 0;
}

Text json_text_member(Text object, const char *key)
{
    TextCursor c = {object};
    Text name, value;
    for (bool more = take_text(&c, "{"); more; more = take_after_space(&c, ","))
        if (json_take_value(&c, &name) && take_after_space(&c, ":") &&
            json_take_value(&c, &value) &&
            text_equals(text_slice(name, 1, name.length - 1), text_of(key)))
            return value;
    return text_of("");
}

void json_write_string(TextBuffer *out, Text text)
{
    static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    size_t done = 0;
    text_buffer_append_byte(out, '"');
    for (size_t i = 0; i < text.length; i++) {
        uint8_t byte = (uint8_t)text.bytes[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        const char *found = memchr(plain, byte, sizeof plain - 1);
        char escape[8];
        if (found)
            snprintf(escape, sizeof escape, "\\%c", letters[found - plain]);
        else
            snprintf(escape, sizeof escape, "\\u%04x", byte);
        text_buffer_append(out, text_slice(text, done, i));
        append_string(out, escape);
        done = i + 1;
    }
    text_buffer_append(out, text_from(text, done));
    text_buffer_append_byte(out, '"');
}

void json_write_key(TextBuffer *out, Text key)
{
    json_write_string(out, key);
    append_string(out, ": ");
}

void json_write_member(TextBuffer *out, const char *key, Text text)
{
    json_write_key(out, text_of(key));
    json_write_string(out, text);
    append_string(out, ", ");
}

void json_write_end(TextBuffer *out, char bracket)
{
    if (out->length >= 2 && memcmp(out->bytes + out->length - 2, ", ", 2) == 0)
        out->length -= 2;
    text_buffer_append_byte(out, (uint8_t)bracket);
}

Text json_string_text(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (Text){0};
    return (Text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

/* NOLINTBEGIN(misc-no-recursion): json_parse() limits the depth. */
void json_write_members(TextBuffer *out, json_object *object, const char *omitted)
{
    if (!object)
        return;
    json_object_iter member;
    json_object_object_foreachC(object, member)
    {
        if (omitted && strcmp(member.key, omitted) == 0)
            continue;
        json_write_key(out, text_of(member.key));
        json_write(out, member.val);
        append_string(out, ", ");
    }
}

/* json-c's own writer leaves text out when an allocation fails, and does not say so. */
void json_write(TextBuffer *out, json_object *value)
{
    char digits[24];
    switch (json_object_get_type(value)) {
    case json_type_null:
        append_string(out, "null");
        break;
    case json_type_boolean:
        append_string(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        snprintf(digits, sizeof digits, "%" PRId64, json_object_get_int64(value));
        append_string(out, digits);
        break;
    case json_type_double: /* The parser keeps the spelling of each, but for NaN and infinities. */
        append_string(out,
                      json_object_get_userdata(value) ? json_object_get_userdata(value) : "null");
        break;
    case json_type_string:
        json_write_string(out, json_string_text(value));
        break;
    case json_type_array:
        append_string(out, "[");
        for (size_t i = 0; i < json_object_array_length(value); i++) {
            json_write(out, json_object_array_get_idx(value, i));
            append_string(out, ", ");
        }
        json_write_end(out, ']');
        break;
    case json_type_object:
        append_string(out, "{");
        json_write_members(out, value, NULL);
        json_write_end(out, '}');
        break;
    }
}
/* NOLINTEND(misc-no-recursion) */
