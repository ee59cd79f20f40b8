#include "base/json_write.h"

#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

JsonEscape json_escape(int32_t code, const char *lettered)
{
    static const char characters[] = JSON_LETTERED, letters[] = "\"\\bfnrt";
    JsonEscape escape;
    if (code > 0 && code < 0x80 && strchr(lettered, code))
        snprintf(escape.text, sizeof escape.text, "\\%c",
                 letters[strchr(characters, code) - characters]);
    else if (code <= 0xffff)
        snprintf(escape.text, sizeof escape.text, "\\u%04x", (uint16_t)code);
    else
        snprintf(escape.text, sizeof escape.text, "\\u%04x\\u%04x",
                 (uint16_t)(0xd800 + ((code - 0x10000) >> 10)),
                 (uint16_t)(0xdc00 + (code & 0x3ff)));
    return escape;
}

static void write_quoted(TextBuffer *out, Text text, const char *lettered, bool mends)
{
    enum { REPLACEMENT_CHARACTER = 0xfffd };
    size_t done = 0;
    append_string(out, "\"");
    for (size_t at = 0; at < text.length;) {
        Character c = utf8_first(text_from(text, at));
        if ((mends && c.code < 0) || json_needs_escape(c.code)) {
            text_buffer_append(out, text_slice(text, done, at));
            append_string(out,
                          json_escape(c.code < 0 ? REPLACEMENT_CHARACTER : c.code, lettered).text);
            done = at + c.length;
        }
        at += c.length;
    }
    text_buffer_append(out, text_from(text, done));
    append_string(out, "\"");
}

void json_write_escaped(TextBuffer *out, Text text, const char *lettered)
{
    write_quoted(out, text, lettered, false);
}

void json_write_string(TextBuffer *out, Text text)
{
    write_quoted(out, text, JSON_LETTERED, false);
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

/* NOLINTBEGIN(misc-no-recursion): parsing limits the depth. */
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

void json_write(TextBuffer *out, json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_null:
        append_string(out, "null");
        break;
    case json_type_boolean:
        append_string(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        if (json_object_get_int64(value) < 0)
            text_buffer_printf(out, "%" PRId64, json_object_get_int64(value));
        else
            text_buffer_printf(out, "%" PRIu64, json_object_get_uint64(value));
        break;
    case json_type_double: /* The parser keeps the spelling of each, but for NaN and infinities. */
        append_string(out,
                      json_object_get_userdata(value) ? json_object_get_userdata(value) : "null");
        break;
    case json_type_string:
        json_write_string(out, json_text(value));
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

static void write_string_or_null(TextBuffer *out, Text text)
{
    if (text.bytes)
        write_quoted(out, text, JSON_LETTERED, true);
    else
        append_string(out, "null");
}

/* `conversion` follows a percent sign. Returns its length. */
static size_t write_argument(TextBuffer *out, const char *conversion, va_list *arguments)
{
    switch (*conversion) {
    case '.': {
        size_t length = (size_t)va_arg(*arguments, int);
        write_string_or_null(out, (Text){va_arg(*arguments, const char *), length});
        return strlen(".*s");
    }
    case 's': {
        const char *string = va_arg(*arguments, const char *);
        write_string_or_null(out, string ? text_of(string) : (Text){0});
        return 1;
    }
    case 'z':
        text_buffer_printf(out, "%zu", va_arg(*arguments, size_t));
        return strlen("zu");
    case 'd':
        text_buffer_printf(out, "%d", va_arg(*arguments, int));
        return 1;
    case 'i':
        append_string(out, va_arg(*arguments, int) ? "true" : "false");
        return 1;
    case 'g': {
        double number = va_arg(*arguments, double);
        if (isfinite(number))
            text_buffer_printf(out, "%.9g", number); /* Enough to tell any two floats apart. */
        else
            append_string(out, "null");
        return 1;
    }
    default:
        json_write(out, va_arg(*arguments, void *));
        return 1;
    }
}

void json_printf(TextBuffer *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    for (const char *c = format; *c; c++) {
        if (*c == '%')
            c += write_argument(out, c + 1, &arguments);
        else
            text_buffer_append_byte(out, (uint8_t)(*c == '\'' ? '"' : *c));
    }
    va_end(arguments);
}

void json_separate(TextBuffer *out)
{
    if (out->length && !strchr("[{", out->bytes[out->length - 1]))
        append_string(out, ",");
}
