/* Cuts a template into lexemes, and drops the white space that its tags claim. */
#include "jinja/syntax.h"
#include "text/unicode.h"

#include <ctype.h>
#include <errno.h>
#include <utf8proc.h>

/* Strings and numbers, which templates spell as Python does. */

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

/* Reads the string at the start of `text`, and returns its length there. */
static size_t lex_string(Render *r, Text text, Value *out)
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

/* Reads the number at the start of `text`, and returns its length there. */
static size_t lex_number(Render *r, Text text, Value *out)
{
    static const char decimal[] = "0123456789_";
    size_t start = 0, whole_end = skip_all(text, 0, decimal), end = whole_end;
    int base = 10;
    if (text.bytes[0] == '0' && is_one_of(text, 1, "xXoObB")) {
        base = is_one_of(text, 1, "xX") ? 16 : is_one_of(text, 1, "oO") ? 8 : 2;
        start = 2;
        whole_end = end = skip_all(text, start, "0123456789abcdefABCDEF_");
    /* In rows.0.1, both numbers are indices. A tag's opening precedes every number, so the byte before it exists. */
    } else if (text.bytes[-1] != '.') {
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

/* ---- Tags and words ---- */

typedef struct Lexer {
    Render *r;
    Text source;
    size_t at;
    Lexeme *lexemes;
    size_t count, capacity;
} Lexer;

static Text rest(const Lexer *l)
{
    return text_from(l->source, l->at);
}

static char byte_at(const Lexer *l, size_t at)
{
    return (char)(at < l->source.length ? l->source.bytes[at] : 0);
}

static void advance_to(Lexer *l, size_t end)
{
    for (; l->at < end; l->at++)
        l->r->line += l->source.bytes[l->at] == '\n';
}

static bool takes(Lexer *l, const char *text)
{
    bool found = text_starts_with(rest(l), text_of(text));
    if (found)
        advance_to(l, l->at + strlen(text));
    return found;
}

static size_t after_space(const Lexer *l, size_t at)
{
    while (at < l->source.length && is_python_space(utf8_first(text_from(l->source, at)).code))
        at += utf8_first(text_from(l->source, at)).length;
    return at;
}

/* Appends a lexeme, and keeps room for the final LEXEME_END. */
static void emit(Lexer *l, LexemeKind kind, Text spelling, Value value)
{
    if (RESERVE(l->lexemes, l->capacity, l->count + 2))
        l->lexemes[l->count++] = (Lexeme){kind, l->r->line, spelling, value};
    else if (!l->r->status)
        l->r->status = FAIL_MEMORY(l->r->err);
}

/* Emits the text before the tag at `tag`, and moves past its opening. A statement or a comment
 * takes the indentation of its line; "-" takes all white space, and "+" none. */
static void open_tag(Lexer *l, size_t tag)
{
    Text text = text_slice(l->source, l->at, tag);
    char sign = byte_at(l, tag + 2);
    if (sign == '-') {
        text = string_strip(l->r, (String){text}, NONE, false, true).text;
    } else if (sign != '+' && tag < l->source.length && byte_at(l, tag + 1) != '{') {
        size_t line = tag;
        while (line > l->at && byte_at(l, line - 1) != '\n')
            line--;
        if ((line == 0 || byte_at(l, line - 1) == '\n') && after_space(l, line) == tag)
            text.length = line - l->at;
    }
    if (text.length)
        emit(l, LEXEME_TEXT, text, own_string(l->r, text));
    advance_to(l, min_size(tag + 2 + (sign == '-' || sign == '+'), l->source.length));
}

/* Moves past `closing` if it is next. A statement or a comment takes one line break with it. */
static bool close_tag(Lexer *l, const char *closing, bool takes_line_break)
{
    char sign = byte_at(l, l->at);
    size_t at = l->at + (sign == '-' || (sign == '+' && takes_line_break));
    if (!text_starts_with(text_from(l->source, at), text_of(closing)))
        return false;
    advance_to(l, sign == '-' ? after_space(l, at + 2) : at + 2);
    if (takes_line_break && sign != '+')
        takes(l, "\n");
    return true;
}

static void lex_comment(Lexer *l)
{
    size_t end = text_find(l->source, text_of("#}"), l->at);
    if (end == SIZE_MAX) {
        render_fail(l->r, "a comment is never closed");
        return;
    }
    bool has_sign = end > l->at && (byte_at(l, end - 1) == '-' || byte_at(l, end - 1) == '+');
    advance_to(l, end - has_sign);
    close_tag(l, "#}", true);
}

/* If the statement whose inside begins at `at` is just `word`, where its closing begins; else 0. */
static size_t bare_statement(const Lexer *l, size_t at, const char *word)
{
    at = after_space(l, at);
    if (!text_starts_with(text_from(l->source, at), text_of(word)))
        return 0;
    at = after_space(l, at + strlen(word));
    size_t closing = at + (byte_at(l, at) == '-' || byte_at(l, at) == '+');
    return byte_at(l, closing) == '%' && byte_at(l, closing + 1) == '}' ? at : 0;
}

static void lex_raw(Lexer *l)
{
    advance_to(l, bare_statement(l, l->at, "raw"));
    close_tag(l, "%}", false);
    for (size_t tag = l->at; (tag = text_find(l->source, text_of("{%"), tag)) != SIZE_MAX; tag++) {
        char sign = byte_at(l, tag + 2);
        size_t closing = bare_statement(l, tag + 2 + (sign == '-' || sign == '+'), "endraw");
        if (closing) {
            open_tag(l, tag);
            advance_to(l, closing);
            close_tag(l, "%}", true);
            return;
        }
    }
    render_fail(l->r, "\"raw\" has no \"endraw\"");
}

static size_t name_length(Text text)
{
    size_t length = 0;
    while (length < text.length && unicode_is_word(utf8_first(text_from(text, length)).code))
        length += utf8_first(text_from(text, length)).length;
    return length;
}

static size_t symbol_length(Text text)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    static const char singles[] = "+-*/%~<>=()[]{},.:|";
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (text_starts_with(text, text_of(pairs[i])))
            return 2;
    return memchr(singles, text.bytes[0], sizeof singles - 1) ? 1 : 0;
}

static void lex_word(Lexer *l)
{
    Text text = rest(l);
    LexemeKind kind = LEXEME_CONSTANT;
    Value value = UNDEFINED;
    size_t length;
    if (text.bytes[0] == '"' || text.bytes[0] == '\'') {
        length = lex_string(l->r, text, &value);
    } else if (isdigit((unsigned char)text.bytes[0])) {
        length = lex_number(l->r, text, &value);
    } else {
        kind = name_length(text) ? LEXEME_NAME : LEXEME_SYMBOL;
        length = kind == LEXEME_NAME ? name_length(text) : symbol_length(text);
    }
    if (length == 0)
        render_fail(l->r, "unexpected character %.*s", (int)utf8_first(text).length, text.bytes);
    emit(l, kind, text_slice(text, 0, length), value);
    advance_to(l, l->at + length);
}

static void lex_tag(Lexer *l, bool is_statement)
{
    const char *opening = is_statement ? "{%" : "{{", *closing = is_statement ? "%}" : "}}";
    size_t line = l->r->line, n_braces = 0; /* The }} that ends two mappings ends no tag. */
    emit(l, LEXEME_SYMBOL, text_of(opening), UNDEFINED);
    while (!l->r->status) {
        advance_to(l, after_space(l, l->at));
        size_t last_line = l->r->line;
        if (l->at == l->source.length) {
            l->r->line = line;
            render_fail(l->r, "%s is never closed by %s", opening, closing);
        } else if (n_braces == 0 && close_tag(l, closing, is_statement)) {
            emit(l, LEXEME_SYMBOL, text_of(closing), UNDEFINED);
            l->lexemes[l->count - 1].line = last_line;
            return;
        } else {
            n_braces += byte_at(l, l->at) == '{';
            n_braces -= byte_at(l, l->at) == '}' && n_braces;
            lex_word(l);
        }
    }
}

static size_t next_tag(const Lexer *l)
{
    size_t at = l->at;
    for (; at < l->source.length; at++) {
        char second = byte_at(l, at + 1);
        if (byte_at(l, at) == '{' && (second == '{' || second == '%' || second == '#'))
            break;
    }
    return at;
}

Lexeme *jinja_lex(Render *r, Text source)
{
    Lexer l = {r, source};
    if (!RESERVE(l.lexemes, l.capacity, 1)) {
        r->status = FAIL_MEMORY(r->err);
        return NULL;
    }
    r->line = 1;
    if (utf8_valid_length(source) < source.length) {
        advance_to(&l, utf8_valid_length(source));
        render_fail(r, "this is not UTF-8; save the template as that");
    }
    while (l.at < source.length && !r->status) {
        size_t tag = next_tag(&l);
        char kind = byte_at(&l, tag + 1);
        open_tag(&l, tag);
        if (kind == '#')
            lex_comment(&l);
        else if (kind == '%' && bare_statement(&l, l.at, "raw"))
            lex_raw(&l);
        else if (kind)
            lex_tag(&l, kind == '%');
    }
    l.lexemes[l.count] = (Lexeme){LEXEME_END, r->line, text_of("")};
    return l.lexemes;
}
