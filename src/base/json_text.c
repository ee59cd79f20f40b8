#include "base/json_text.h"

#include "base/utf8.h"

#include <utf8proc.h>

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

/* Takes an escape such as \u00e9, which is known to be valid. */
static uint32_t take_code_unit(TextCursor *c)
{
    uint32_t unit = 0;
    text_to_number(text_from(take_bytes(c, strlen("\\u0000")), strlen("\\u")), 16, &unit);
    return unit;
}

/* Takes one such escape, or a surrogate pair of them. Half of a pair is CHARACTER_INVALID. */
static int32_t take_code_point(TextCursor *c)
{
    uint32_t first = take_code_unit(c);
    if (first < 0xd800 || first > 0xdfff)
        return (int32_t)first;
    TextCursor ahead = *c;
    uint32_t low = text_starts_with(c->rest, text_of("\\u")) ? take_code_unit(&ahead) : 0;
    if (first >= 0xdc00 || low < 0xdc00 || low > 0xdfff)
        return CHARACTER_INVALID;
    *c = ahead;
    return (int32_t)(0x10000 + ((first & 0x3ff) << 10) + (low & 0x3ff));
}

bool json_unquote(TextBuffer *out, Text string)
{
    static const char letters[] = "\"\\/bfnrt", characters[] = "\"\\/\b\f\n\r\t";
    TextCursor c = {text_slice(string, 1, string.length - 1)};
    bool is_sound = true;
    for (const char *escape; (escape = memchr(c.rest.bytes, '\\', c.rest.length));) {
        text_buffer_append(out, take_bytes(&c, (size_t)(escape - c.rest.bytes)));
        int32_t code = escape[1] == 'u'
                           ? take_code_point(&c)
                           : characters[strchr(letters, take_bytes(&c, 2).bytes[1]) - letters];
        is_sound &= code != CHARACTER_INVALID;
        uint8_t bytes[LONGEST_CHARACTER];
        text_buffer_add(out, bytes, (size_t)utf8proc_encode_char(code < 0 ? 0xfffd : code, bytes));
    }
    text_buffer_append(out, c.rest);
    return is_sound;
}
