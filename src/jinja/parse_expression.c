/* Expressions, by recursive descent, from the tightest binding to the loosest. */
#include "jinja/syntax.h"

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

Node *parse_arguments(Parser *p)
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

Node *parse_filter(Parser *p, Node *subject)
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

Node *parse_disjunction(Parser *p)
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

Node *parse_expression(Parser *p)
{
    return nested(p, parse_choice);
}

Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *p))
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
