#include "base/base64.h"

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void base64_write(TextBuffer *out, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += 3) {
        size_t count = min_size(size - at, 3);
        uint32_t bits = 0;
        for (size_t i = 0; i < count; i++)
            bits |= (uint32_t)((const uint8_t *)bytes)[at + i] << (16 - 8 * i);
        char group[] = "====";
        for (size_t i = 0; i <= count; i++)
            group[i] = digits[bits >> (18 - 6 * i) & 63];
        append_string(out, group);
    }
}

static bool is_space(char c)
{
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

/* An image has megabytes of digits, so this looks them up in a table, and appends in batches. */
static bool read_digits(Text text, bool skips_space, TextBuffer *out)
{
    enum { NO_DIGIT = 0xff };
    uint8_t values[256], batch[256];
    memset(values, NO_DIGIT, sizeof values);
    for (size_t i = 0; digits[i]; i++)
        values[(uint8_t)digits[i]] = (uint8_t)i;
    size_t count = 0;
    unsigned bits = 0, n_bits = 0;
    for (size_t i = 0; i < text.length; i++) {
        unsigned value = values[(uint8_t)text.bytes[i]];
        if (value == NO_DIGIT && skips_space && is_space(text.bytes[i]))
            continue;
        if (value == NO_DIGIT)
            return false;
        bits = (bits & 0xff) << 6 | value;
        n_bits += 6;
        if (n_bits >= 8) {
            n_bits -= 8;
            batch[count++] = (uint8_t)(bits >> n_bits);
        }
        if (count == sizeof batch) {
            text_buffer_add(out, batch, count);
            count = 0;
        }
    }
    text_buffer_add(out, batch, count);
    return n_bits < 6; /* A last digit alone is not a whole byte. */
}

bool base64_read(Text text, TextBuffer *out)
{
    if (text.length % 4)
        return false;
    for (int i = 0; i < 2 && text.length && text.bytes[text.length - 1] == '='; i++)
        text.length--;
    return read_digits(text, false, out);
}

bool base64_read_forgiving(Text text, TextBuffer *out)
{
    while (text.length &&
           (text.bytes[text.length - 1] == '=' || is_space(text.bytes[text.length - 1])))
        text.length--;
    return read_digits(text, true, out);
}
