/* Expressions. */
#include "jinja/interpret.h"

static Value look_up(Render *r, const Scope *scope, Text name)
{
    for (; scope; scope = scope->outer) {
        const Value *value = dict_find(r, scope->names, string_of_data(name));
        if (value)
            return *value;
    }
    const Builtin *global = builtin_find(jinja_globals, name);
    return global ? (Value){KIND_BUILTIN, .builtin = {global}}
                  : (Value){KIND_UNDEFINED, .missing = name};
}

static Value evaluate_list(Render *r, Scope *scope, const Node *node)
{
    List list = {0};
    for (const Node *item = node->items; item; item = item->next)
        list_append(r, &list, jinja_evaluate(r, scope, item));
    return LIST(list, node->kind == NODE_TUPLE ? FLAVOUR_TUPLE : FLAVOUR_PLAIN);
}

static Value evaluate_dict(Render *r, Scope *scope, const Node *node)
{
    Dict dict = {0};
    for (const Node *item = node->items; item; item = item->next) {
        Value key = jinja_evaluate(r, scope, item->subject);
        dict_set(r, &dict, key, jinja_evaluate(r, scope, item->operand));
    }
    return DICT(dict);
}

static void add_argument(Render *r, Scope *scope, const Node *node, Arguments *arguments)
{
    bool is_plain = node->kind != NODE_KEYWORD && node->kind != NODE_SPREAD;
    Value value = jinja_evaluate(r, scope, is_plain ? node : node->operand);
    if (is_plain)
        list_append(r, &arguments->positional, value);
    else if (node->kind == NODE_KEYWORD)
        dict_set(r, &arguments->named, own_string(r, node->name), value);
    else if (node->op == OPERATOR_MULTIPLY)
        list_extend(r, &arguments->positional, expect_iterable(r, value));
    else if (value.kind != KIND_DICT)
        render_fail_type(r, "a mapping after **", value);
    else
        for (size_t i = 0; i < value.dict.count; i++)
            dict_set(r, &arguments->named, value.dict.entries[i].key, value.dict.entries[i].value);
}

static Value call_value(Render *r, Value callee, Arguments arguments)
{
    if (callee.kind == KIND_MACRO)
        return call_macro(r, callee, arguments);
    if (callee.kind == KIND_LOOP)
        return call_loop(r, callee.loop, arguments);
    if (callee.kind != KIND_BUILTIN)
        return render_fail_type(r, "something to call", callee);
    Value self = callee.builtin.self ? *callee.builtin.self : UNDEFINED;
    if (self.kind == KIND_STRING)
        render_scan(r, self.string.text);
    return builtin_call(r, callee.builtin.function, self, arguments);
}

/* A call, a filter or a test. */
static Value evaluate_call(Render *r, Scope *scope, const Node *node, Value subject)
{
    Value room[2]; /* Most calls then take nothing from the arena. */
    Arguments arguments = {{room, 0, COUNT_OF(room)}};
    for (const Node *item = node->items; item; item = item->next)
        add_argument(r, scope, item, &arguments);
    if (node->kind == NODE_FILTER)
        return apply_filter(r, node->name, subject, arguments);
    if (node->kind == NODE_TEST)
        return BOOLEAN(apply_test(r, node->name, subject, arguments));
    return call_value(r, subject, arguments);
}

static Value evaluate_slice(Render *r, Scope *scope, const Node *bound, Value subject)
{
    Value start = jinja_evaluate(r, scope, bound), stop = jinja_evaluate(r, scope, bound->next);
    return value_slice(r, subject, start, stop, jinja_evaluate(r, scope, bound->next->next));
}

static Value evaluate_comparison(Render *r, Scope *scope, const Node *link, Value left)
{
    for (; link; link = link->next) {
        Value right = jinja_evaluate(r, scope, link->operand);
        if (!value_is_true(operator_apply(r, link->op, left, right)))
            return BOOLEAN(false);
        left = right;
    }
    return BOOLEAN(true);
}

/* The nodes that begin by evaluating their subject. */
static Value evaluate_on(Render *r, Scope *scope, const Node *node, Value subject)
{
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(r, subject, node->name);
    case NODE_ITEM:
        return value_item(r, subject, jinja_evaluate(r, scope, node->operand));
    case NODE_SLICE:
        return evaluate_slice(r, scope, node->items, subject);
    case NODE_NOT:
        return BOOLEAN(!value_is_true(subject));
    case NODE_SIGN:
        if (!value_is_number(subject))
            return render_fail_type(r, "a number after a sign", subject);
        return operator_apply(r, OPERATOR_MULTIPLY, INTEGER(node->op == OPERATOR_ADD ? 1 : -1),
                              subject);
    case NODE_AND:
    case NODE_OR:
        return value_is_true(subject) == (node->kind == NODE_OR)
                   ? subject
                   : jinja_evaluate(r, scope, node->operand);
    case NODE_BINARY:
        return operator_apply(r, node->op, subject, jinja_evaluate(r, scope, node->operand));
    case NODE_COMPARE:
        return evaluate_comparison(r, scope, node->items, subject);
    default:
        return evaluate_call(r, scope, node, subject);
    }
}

static Value evaluate_node(Render *r, Scope *scope, const Node *node)
{
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->value;
    case NODE_NAME:
        return look_up(r, scope, node->name);
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(r, scope, node);
    case NODE_DICT:
        return evaluate_dict(r, scope, node);
    case NODE_CHOICE: {
        bool holds = value_is_true(jinja_evaluate(r, scope, node->condition));
        return jinja_evaluate(r, scope, holds ? node->subject : node->otherwise);
    }
    case NODE_CAPTURE:
        return jinja_capture(r, scope_create(r, scope), node->body);
    case NODE_MACRO:
        return (Value){KIND_MACRO, .macro = {node, scope}};
    default:
        return evaluate_on(r, scope, node, jinja_evaluate(r, scope, node->subject));
    }
}

Value jinja_evaluate(Render *r, Scope *scope, const Node *node)
{
    size_t outer_line = r->line;
    r->line = node->line;
    if (!render_descend(r))
        return UNDEFINED;
    Value value = evaluate_node(r, scope, node);
    r->depth--;
    r->line = outer_line;
    return r->status ? UNDEFINED : value;
}
