#include "text/text.h"

#include "text/unicode.h"

int text_shown_length(Text text)
{
    enum { MOST_SHOWN = 60 };
    return (int)utf8_valid_length(text_slice(text, 0, min_size(text.length, MOST_SHOWN)));
}

static unsigned digit_value(char c)
{
    if (c >= '0' && c <= '9')
        return (unsigned)(c - '0');
    if (c >= 'a' && c <= 'f')
        return (unsigned)(c - 'a') + 10;
    if (c >= 'A' && c <= 'F')
        return (unsigned)(c - 'A') + 10;
    return 16;
}

bool text_to_number(Text text, unsigned base, uint32_t *out)
{
    *out = 0;
    for (size_t i = 0; i < text.length; i++) {
        unsigned digit = digit_value(text.bytes[i]);
        if (digit >= base)
            return false;
        *out = *out * base + digit;
    }
    return text.length >= 1 && text.length <= 8;
}

void text_buffer_append(TextBuffer *buffer, Text text)
{
    if (text.length == 0)
        return;
    if (!RESERVE(buffer->bytes, buffer->capacity, buffer->length + text.length)) {
        buffer->failed = true;
        return;
    }
    memcpy(buffer->bytes + buffer->length, text.bytes, text.length);
    buffer->length += text.length;
}

void text_buffer_append_byte(TextBuffer *buffer, uint8_t byte)
{
    text_buffer_append(buffer, (Text){(const char *)&byte, 1});
}

gander_status id_list_append(IdList *list, int32_t id, gander_error *err)
{
    if (!RESERVE(list->ids, list->capacity, list->count + 1))
        return FAIL_MEMORY(err);
    list->ids[list->count++] = id;
    return GANDER_OK;
}

void advise_other_tokenizer(gander_error *err)
{
    if (err)
        error_set(err, err->status,
                  "%s is not supported; pass another form of this tokenizer with --tokenizer FILE",
                  err->message);
}

Text text_take_line(Text *rest)
{
    size_t end = 0;
    while (end < rest->length && rest->bytes[end] != '\n' && rest->bytes[end] != '\r')
        end++;
    Text line = text_slice(*rest, 0, end);
    size_t line_break = text_starts_with(text_from(*rest, end), text_of("\r\n")) ? 2 : 1;
    *rest = text_from(*rest, min_size(end + line_break, rest->length));
    return line;
}
