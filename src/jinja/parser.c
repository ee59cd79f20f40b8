/* Parses lexemes into a tree, by recursive descent. */
#include "jinja/syntax.h"

#include <stdio.h>

/* The parser uses a Render's arena, limits and first failure. After a failure, it sees only LEXEME_END. */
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

Node *parse_template(Render *r, const Lexeme *lexemes)
{
    Parser parser = {r, lexemes}, *p = &parser;
    Node *body = parse_statements(p);
    if (parser_takes(p, "{%"))
        parser_fail(p, "a statement such as if, for, set or macro");
    return r->status ? NULL : body;
}
