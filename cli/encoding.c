/* Text files as editors save them. */
#include "cli.h"

#include <string.h>
#include <utf8proc.h>

size_t mark_length(const char *text, size_t length)
{
    return length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

/* By its mark, or else by the zero halves of two first characters that are ASCII. */
bool is_utf16(const char *text, size_t length)
{
    if (length >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
        return true;
    return length >= 4 && !text[0] != !text[1] && !text[0] == !text[2] && !text[1] == !text[3];
}

int refuse_utf16(const char *text, size_t length, const char *name)
{
    return is_utf16(text, length) ? failure("%s is UTF-16; save it as UTF-8", name) : 0;
}

void warn_unless_utf8(const char *text, size_t length, const char *name)
{
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text;
    utf8proc_int32_t character;
    size_t at = 0, line = 1;
    for (utf8proc_ssize_t size; at < length; at += (size_t)size) {
        if ((size = utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(length - at), &character)) < 0)
            break;
        line += character == '\n';
    }
    if (at < length)
        warning("%s, line %zu: byte 0x%02x is not UTF-8, and is taken as it is; save the file as "
                "UTF-8",
                name, line, bytes[at]);
}
