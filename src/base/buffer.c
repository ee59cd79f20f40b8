#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>

static bool make_room(TextBuffer *buffer, size_t more)
{
    buffer->failed =
        buffer->failed || !RESERVE(buffer->bytes, buffer->capacity, buffer->length + more);
    return !buffer->failed;
}

void text_buffer_append(TextBuffer *buffer, Text text)
{
    if (text.length == 0 || !make_room(buffer, text.length))
        return;
    memcpy(buffer->bytes + buffer->length, text.bytes, text.length);
    buffer->length += text.length;
}

void text_buffer_append_byte(TextBuffer *buffer, uint8_t byte)
{
    text_buffer_add(buffer, &byte, 1);
}

void text_buffer_printf(TextBuffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!make_room(buffer, length + 1))
        return;
    va_start(arguments, format);
    vsnprintf(buffer->bytes + buffer->length, length + 1, format, arguments);
    va_end(arguments);
    buffer->length += length;
}

void text_buffer_join(TextBuffer *buffer, const TextBuffer *more)
{
    text_buffer_append(buffer, text_buffer_view(more));
    buffer->failed |= more->failed;
}

const char *text_buffer_string(TextBuffer *buffer)
{
    if (!make_room(buffer, 1))
        return NULL;
    buffer->bytes[buffer->length] = '\0';
    return buffer->bytes;
}

char *text_buffer_release(TextBuffer *buffer)
{
    if (!text_buffer_string(buffer))
        text_buffer_free(buffer);
    return buffer->bytes;
}

void text_buffer_free(TextBuffer *buffer)
{
    free(buffer->bytes);
    *buffer = (TextBuffer){0};
}

gander_status id_list_append(IdList *list, int32_t id, gander_error *err)
{
    if (!RESERVE(list->ids, list->capacity, list->count + 1))
        return FAIL_MEMORY(err);
    list->ids[list->count++] = id;
    return GANDER_OK;
}
