#include "base/text.h"

#include "base/utf8.h"

int text_shown_length(Text text)
{
    enum { MOST_SHOWN = 60 };
    return (int)utf8_valid_length(text_slice(text, 0, min_size(text.length, MOST_SHOWN)));
}

bool text_is_among(Text text, const char *const *strings)
{
    while (*strings && !text_is(text, *strings))
        strings++;
    return *strings;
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

gander_status check_text_length(size_t length, const char *name, gander_error *err)
{
    if (length > LONGEST_TEXT)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: it has %zu bytes, but gander reads up to %d MiB of text; check that it is "
                    "the right file",
                    name, length, LONGEST_TEXT >> 20);
    return GANDER_OK;
}

static char lower_case(char c)
{
    return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
}

bool caseless_starts_with(const char *string, const char *prefix)
{
    while (*prefix && lower_case(*string++) == lower_case(*prefix))
        prefix++;
    return !*prefix;
}

bool caseless_equals(const char *a, const char *b)
{
    return caseless_starts_with(a, b) && !a[strlen(b)];
}

const char *caseless_find(const char *string, const char *part)
{
    for (; *string; string++)
        if (caseless_starts_with(string, part))
            return string;
    return NULL;
}

bool pattern_matches(const char *pattern, const char *text)
{
    const char *after_star = NULL, *retry = NULL; /* Only the latest star needs to grow. */
    while (*text) {
        if (*pattern == '*') {
            after_star = ++pattern;
            retry = text;
        } else if (*pattern == *text) {
            pattern++;
            text++;
        } else if (after_star) {
            pattern = after_star;
            text = ++retry;
        } else {
            return false;
        }
    }
    while (*pattern == '*')
        pattern++;
    return !*pattern;
}
