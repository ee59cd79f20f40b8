#include "base/encoding.h"

#include <string.h>

/* By its mark, or else by the zero half of a first character that is ASCII. */
static bool is_utf16(const char *text)
{
    return memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0 ||
           !text[0] != !text[1];
}

gander_status encoding_expect_utf8(const char **text, size_t *length, const char *name,
                                   gander_error *err)
{
    if (*length >= 2 && is_utf16(*text))
        return FAIL(err, GANDER_ERROR_FORMAT, "%s is UTF-16; save it as UTF-8", name);
    if (*length >= 3 && memcmp(*text, "\xef\xbb\xbf", 3) == 0) {
        *text += 3;
        *length -= 3;
    }
    return GANDER_OK;
}

size_t line_number_at(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}
