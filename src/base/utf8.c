#include "base/utf8.h"

Character utf8_last(Text text)
{
    for (size_t length = 1; length <= min_size(text.length, LONGEST_CHARACTER); length++) {
        Character last = utf8_first(text_from(text, text.length - length));
        if (last.code >= 0 && last.length == length)
            return last;
    }
    return (Character){CHARACTER_INVALID, 1};
}

size_t utf8_count(Text text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += (text.bytes[i] & 0xc0) != 0x80;
    return count;
}

size_t utf8_valid_length(Text text)
{
    size_t at = 0;
    while (at < text.length) {
        Character next = utf8_first(text_from(text, at));
        if (next.code < 0)
            break;
        at += next.length;
    }
    return at;
}

Text utf8_skip_mark(Text file)
{
    Text mark = text_of("\xef\xbb\xbf");
    return text_starts_with(file, mark) ? text_from(file, mark.length) : file;
}

gander_status utf8_check(Text file, const char *name, gander_error *err)
{
    const char *nul = file.length ? memchr(file.bytes, '\0', file.length) : NULL;
    size_t at = utf8_valid_length(nul ? text_slice(file, 0, (size_t)(nul - file.bytes)) : file);
    if (at == file.length)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s, line %zu: byte 0x%02x is not UTF-8 text; save it as UTF-8", name,
                line_number_at(file.bytes, at), (uint8_t)file.bytes[at]);
}

size_t line_number_at(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}
