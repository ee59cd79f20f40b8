/* Cuts a template into lexemes, and drops the white space that its tags claim. */
#include "jinja/syntax.h"
#include "text/unicode.h"

#include <ctype.h>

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

/* There is always room for the end. */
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
