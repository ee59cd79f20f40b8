/* Cuts a template into lexemes, without the white space that its tags strip, and parses those into
 * a tree by recursive descent. */
#include "jinja/syntax.h"
#include "text/unicode.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <utf8proc.h>

typedef enum LexemeKind {
    LEXEME_END,
    LEXEME_TEXT,     /* What lies between tags. */
    LEXEME_CONSTANT, /* A string or a number. */
    LEXEME_NAME,
    LEXEME_SYMBOL, /* An operator, a bracket, or one of {{ }} {% %}. */
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    size_t line;
    Text spelling;
    Value value; /* Of a text or a constant. */
} Lexeme;

/* Strings and numbers, which templates spell as Python does. */

/* Reads the escape after a backslash. Returns its length, or 0 if the backslash is literal. */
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
        /* In rows.0.1, both numbers are indices. A tag's opening precedes every number, so the byte
         * before it exists. */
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

/* The result is NULL, or else ends with LEXEME_END, even after a failure. The caller frees it. */
static Lexeme *lex(Render *r, Text source)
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

/* The parser uses a Render's arena, limits and first failure. After a failure, it sees only
 * LEXEME_END. */
typedef struct Parser {
    Render *r;
    const Lexeme *at;
    size_t n_loops; /* The loops that enclose this place. */
    Node spare;     /* Stands in for a node that could not be allocated. */
} Parser;

static Node *parse_expression(Parser *p);
static Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *p));

/* ---- The cursor over the lexemes ---- */

static const Lexeme *parser_peek(const Parser *p, size_t ahead)
{
    static const Lexeme end = {LEXEME_END};
    const Lexeme *lexeme = p->r->status ? &end : p->at;
    for (; ahead && lexeme->kind != LEXEME_END; ahead--)
        lexeme++;
    return lexeme;
}

/* A name or a symbol. */
static bool parser_sees(const Parser *p, size_t ahead, const char *word)
{
    const Lexeme *lexeme = parser_peek(p, ahead);
    return lexeme->kind >= LEXEME_NAME && text_is(lexeme->spelling, word);
}

static bool parser_takes(Parser *p, const char *word)
{
    if (!parser_sees(p, 0, word))
        return false;
    p->r->line = p->at++->line;
    return true;
}

static void parser_fail(Parser *p, const char *expected)
{
    p->r->line = p->at->line;
    if (p->at->kind == LEXEME_END)
        render_fail(p->r, "expected %s, but the template ends", expected);
    else
        render_fail(p->r, "expected %s, but found \"%.*s\"", expected, TEXT_SHOWN(p->at->spelling));
}

static void parser_expect(Parser *p, const char *word)
{
    char quoted[32];
    if (!parser_takes(p, word)) {
        snprintf(quoted, sizeof quoted, "\"%s\"", word);
        parser_fail(p, quoted);
    }
}

static Text parser_expect_name(Parser *p)
{
    if (parser_peek(p, 0)->kind == LEXEME_NAME)
        return p->at++->spelling;
    parser_fail(p, "a name");
    return text_of("");
}

static Node *parser_node(Parser *p, NodeKind kind, Node *subject)
{
    Node *node = render_alloc(p->r, 1, sizeof *node);
    if (!node)
        node = &p->spare;
    *node = (Node){kind, .line = p->at->line, .subject = subject};
    return node;
}

/* Returns the new end. */
static Node **nodes_append(Node **end, Node *node)
{
    *end = node;
    return &node->next;
}

/* Expressions, from the tightest binding to the loosest. */

static Node *constant(Parser *p, Value value)
{
    Node *node = parser_node(p, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

/* Items up to `closing`, with commas between them and perhaps after. */
static Node *parse_items(Parser *p, Node *(*parse_item)(Parser *p), const char *closing)
{
    Node *first = NULL;
    for (Node **end = &first; !parser_sees(p, 0, closing);) {
        end = nodes_append(end, parse_item(p));
        if (!parser_takes(p, ","))
            break;
    }
    parser_expect(p, closing);
    return first;
}

static Node *parse_entry(Parser *p)
{
    Node *entry = parser_node(p, NODE_BINARY, parse_expression(p));
    parser_expect(p, ":");
    entry->operand = parse_expression(p);
    return entry;
}

static Node *parse_argument(Parser *p)
{
    Node *node;
    if (parser_sees(p, 0, "*") || parser_sees(p, 0, "**")) {
        node = parser_node(p, NODE_SPREAD, NULL);
        node->op = p->at++->spelling.length == 1 ? OPERATOR_MULTIPLY : OPERATOR_POWER;
    } else if (parser_sees(p, 1, "=")) {
        node = parser_node(p, NODE_KEYWORD, NULL);
        node->name = parser_expect_name(p);
        parser_expect(p, "=");
    } else {
        return parse_expression(p);
    }
    node->operand = parse_expression(p);
    return node;
}

/* None, unless a parenthesis follows. */
static Node *parse_arguments(Parser *p)
{
    return parser_takes(p, "(") ? parse_items(p, parse_argument, ")") : NULL;
}

static Node *parse_constant(Parser *p)
{
    Node *node = constant(p, p->at++->value);
    while (node->value.kind == KIND_STRING && parser_peek(p, 0)->kind == LEXEME_CONSTANT &&
           p->at->value.kind == KIND_STRING)
        node->value.string = string_join(p->r, node->value.string, p->at++->value.string);
    if (node->value.kind == KIND_STRING)
        node->value.string.home = NULL; /* Rendering must not write into the template. */
    return node;
}

static Node *parse_primary(Parser *p)
{
    if (parser_peek(p, 0)->kind == LEXEME_CONSTANT)
        return parse_constant(p);
    if (parser_takes(p, "true") || parser_takes(p, "True"))
        return constant(p, BOOLEAN(true));
    if (parser_takes(p, "false") || parser_takes(p, "False"))
        return constant(p, BOOLEAN(false));
    if (parser_takes(p, "none") || parser_takes(p, "None"))
        return constant(p, NONE);
    Node *node = parser_node(p, NODE_TUPLE, NULL);
    if (parser_takes(p, "(")) {
        node = parser_sees(p, 0, ")") ? node : parse_tuple(p, parse_expression);
        parser_expect(p, ")");
    } else if (parser_takes(p, "[")) {
        node->kind = NODE_LIST;
        node->items = parse_items(p, parse_expression, "]");
    } else if (parser_takes(p, "{")) {
        node->kind = NODE_DICT;
        node->items = parse_items(p, parse_entry, "}");
    } else if (parser_peek(p, 0)->kind == LEXEME_NAME) {
        node->kind = NODE_NAME;
        node->name = parser_expect_name(p);
    } else {
        parser_fail(p, "an expression");
    }
    return node;
}

static Node *parse_bound(Parser *p)
{
    return parser_sees(p, 0, ":") || parser_sees(p, 0, "]") ? constant(p, NONE)
                                                            : parse_expression(p);
}

static Node *parse_subscript(Parser *p, Node *subject)
{
    Node *node = parser_node(p, NODE_ITEM, subject), *first = parse_bound(p);
    if (parser_takes(p, ":")) {
        node->kind = NODE_SLICE;
        Node **end = nodes_append(nodes_append(&node->items, first), parse_bound(p));
        nodes_append(end, parser_takes(p, ":") ? parse_bound(p) : constant(p, NONE));
    } else {
        node->operand = first;
    }
    parser_expect(p, "]");
    return node;
}

static Node *parse_postfix(Parser *p, Node *node)
{
    for (;;) {
        if (parser_takes(p, "[")) {
            node = parse_subscript(p, node);
        } else if (parser_sees(p, 0, "(")) {
            node = parser_node(p, NODE_CALL, node);
            node->items = parse_arguments(p);
        } else if (!parser_takes(p, ".")) {
            return node;
        } else if (parser_peek(p, 0)->value.kind == KIND_INTEGER) {
            node = parser_node(p, NODE_ITEM, node);
            node->operand = parse_constant(p);
        } else {
            node = parser_node(p, NODE_ATTRIBUTE, node);
            node->name = parser_expect_name(p);
        }
    }
}

static Node *parse_filter(Parser *p, Node *subject)
{
    Node *node = parser_node(p, NODE_FILTER, subject);
    node->name = parser_expect_name(p);
    node->items = parse_arguments(p);
    return node;
}

/* One argument needs no parentheses: x is divisibleby 3. */
static bool sees_bare_argument(const Parser *p)
{
    LexemeKind kind = parser_peek(p, 0)->kind;
    if (kind == LEXEME_NAME)
        return !parser_sees(p, 0, "else") && !parser_sees(p, 0, "or") && !parser_sees(p, 0, "and");
    return kind == LEXEME_CONSTANT || parser_sees(p, 0, "[") || parser_sees(p, 0, "{");
}

static Node *parse_test(Parser *p, Node *subject)
{
    bool is_negated = parser_takes(p, "not");
    Node *node = parser_node(p, NODE_TEST, subject);
    node->name = parser_expect_name(p);
    node->items = sees_bare_argument(p) ? parse_postfix(p, parse_primary(p)) : parse_arguments(p);
    return is_negated ? parser_node(p, NODE_NOT, node) : node;
}

/* Calls `parse` one level deeper, if that is allowed. */
static Node *nested(Parser *p, Node *(*parse)(Parser *p))
{
    if (!render_descend(p->r))
        return &p->spare;
    Node *node = parse(p);
    p->r->depth--;
    return node;
}

static bool takes_operator(Parser *p, Operator first, Operator last, Operator *out)
{
    for (*out = first; *out <= last; (*out)++)
        if (parser_takes(p, operator_spelling(*out)))
            return true;
    return false;
}

static Node *parse_signed(Parser *p)
{
    Operator op;
    if (!takes_operator(p, OPERATOR_ADD, OPERATOR_SUBTRACT, &op))
        return parse_postfix(p, parse_primary(p));
    Node *node = parser_node(p, NODE_SIGN, nested(p, parse_signed));
    node->op = op;
    return node;
}

static Node *parse_filtered(Parser *p)
{
    for (Node *node = parse_signed(p);;) {
        if (parser_takes(p, "|"))
            node = parse_filter(p, node);
        else if (parser_takes(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

/* Unlike in Python, even ** groups from the left. */
static Node *parse_arithmetic(Parser *p, size_t level)
{
    static const Operator levels[][2] = {{OPERATOR_ADD, OPERATOR_SUBTRACT},
                                         {OPERATOR_JOIN, OPERATOR_JOIN},
                                         {OPERATOR_MULTIPLY, OPERATOR_MODULO},
                                         {OPERATOR_POWER, OPERATOR_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filtered(p);
    Node *node = parse_arithmetic(p, level + 1);
    for (Operator op; takes_operator(p, levels[level][0], levels[level][1], &op);) {
        node = parser_node(p, NODE_BINARY, node);
        node->op = op;
        node->operand = parse_arithmetic(p, level + 1);
    }
    return node;
}

static bool takes_comparison(Parser *p, Operator *out)
{
    *out = OPERATOR_NOT_IN;
    if (parser_sees(p, 1, "in") && parser_takes(p, "not"))
        return parser_takes(p, "in");
    return takes_operator(p, OPERATOR_EQUAL, OPERATOR_IN, out);
}

static Node *parse_comparison(Parser *p)
{
    Node *first = parse_arithmetic(p, 0), *links = NULL, **end = &links;
    for (Operator op; takes_comparison(p, &op);) {
        Node *link = parser_node(p, NODE_BINARY, NULL);
        link->op = op;
        link->operand = parse_arithmetic(p, 0);
        end = nodes_append(end, link);
    }
    if (!links)
        return first;
    Node *node = parser_node(p, NODE_COMPARE, first);
    node->items = links;
    return node;
}

static Node *parse_negation(Parser *p)
{
    return parser_takes(p, "not") ? parser_node(p, NODE_NOT, nested(p, parse_negation))
                                  : parse_comparison(p);
}

static Node *parse_logic(Parser *p, const char *word, NodeKind kind, Node *(*parse_side)(Parser *p))
{
    Node *node = parse_side(p);
    while (parser_takes(p, word)) {
        node = parser_node(p, kind, node);
        node->operand = parse_side(p);
    }
    return node;
}

static Node *parse_conjunction(Parser *p)
{
    return parse_logic(p, "and", NODE_AND, parse_negation);
}

/* An expression that leaves a following `if` alone. */
static Node *parse_disjunction(Parser *p)
{
    return parse_logic(p, "or", NODE_OR, parse_conjunction);
}

static Node *parse_choice(Parser *p)
{
    Node *node = parse_disjunction(p);
    while (parser_takes(p, "if")) {
        node = parser_node(p, NODE_CHOICE, node);
        node->condition = parse_disjunction(p);
        node->otherwise = parser_takes(p, "else") ? parse_expression(p) : constant(p, UNDEFINED);
    }
    return node;
}

static Node *parse_expression(Parser *p)
{
    return nested(p, parse_choice);
}

static Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *p))
{
    Node *first = nested(p, parse_item);
    if (!parser_sees(p, 0, ","))
        return first;
    Node *tuple = parser_node(p, NODE_TUPLE, NULL), **end = nodes_append(&tuple->items, first);
    while (parser_takes(p, ",") && !parser_sees(p, 0, ")") && !parser_sees(p, 0, "}}") &&
           !parser_sees(p, 0, "%}"))
        end = nodes_append(end, nested(p, parse_item));
    return tuple;
}

/* Statements. Each function begins after its keyword, and stops before its last %}. */

static Node *parse_statements(Parser *p);

static Node *parse_body(Parser *p)
{
    parser_takes(p, ":");
    parser_expect(p, "%}");
    return parse_statements(p);
}

static bool takes_tag(Parser *p, const char *keyword)
{
    return parser_sees(p, 1, keyword) && parser_takes(p, "{%") && parser_takes(p, keyword);
}

static void expect_tag(Parser *p, const char *keyword, const Node *opener)
{
    if (takes_tag(p, keyword))
        return;
    if (parser_takes(p, "{%"))
        parser_expect(p, keyword);
    p->r->line = opener->line;
    render_fail(p->r, "this block has no \"%s\"", keyword);
}

/* A body that runs apart from its surroundings, so that `break` cannot reach a loop there. */
static void parse_closed_body(Parser *p, Node *node, const char *end)
{
    size_t n_loops = p->n_loops;
    p->n_loops = 0;
    node->body = parse_body(p);
    p->n_loops = n_loops;
    expect_tag(p, end, node);
}

static Node *parse_if(Parser *p)
{
    Node *first = NULL, **place = &first;
    do {
        Node *branch = *place = parser_node(p, NODE_IF, NULL);
        branch->condition = parse_tuple(p, parse_disjunction);
        branch->body = parse_body(p);
        place = &branch->otherwise;
    } while (takes_tag(p, "elif"));
    if (takes_tag(p, "else"))
        *place = parse_body(p);
    expect_tag(p, "endif", first);
    return first;
}

static Node *parse_name(Parser *p)
{
    Node *node = parser_node(p, NODE_NAME, NULL);
    node->name = parser_expect_name(p);
    return node;
}

static Node *parse_target(Parser *p)
{
    if (parser_takes(p, "(")) {
        Node *tuple = parse_tuple(p, parse_target);
        parser_expect(p, ")");
        return tuple;
    }
    Node *node = parse_name(p);
    if (parser_takes(p, ".")) {
        node = parser_node(p, NODE_ATTRIBUTE, node);
        node->name = parser_expect_name(p);
    }
    return node;
}

static Node *parse_for(Parser *p)
{
    Node *node = parser_node(p, NODE_FOR, NULL);
    node->target = parse_tuple(p, parse_target);
    parser_expect(p, "in");
    node->subject = parse_tuple(p, parse_disjunction);
    if (parser_takes(p, "if"))
        node->condition = parse_expression(p);
    node->is_recursive = parser_takes(p, "recursive");
    p->n_loops++;
    node->body = parse_body(p);
    p->n_loops--;
    if (takes_tag(p, "else"))
        node->otherwise = parse_body(p);
    expect_tag(p, "endfor", node);
    return node;
}

/* A block as an expression: what it writes, through any filters. */
static Node *parse_capture(Parser *p, bool begins_with_filter, const char *end)
{
    Node *capture = parser_node(p, NODE_CAPTURE, NULL);
    Node *node = begins_with_filter ? parse_filter(p, capture) : capture;
    while (parser_takes(p, "|"))
        node = parse_filter(p, node);
    parse_closed_body(p, capture, end);
    return node;
}

static Node *parse_set(Parser *p)
{
    Node *node = parser_node(p, NODE_SET, NULL);
    node->target = parse_tuple(p, parse_target);
    node->subject =
        parser_takes(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, false, "endset");
    return node;
}

static Node *parse_filter_block(Parser *p)
{
    return parser_node(p, NODE_OUTPUT, parse_capture(p, true, "endfilter"));
}

/* transformers marks the assistant's words with this for training. It changes no text. */
static Node *parse_generation(Parser *p)
{
    return parser_node(p, NODE_OUTPUT, parse_capture(p, false, "endgeneration"));
}

static Node *parse_signature(Parser *p, Text name)
{
    Node *macro = parser_node(p, NODE_MACRO, NULL);
    macro->name = name;
    macro->items = parse_arguments(p);
    for (const Node *item = macro->items; item && !p->r->status; item = item->next)
        if (item->kind != NODE_NAME && item->kind != NODE_KEYWORD)
            render_fail(p->r, "the parameters of a macro must be names");
    return macro;
}

static Node *parse_macro(Parser *p)
{
    Node *node = parser_node(p, NODE_SET, NULL);
    node->target = parse_name(p);
    node->subject = parse_signature(p, node->target->name);
    parse_closed_body(p, node->subject, "endmacro");
    return node;
}

/* The block becomes a macro, which the call passes as `caller`. */
static Node *parse_call(Parser *p)
{
    Node *caller = parser_node(p, NODE_KEYWORD, NULL);
    caller->name = text_of("caller");
    caller->operand = parse_signature(p, caller->name);
    Node *call = parse_expression(p);
    if (call->kind != NODE_CALL)
        render_fail(p->r, "\"call\" must be followed by a call");
    caller->next = call->items;
    call->items = caller;
    parse_closed_body(p, caller->operand, "endcall");
    return parser_node(p, NODE_OUTPUT, call);
}

static Node *parse_with(Parser *p)
{
    Node *node = parser_node(p, NODE_WITH, NULL);
    for (Node **end = &node->items; !parser_sees(p, 0, "%}");) {
        Node *set = parser_node(p, NODE_SET, NULL);
        set->target = parse_target(p);
        parser_expect(p, "=");
        set->subject = parse_expression(p);
        end = nodes_append(end, set);
        if (!parser_takes(p, ","))
            break;
    }
    node->body = parse_body(p);
    expect_tag(p, "endwith", node);
    return node;
}

static Node *parse_jump(Parser *p, NodeKind kind)
{
    if (p->n_loops == 0)
        render_fail(p->r, "\"%s\" is outside any loop", kind == NODE_BREAK ? "break" : "continue");
    return parser_node(p, kind, NULL);
}

static Node *parse_break(Parser *p)
{
    return parse_jump(p, NODE_BREAK);
}

static Node *parse_continue(Parser *p)
{
    return parse_jump(p, NODE_CONTINUE);
}

/* Returns NULL at the end, and at a tag that begins no statement, such as the caller's "endif". */
static Node *parse_statement(Parser *p)
{
    static const struct {
        const char *keyword;
        Node *(*parse)(Parser *p);
    } statements[] = {
        {"if", parse_if},       {"for", parse_for},           {"set", parse_set},
        {"macro", parse_macro}, {"call", parse_call},         {"filter", parse_filter_block},
        {"with", parse_with},   {"continue", parse_continue}, {"generation", parse_generation},
        {"break", parse_break},
    };
    if (parser_peek(p, 0)->kind == LEXEME_TEXT) {
        Node *text = parser_node(p, NODE_CONSTANT, NULL);
        text->value = p->at++->value;
        return parser_node(p, NODE_OUTPUT, text);
    }
    if (parser_takes(p, "{{")) {
        Node *node = parser_node(p, NODE_OUTPUT, parse_tuple(p, parse_expression));
        parser_expect(p, "}}");
        return node;
    }
    for (size_t i = 0; i < COUNT_OF(statements); i++) {
        if (takes_tag(p, statements[i].keyword)) {
            Node *node = statements[i].parse(p);
            parser_expect(p, "%}");
            return node;
        }
    }
    return NULL;
}

static Node *parse_statements(Parser *p)
{
    Node *first = NULL, **end = &first;
    if (!render_descend(p->r))
        return NULL;
    for (Node *node; (node = parse_statement(p));)
        end = nodes_append(end, node);
    p->r->depth--;
    return first;
}

Node *parse_template(Render *r, Text source)
{
    Lexeme *lexemes = lex(r, source);
    if (!lexemes)
        return NULL;
    Parser p = {r, lexemes};
    Node *body = parse_statements(&p);
    if (parser_takes(&p, "{%"))
        parser_fail(&p, "a statement such as if, for, set or macro");
    free(lexemes);
    return r->status ? NULL : body;
}
