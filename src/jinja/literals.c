/* Strings and numbers as templates spell them, which is as Python does. */
#include "jinja/syntax.h"

#include <ctype.h>
#include <errno.h>
#include <utf8proc.h>

Value own_string(Render *r, Text text)
{
    uint8_t *own = render_alloc(r, text.length + 1, 1);
    return STRING(((String){text, own ? memset(own, 1, text.length) : NULL}));
}

/* Reads the escape after a backslash. Returns its length, or 0 if the backslash stands for itself.
 */
static size_t read_escape(Render *r, Text text, uint32_t *code)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char first = text.bytes[0];
    const char *found = memchr(letters, first, sizeof letters - 1);
    if (found) {
        *code = (uint8_t)meanings[found - letters];
        return 1;
    }
    size_t digits = first == 'x' ? 2 : first == 'u' ? 4 : first == 'U' ? 8 : 0;
    if (digits) {
        if (digits < text.length && text_to_number(text_slice(text, 1, 1 + digits), 16, code) &&
            *code <= INT32_MAX && utf8proc_codepoint_valid((int32_t)*code))
            return 1 + digits;
        render_fail(r, "\\%c needs the %zu hexadecimal digits of a character", first, digits);
        return 0;
    }
    for (*code = 0; digits < min_size(3, text.length) && (text.bytes[digits] & ~7) == '0'; digits++)
        *code = 8 * *code + (uint32_t)(text.bytes[digits] - '0');
    return digits;
}

size_t lex_string(Render *r, Text text, Value *out)
{
    size_t end = 1, length = 0;
    while (end < text.length && text.bytes[end] != text.bytes[0])
        end += text.bytes[end] == '\\' ? 2 : 1;
    if (end >= text.length)
        render_fail(r, "a string is never closed");
    char *bytes = render_alloc(r, end, 1); /* No escape is shorter than what it stands for. */
    if (!bytes)
        return text.length;
    for (size_t at = 1; at < end; at++) {
        uint32_t code = 0;
        bool escapes = text.bytes[at] == '\\';
        size_t escape = escapes ? read_escape(r, text_slice(text, at + 1, end), &code) : 0;
        if (escape)
            length += (size_t)utf8proc_encode_char((int32_t)code, (uint8_t *)bytes + length);
        else if (escapes && text.bytes[at + 1] == '\n')
            escape = 1;
        else
            bytes[length++] = text.bytes[at];
        at += escape;
    }
    *out = own_string(r, (Text){bytes, length});
    return end + 1;
}

static bool is_digit_at(Text text, size_t at)
{
    return at < text.length && isdigit((unsigned char)text.bytes[at]);
}

static bool is_one_of(Text text, size_t at, const char *set)
{
    return at < text.length && text.bytes[at] && strchr(set, text.bytes[at]);
}

static size_t skip_all(Text text, size_t at, const char *set)
{
    while (is_one_of(text, at, set))
        at++;
    return at;
}

size_t lex_number(Render *r, Text text, Value *out)
{
    static const char decimal[] = "0123456789_";
    size_t start = 0, whole_end = skip_all(text, 0, decimal), end = whole_end;
    int base = 10;
    if (text.bytes[0] == '0' && is_one_of(text, 1, "xXoObB")) {
        base = is_one_of(text, 1, "xX") ? 16 : is_one_of(text, 1, "oO") ? 8 : 2;
        start = 2;
        whole_end = end = skip_all(text, start, "0123456789abcdefABCDEF_");
    } else if (text.bytes[-1] != '.') { /* In rows.0.1 both are indices. A tag came before. */
        if (is_one_of(text, end, ".") && is_digit_at(text, end + 1))
            end = skip_all(text, end + 1, decimal);
        size_t exponent = end + 1 + is_one_of(text, end + 1, "+-");
        if (is_one_of(text, end, "eE") && is_digit_at(text, exponent))
            end = skip_all(text, exponent, decimal);
    }
    char *digits = render_alloc(r, end + 1, 1), *rest;
    if (!digits)
        return end;
    for (size_t at = start, length = 0; at < end; at++)
        if (text.bytes[at] != '_')
            digits[length++] = text.bytes[at];
    errno = 0;
    *out = end > whole_end ? REAL(strtod(digits, &rest)) : INTEGER(strtoll(digits, &rest, base));
    if (rest == digits || *rest || (errno && out->kind == KIND_INTEGER))
        render_fail(r, "%.*s is not a number of 64 bits", TEXT_SHOWN(text_slice(text, 0, end)));
    return end;
}
