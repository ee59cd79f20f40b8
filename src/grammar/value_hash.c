#include "grammar/value_hash.h"

#include "base/utf8.h"
#include "grammar/grammar.h"

#include <stdio.h>

enum { MAX_DEPTH = 64 };

static uint64_t hash_word(uint64_t hash, uint64_t word)
{
    for (int shift = 0; shift < 64; shift += 8)
        hash = hash_byte(hash, (uint8_t)(word >> shift));
    return hash ^ hash >> 32;
}

static bool sees(const Text *rest, const char *bytes)
{
    return rest->length && strchr(bytes, rest->bytes[0]);
}

static char take(Text *rest)
{
    if (!rest->length)
        return 0;
    rest->length--;
    return *rest->bytes++;
}

static uint32_t take_escape(Text *rest)
{
    static const char letters[] = "btnvfr";
    char letter = take(rest);
    uint32_t unit = (uint8_t)letter;
    if (letter == 'u' && rest->length >= 4 && text_to_number(text_slice(*rest, 0, 4), 16, &unit))
        *rest = text_from(*rest, 4);
    else if (strchr(letters, letter))
        unit = '\b' + (uint32_t)(strchr(letters, letter) - letters);
    return unit;
}

/* By its units of UTF-16, which is what escapes spell. */
static uint64_t hash_string(Text *rest)
{
    const char quote[] = {take(rest), '\0'};
    uint64_t hash = hash_byte(EMPTY_HASH, '"');
    while (rest->length && !sees(rest, quote)) {
        Character c = utf8_first(*rest);
        *rest = text_from(*rest, c.length);
        uint32_t code = c.code == '\\' ? take_escape(rest) : (uint32_t)c.code;
        if (code > 0xffff) {
            hash = hash_word(hash, 0xd800 + ((code - 0x10000) >> 10));
            code = 0xdc00 + (code & 0x3ff);
        }
        hash = hash_word(hash, code);
    }
    take(rest);
    return hash;
}

/* By its double. The point moves into the exponent, since strtod() would expect the locale's. */
static uint64_t hash_number(Text *rest)
{
    enum { MAX_DIGITS = 48, MAX_EXPONENT = 9999 };
    char text[MAX_DIGITS + 24];
    size_t length = 0;
    long n_places = 0, exponent = 0;
    for (bool is_fraction = false; sees(rest, "-.0123456789");) {
        char c = take(rest);
        if (c == '.') {
            is_fraction = true;
        } else if (length < MAX_DIGITS) {
            text[length++] = c;
            n_places += is_fraction;
        }
    }
    bool is_negative = false;
    while (sees(rest, "eE+-"))
        is_negative |= take(rest) == '-';
    while (sees(rest, "0123456789"))
        exponent = (10 * exponent + take(rest) - '0') % MAX_EXPONENT;
    snprintf(text + length, sizeof text - length, "e%ld",
             (is_negative ? -exponent : exponent) - n_places);
    double value = strtod(text, NULL);
    uint64_t bits = 0;
    if (value != 0) /* Negative zero is zero. */
        memcpy(&bits, &value, sizeof bits);
    return hash_word(EMPTY_HASH, bits);
}

/* A raw string or a bare key of Gemma's notation, up to its `end`. */
static uint64_t hash_through(Text *rest, const char *end)
{
    uint64_t hash = hash_byte(EMPTY_HASH, '"');
    while (rest->length && !text_starts_with(*rest, text_of(end)))
        hash = hash_byte(hash, (uint8_t)take(rest));
    *rest = text_from(*rest, min_size(strlen(end), rest->length));
    return hash;
}

static void skip_separators(Text *rest)
{
    while (sees(rest, " \t\n,"))
        take(rest);
}

static bool hash_next(Text *rest, size_t depth, uint64_t *hash)
{
    while (sees(rest, " :"))
        take(rest);
    skip_separators(rest);
    if (text_starts_with(*rest, text_of(GEMMA_QUOTE))) {
        *rest = text_from(*rest, strlen(GEMMA_QUOTE));
        *hash = hash_through(rest, GEMMA_QUOTE);
        return true;
    }
    if (sees(rest, "\"'-0123456789")) {
        *hash = sees(rest, "\"'") ? hash_string(rest) : hash_number(rest);
        return true;
    }
    char first = take(rest);
    bool is_python = first == 'T' || first == 'F' || first == 'N'; /* True is true, None null. */
    *hash = hash_byte(EMPTY_HASH, (uint8_t)(is_python ? first - 'A' + 'a' : first));
    if (first != '[' && first != '{') {
        while (sees(rest, "aelnorsu")) /* The rest of true, false or null. */
            take(rest);
        return true;
    }
    for (skip_separators(rest); rest->length && !sees(rest, "]}"); skip_separators(rest)) {
        uint64_t key = 0, value;
        bool is_bare = first == '{' && !sees(rest, "\"<");
        if (is_bare)
            key = hash_through(rest, ":");
        if (depth == MAX_DEPTH || (first == '{' && !is_bare && !hash_next(rest, depth + 1, &key)) ||
            !hash_next(rest, depth + 1, &value))
            return false;
        /* A sum, because the order of an object's members does not matter. */
        *hash = first == '{' ? *hash + hash_word(key, value) : hash_word(*hash, value);
    }
    take(rest);
    return true;
}

bool hash_value(Text json, uint64_t *hash)
{
    return hash_next(&json, 0, hash);
}
