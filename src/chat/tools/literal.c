#include "chat/tools/literal.h"

#include "grammar/interner.h"
#include "text/unicode.h"

enum { DEEPEST = 47 }; /* With a call's arguments around it, json_take_value() still takes it. */

#define DIGITS "0123456789"

static void put(LiteralReader r, Text text)
{
    if (r.out && !(r.is_open && r.c->met_end))
        text_buffer_append(r.out, text);
}

static void copy_space(LiteralReader r)
{
    Text start = r.c->rest;
    skip_space(r.c);
    put(r, taken_since(r.c, start));
}

static bool take_hex(TextCursor *c, size_t n_digits, uint32_t *code)
{
    Text start = c->rest;
    for (size_t i = 0; i < n_digits; i++) {
        if (!next_is_one_of(c, "0123456789abcdefABCDEF"))
            return false;
        take_bytes(c, 1);
    }
    return text_to_number(taken_since(c, start), 16, code);
}

/* The backslashes of a string. As in Python, one that begins no escape stands for itself. But then
 * its writer may not have meant the others as escapes either, as in "C:\new\data". */
typedef struct Escapes {
    bool has_control, has_bare;
} Escapes;

static bool take_escape(LiteralReader r, Escapes *seen)
{
    TextCursor *c = r.c;
    Text start = c->rest;
    uint32_t code;
    take_bytes(c, 1);
    if (next_is_one_of(c, "\"\\/bfnrtu")) {
        char letter = take_bytes(c, 1).bytes[0];
        if (letter == 'u' && !take_hex(c, 4, &code))
            return false;
        seen->has_control |= strchr("bfnrt", letter) != NULL;
        put(r, taken_since(c, start));
    } else if (take_text(c, "'")) {
        put(r, text_of("'"));
    } else if (next_is_one_of(c, "xU")) {
        if (!take_hex(c, take_bytes(c, 1).bytes[0] == 'x' ? 2 : 8, &code) || code > 0x10ffff)
            return false;
        JsonEscape escape = json_escape((int32_t)code, JSON_LETTERED);
        put(r, text_of(escape.text));
    } else {
        /* Python gives these a meaning that a model seldom intends. */
        if (next_byte(c) < ' ' || next_is_one_of(c, "avN01234567"))
            return false;
        seen->has_bare = true;
        put(r, text_of("\\\\"));
    }
    return !(seen->has_control && seen->has_bare);
}

static bool take_string(LiteralReader r)
{
    TextCursor *c = r.c;
    char quote = take_bytes(c, 1).bytes[0];
    const char two_more[] = {quote, quote, '\0'};
    bool is_triple = take_text(c, two_more);
    put(r, text_of("\""));
    for (Escapes seen = {0};;) {
        size_t plain = 0;
        while (plain < c->rest.length && c->rest.bytes[plain] != quote &&
               !json_needs_escape((uint8_t)c->rest.bytes[plain]))
            plain++;
        put(r, take_bytes(c, plain));
        int byte = next_byte(c);
        if (byte < 0 || (byte == '\\' && !take_escape(r, &seen)))
            return false;
        if (byte == '\\')
            continue;
        take_bytes(c, 1);
        if (byte == quote && (!is_triple || take_text(c, two_more)))
            break;
        JsonEscape escape = json_escape(byte, JSON_LETTERED);
        put(r, text_of(byte == '\'' ? "'" : escape.text));
    }
    put(r, text_of("\""));
    return true;
}

/* The rest of a string of Gemma's, which has no escapes. */
static bool take_raw_string(LiteralReader r)
{
    TextCursor *c = r.c;
    put(r, text_of("\""));
    while (!take_text(c, GEMMA_QUOTE)) {
        int byte = next_byte(c);
        if (byte < 0)
            return false;
        size_t plain = 1;
        bool is_escaped = json_needs_escape((uint8_t)byte);
        while (!is_escaped && plain < c->rest.length && c->rest.bytes[plain] != GEMMA_QUOTE[0] &&
               !json_needs_escape((uint8_t)c->rest.bytes[plain]))
            plain++;
        Text run = take_bytes(c, plain);
        JsonEscape escape = json_escape(byte, JSON_LETTERED);
        put(r, is_escaped ? text_of(escape.text) : run);
    }
    put(r, text_of("\""));
    return true;
}

static bool opens_raw_string(LiteralReader r)
{
    return r.notation == NOTATION_GEMMA && take_text(r.c, GEMMA_QUOTE);
}

static void take_bare_key(LiteralReader r)
{
    Text start = r.c->rest;
    while (next_byte(r.c) >= ' ' && !next_is_one_of(r.c, NOT_IN_BARE_KEY))
        take_bytes(r.c, 1);
    Text key = taken_since(r.c, start);
    while (key.length && key.bytes[key.length - 1] == ' ')
        key.length--;
    put(r, text_of("\""));
    put(r, key);
    put(r, text_of("\""));
}

/* A number with underscores between its digits, such as 1_000. Otherwise the cursor stays. */
static bool take_grouped_number(LiteralReader r)
{
    TextCursor *c = r.c;
    Text start = c->rest;
    char plain[64];
    size_t length = 0;
    bool is_sound = true;
    while (is_sound && length < sizeof plain && next_is_one_of(c, "-+.eE_0123456789")) {
        char byte = take_bytes(c, 1).bytes[0];
        if (byte == '_')
            is_sound = length && strchr(DIGITS, plain[length - 1]) && next_is_one_of(c, DIGITS);
        else
            plain[length++] = byte;
    }
    Text number = {plain, length};
    bool found = is_sound && length < sizeof plain && length < taken_since(c, start).length &&
                 json_text_type(number, &(json_type){0});
    if (found)
        put(r, number);
    else
        c->rest = start;
    return found;
}

static bool take_scalar(LiteralReader r)
{
    static const char *const words[][2] = {
        {"true", "true"}, {"True", "true"}, {"false", "false"}, {"False", "false"},
        {"null", "null"}, {"None", "null"}, {"TRUE", "true"},   {"FALSE", "false"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (take_text(r.c, words[i][0])) {
            put(r, text_of(words[i][1]));
            return true;
        }
    if (take_grouped_number(r))
        return true;
    Text number;
    if (!next_is_one_of(r.c, "-0123456789") || !json_take_value(r.c, &number))
        return false;
    put(r, number);
    return true;
}

/* Python's keys may be numbers, which JSON writes as strings. */
static bool take_key(LiteralReader r)
{
    Text start = r.c->rest;
    if (opens_raw_string(r)) {
        if (!take_raw_string(r))
            return false;
    } else if (r.notation == NOTATION_GEMMA && !next_is_one_of(r.c, "\"'")) {
        take_bare_key(r);
    } else if (take_run(r.c, DIGITS)) {
        put(r, text_of("\""));
        put(r, taken_since(r.c, start));
        put(r, text_of("\""));
    } else if (!next_is_one_of(r.c, "\"'") || !take_string(r)) {
        return false;
    }
    copy_space(r);
    if (!take_text(r.c, ":"))
        return false;
    put(r, text_of(":"));
    copy_space(r);
    return true;
}

/* Whether the brace that has just been taken opens a set: its first item is no key. */
static bool opens_set(TextCursor *c)
{
    Text start = c->rest;
    LiteralReader skipper = {c};
    skip_space(c);
    bool is_set = next_is_one_of(c, "(");
    if (next_is_one_of(c, "\"'") ? take_string(skipper) : take_scalar(skipper)) {
        skip_space(c);
        is_set = next_is_one_of(c, ",}");
    }
    c->rest = start;
    return is_set;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than DEEPEST. */
static bool take_value(LiteralReader r, size_t depth)
{
    TextCursor *c = r.c;
    if (next_is_one_of(c, "\"'"))
        return take_string(r);
    if (opens_raw_string(r))
        return take_raw_string(r);
    if (!next_is_one_of(c, "{[("))
        return take_scalar(r);
    char bracket = take_bytes(c, 1).bytes[0];
    const char *end = bracket == '{' ? "}" : bracket == '[' ? "]" : ")";
    bool is_object = bracket == '{' &&
                     ((depth == 0 && r.is_object) || r.notation == NOTATION_GEMMA || !opens_set(c));
    put(r, text_of(is_object ? "{" : "["));
    copy_space(r);
    for (size_t count = 0; !take_text(c, end); count++) {
        if (depth == DEEPEST || (is_object && !take_key(r)) || !take_value(r, depth + 1))
            return false;
        copy_space(r);
        Text comma = c->rest;
        if (take_text(c, ",")) {
            skip_space(c);
            if (!next_is_one_of(c, end))
                put(r, taken_since(c, comma));
        } else if (!next_is_one_of(c, end) || (bracket == '(' && count == 0)) {
            return false; /* Without a comma, (1) is no tuple. */
        }
    }
    put(r, text_of(is_object ? "}" : "]"));
    return true;
}

bool take_literal(LiteralReader r)
{
    skip_space(r.c);
    return take_value(r, 0);
}

static bool write_whole(TextBuffer *out, Text text, json_type *type)
{
    size_t start = out->length;
    TextCursor c = {text};
    bool found = take_literal((LiteralReader){&c, out});
    skip_space(&c);
    if (found && c.rest.length == 0 && !out->failed &&
        json_text_type(text_from(text_buffer_view(out), start), type))
        return true;
    out->length = min_size(start, out->length);
    return false;
}

bool write_literal(TextBuffer *out, Text text, bool unquotes, json_type *type)
{
    size_t start = out->length;
    if (!write_whole(out, text, type))
        return false;
    if (!unquotes || *type != json_type_string)
        return true;
    TextBuffer held = {0};
    bool found = json_unquote(&held, text_from(text_buffer_view(out), start));
    out->length = start;
    out->failed |= held.failed;
    found = found && write_whole(out, text_buffer_view(&held), type);
    text_buffer_free(&held);
    return found;
}

bool has_repeated_key(Text json, bool *lacks_memory)
{
    TextCursor c = {json};
    Interner keys = {0}; /* Each is where its object begins, and then its text. */
    TextBuffer key = {0};
    size_t starts[DEEPEST + 3] = {0}, depth = 0;
    bool found = false;
    while (!found && !key.failed && c.rest.length) {
        Text string;
        if (!next_is_one_of(&c, "\"") || !json_take_value(&c, &string)) {
            int byte = c.rest.length ? take_bytes(&c, 1).bytes[0] : 0;
            if (byte == '{' && depth + 1 < COUNT_OF(starts))
                starts[++depth] = c.rest.length;
            depth -= byte == '}' && depth;
        } else if (take_after_space(&c, ":")) {
            key.length = 0;
            text_buffer_append(&key, (Text){(const char *)&starts[depth], sizeof *starts});
            json_unquote(&key, string);
            size_t n_known = keys.count;
            uint32_t number = 0;
            key.failed = key.failed || !intern(&keys, key.bytes, key.length, &number);
            found = number < n_known;
        }
    }
    *lacks_memory |= key.failed;
    text_buffer_free(&key);
    interner_free(&keys);
    return found;
}
