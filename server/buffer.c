#include "buffer.h"

#include <json.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

Text text_of(const char *string)
{
    return (Text){string, strlen(string)};
}

bool text_is(Text text, const char *string)
{
    return text.bytes && text.length == strlen(string) &&
           memcmp(text.bytes, string, text.length) == 0;
}

bool text_is_among(Text text, const char *const *strings)
{
    while (*strings && !text_is(text, *strings))
        strings++;
    return *strings;
}

/* Of the character at `at`; 0 if there is no valid one. */
static size_t character_length(Text text, size_t at)
{
    if ((unsigned char)text.bytes[at] < 0x80)
        return 1;
    utf8proc_int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text.bytes + at,
                                               (utf8proc_ssize_t)(text.length - at), &code);
    return length > 0 ? (size_t)length : 0;
}

bool text_is_utf8(Text text)
{
    for (size_t at = 0, length; at < text.length; at += length)
        if (!(length = character_length(text, at)))
            return false;
    return true;
}

static bool reserve(Buffer *buffer, size_t more)
{
    if (buffer->failed || (buffer->bytes && more <= buffer->capacity - buffer->length))
        return !buffer->failed;
    size_t capacity = buffer->length + more + buffer->length / 2 + 64;
    char *bytes = realloc(buffer->bytes, capacity);
    if (!bytes) {
        buffer->failed = true;
        return false;
    }
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

void buffer_append(Buffer *buffer, const void *bytes, size_t length)
{
    if (!length || !reserve(buffer, length))
        return;
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
}

void buffer_join(Buffer *buffer, const Buffer *more)
{
    buffer_append(buffer, more->bytes, more->length);
    buffer->failed |= more->failed;
}

void buffer_printf(Buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!reserve(buffer, length + 1))
        return;
    va_start(arguments, format);
    vsnprintf(buffer->bytes + buffer->length, length + 1, format, arguments);
    va_end(arguments);
    buffer->length += length;
}

Text buffer_text(const Buffer *buffer)
{
    return (Text){buffer->bytes ? buffer->bytes : "", buffer->length};
}

void buffer_free(Buffer *buffer)
{
    free(buffer->bytes);
    *buffer = (Buffer){0};
}

static void write_word(Buffer *out, const char *word)
{
    buffer_append(out, word, strlen(word));
}

static void write_string(Buffer *out, Text text)
{
    if (!text.bytes) {
        write_word(out, "null");
        return;
    }
    write_word(out, "\"");
    for (size_t at = 0; at < text.length;) {
        unsigned char byte = (unsigned char)text.bytes[at];
        size_t length = character_length(text, at);
        if (!length)
            write_word(out, "\\ufffd");
        else if (byte == '"' || byte == '\\' || byte == '\n')
            buffer_append(out, (char[]){'\\', (char)(byte == '\n' ? 'n' : byte)}, 2);
        else if (byte < ' ')
            buffer_printf(out, "\\u%04x", byte);
        else
            buffer_append(out, text.bytes + at, length);
        at += length ? length : 1;
    }
    write_word(out, "\"");
}

static void write_number(Buffer *out, double number)
{
    if (isfinite(number))
        buffer_printf(out, "%.9g", number); /* Enough to tell any two floats apart. */
    else
        write_word(out, "null");
}

static void write_tree(Buffer *out, json_object *tree)
{
    const char *text = json_object_to_json_string_ext(tree, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (text)
        write_word(out, text);
    else
        out->failed = true;
}

/* `conversion` follows a percent sign. Returns its length. */
static size_t write_value(Buffer *out, const char *conversion, va_list *arguments)
{
    const char *string;
    switch (*conversion) {
    case '.': {
        size_t length = (size_t)va_arg(*arguments, int);
        write_string(out, (Text){va_arg(*arguments, const char *), length});
        return strlen(".*s");
    }
    case 'z':
        buffer_printf(out, "%zu", va_arg(*arguments, size_t));
        return strlen("zu");
    case 's':
        string = va_arg(*arguments, const char *);
        write_string(out, string ? text_of(string) : (Text){0});
        return 1;
    case 'd':
        buffer_printf(out, "%d", va_arg(*arguments, int));
        return 1;
    case 'i':
        write_word(out, va_arg(*arguments, int) ? "true" : "false");
        return 1;
    case 'g':
        write_number(out, va_arg(*arguments, double));
        return 1;
    default:
        write_tree(out, va_arg(*arguments, void *));
        return 1;
    }
}

void json_write(Buffer *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    for (const char *c = format; *c; c++) {
        if (*c == '%')
            c += write_value(out, c + 1, &arguments);
        else
            buffer_append(out, *c == '\'' ? "\"" : c, 1);
    }
    va_end(arguments);
}

void json_separate(Buffer *out)
{
    if (out->length && !strchr("[{", out->bytes[out->length - 1]))
        write_word(out, ",");
}
