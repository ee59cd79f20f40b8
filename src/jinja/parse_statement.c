/* Statements. Each parser begins after its keyword, and ends before the last %} of its own. */
#include "jinja/syntax.h"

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

/* NULL at the end, and at a tag that begins no statement: it should be the caller's. */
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

Node *parse_template(Parser *p)
{
    Node *body = parse_statements(p);
    if (parser_takes(p, "{%"))
        parser_fail(p, "a statement such as if, for, set or macro");
    return body;
}
