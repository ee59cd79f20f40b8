#include "text/spelling.h"

#include "text/unicode.h"

enum { SOFT_HYPHEN = 0xad, LOW = 0x100, HIGH = LOW + 0x21, LAST = HIGH + 0x22 };

/* The visible characters of Latin-1 stand for themselves. The other 68 bytes take the codes from
 * U+0100 on, in order: so a space is U+0120, "Ġ". */
static int byte_of_character(int32_t code)
{
    if ((code > ' ' && code < 0x7f) || (code > 0xa0 && code <= 0xff && code != SOFT_HYPHEN))
        return code;
    if (code >= LOW && code < HIGH)
        return code - LOW;
    if (code >= HIGH && code < LAST)
        return code - HIGH + 0x7f;
    return code == LAST ? SOFT_HYPHEN : -1;
}

bool spelling_read_byte_level(Text spelling, TextBuffer *out)
{
    while (spelling.length) {
        Character next = utf8_first(spelling);
        int byte = byte_of_character(next.code);
        if (byte < 0)
            return false;
        text_buffer_append_byte(out, (uint8_t)byte);
        spelling = text_from(spelling, next.length);
    }
    return true;
}

void spelling_read_piece(Text spelling, TextBuffer *out)
{
    const Text mark = text_of(SPACE_MARK);
    while (spelling.length) {
        bool is_mark = text_starts_with(spelling, mark);
        text_buffer_append_byte(out, is_mark ? ' ' : (uint8_t)spelling.bytes[0]);
        spelling = text_from(spelling, is_mark ? mark.length : 1);
    }
}

/* Whether `text` is a number between `before` and `after`. */
static bool read_framed_number(Text text, const char *before, const char *after, unsigned base,
                               uint32_t *number)
{
    size_t start = strlen(before), end = text.length - strlen(after);
    return text.length > start + strlen(after) && text_starts_with(text, text_of(before)) &&
           text_equals(text_from(text, end), text_of(after)) &&
           text_to_number(text_slice(text, start, end), base, number);
}

int spelling_read_byte_piece(Text spelling)
{
    uint32_t byte;
    bool is_byte = spelling.length == 6 && read_framed_number(spelling, "<0x", ">", 16, &byte);
    return is_byte ? (int)byte : -1;
}

bool spelling_is_padding(Text spelling, int64_t id)
{
    uint32_t number;
    return (read_framed_number(spelling, "[PAD", "]", 10, &number) ||
            read_framed_number(spelling, "\ue000", "\ue001", 10, &number)) &&
           number == id;
}

/* Reads the escape that follows a backslash. Returns its length, or 0 for a bad one. */
static size_t read_escape(Text rest, bool is_bytes, TextBuffer *out)
{
    static const char letters[] = "tnr\\'\"", meanings[] = "\t\n\r\\'\"";
    if (rest.length == 0)
        return 0;
    char letter = rest.bytes[0];
    const char *simple = memchr(letters, letter, sizeof letters - 1);
    if (simple) {
        text_buffer_append_byte(out, (uint8_t)meanings[simple - letters]);
        return 1;
    }
    size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    uint32_t code;
    if (digits >= rest.length || !text_to_number(text_slice(rest, 1, 1 + digits), 16, &code) ||
        code > (is_bytes ? 0xff : 0x10ffff))
        return 0;
    if (is_bytes)
        text_buffer_append_byte(out, (uint8_t)code);
    else
        utf8_append(out, (int32_t)code);
    return 1 + digits;
}

bool spelling_read_python(Text spelling, bool is_bytes, TextBuffer *out)
{
    for (size_t at = 0; at < spelling.length;) {
        char next = spelling.bytes[at++];
        if (next != '\\') {
            text_buffer_append_byte(out, (uint8_t)next);
            continue;
        }
        size_t length = read_escape(text_from(spelling, at), is_bytes, out);
        if (length == 0)
            return false;
        at += length;
    }
    return true;
}

static int32_t character_of_byte(uint8_t byte)
{
    if (byte_of_character(byte) == byte)
        return byte;
    return byte == SOFT_HYPHEN ? LAST : byte <= ' ' ? LOW + byte : HIGH + byte - 0x7f;
}

void spelling_write_byte_level(Text bytes, TextBuffer *out)
{
    for (size_t i = 0; i < bytes.length; i++)
        utf8_append(out, character_of_byte((uint8_t)bytes.bytes[i]));
}

void spelling_write_python(Text bytes, TextBuffer *out)
{
    for (size_t i = 0; i < bytes.length; i++) {
        uint8_t byte = (uint8_t)bytes.bytes[i];
        text_buffer_printf(out, byte < ' ' || byte > '~' || byte == '\\' ? "\\x%02x" : "%c", byte);
    }
}

void spelling_write_padding(int32_t id, TextBuffer *out)
{
    text_buffer_printf(out, "[PAD%d]", id);
}
