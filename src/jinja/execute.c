/* Statements, and the scopes that they open. An `if` opens none. */
#include "jinja/interpret.h"

Scope *scope_create(Render *r, Scope *outer)
{
    Scope *scope = render_alloc(r, 1, sizeof *scope);
    if (scope)
        scope->outer = outer;
    return scope;
}

static void define(Render *r, Scope *scope, Text name, Value value)
{
    dict_set(r, &scope->names, string_of_data(name), value);
}

static void assign(Render *r, Scope *scope, const Node *target, Value value)
{
    if (target->kind == NODE_NAME) {
        define(r, scope, target->name, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        Value holder = jinja_evaluate(r, scope, target->subject);
        if (holder.kind == KIND_NAMESPACE)
            dict_set(r, holder.attributes, string_of_data(target->name), value);
        else
            render_fail_type(r, "a namespace to set an attribute of", holder);
    } else {
        List parts = expect_iterable(r, value);
        size_t count = 0;
        for (const Node *part = target->items; part; part = part->next, count++)
            if (count < parts.count)
                assign(r, scope, part, parts.items[count]);
        if (count != parts.count)
            render_fail(r, "cannot unpack %zu values into %zu names", parts.count, count);
    }
}

/* The loop's filter comes first, so that loop.last and loop.length know of it. */
static List chosen_items(Render *r, Scope *scope, const Node *node, Value iterable)
{
    List all = expect_iterable(r, iterable), chosen = {0};
    if (!node->condition)
        return all;
    FOR_ITEMS (r, item, all) {
        assign(r, scope, node->target, *item);
        if (value_is_true(jinja_evaluate(r, scope, node->condition)))
            list_append(r, &chosen, *item);
    }
    return chosen;
}

static Flow run_loop(Render *r, Loop start, Value iterable, Writer *out)
{
    const Node *node = start.node;
    Scope *scope = scope_create(r, start.outer);
    Loop *loop = render_alloc(r, 1, sizeof *loop);
    if (!scope || !loop)
        return FLOW_ON;
    *loop = start;
    loop->items = chosen_items(r, scope, node, iterable);
    bool reached_end = false; /* Of the body. Jinja runs `else` unless some pass did. */
    FOR_ITEMS (r, item, loop->items) {
        loop->index = (size_t)(item - loop->items.items);
        scope->names.count = 0; /* What one pass sets, the next does not see. */
        define(r, scope, text_of("loop"), (Value){KIND_LOOP, .loop = loop});
        assign(r, scope, node->target, *item);
        Flow flow = jinja_execute(r, scope, node->body, out);
        if (flow == FLOW_BREAK)
            break;
        reached_end |= flow == FLOW_ON;
    }
    scope->names.count = 0;
    return reached_end ? FLOW_ON : jinja_execute(r, scope, node->otherwise, out);
}

Value call_loop(Render *r, const Loop *loop, Arguments arguments)
{
    if (!loop->node->is_recursive || arguments.positional.count != 1)
        return render_fail(r, "only a loop marked \"recursive\" can be called, with one argument");
    Writer out = {0};
    run_loop(r, (Loop){loop->node, loop->outer, .depth = loop->depth + 1},
             arguments.positional.items[0], &out);
    return STRING(writer_string(&out));
}

/* A default may use the parameters before it. */
static size_t bind_macro_parameters(Render *r, Scope *scope, const Node *macro, Arguments arguments)
{
    size_t count = 0;
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next, count++) {
        const Value *given = count < arguments.positional.count
                                 ? &arguments.positional.items[count]
                                 : dict_find(r, arguments.named, string_of_data(parameter->name));
        Value value = {KIND_UNDEFINED, .missing = parameter->name};
        if (given || parameter->kind == NODE_KEYWORD)
            value = given ? *given : jinja_evaluate(r, scope, parameter->operand);
        define(r, scope, parameter->name, value);
    }
    return count;
}

Value call_macro(Render *r, Value macro, Arguments arguments)
{
    Scope *scope = scope_create(r, macro.macro.outer);
    if (!scope)
        return UNDEFINED;
    List more = {0};
    Dict more_named = {0};
    size_t n_parameters = bind_macro_parameters(r, scope, macro.macro.node, arguments);
    for (size_t i = n_parameters; i < arguments.positional.count; i++)
        list_append(r, &more, arguments.positional.items[i]);
    for (size_t i = 0; i < arguments.named.count; i++) {
        Entry entry = arguments.named.entries[i];
        if (text_is(expect_string(r, entry.key).text, "caller"))
            dict_set(r, &scope->names, entry.key, entry.value);
        else if (!dict_find(r, scope->names, entry.key))
            dict_append(r, &more_named, entry.key, entry.value);
    }
    define(r, scope, text_of("varargs"), LIST(more, FLAVOUR_TUPLE));
    define(r, scope, text_of("kwargs"), DICT(more_named));
    return jinja_capture(r, scope, macro.macro.node->body);
}

static Flow run_with(Render *r, Scope *outer, const Node *node, Writer *out)
{
    Scope *scope = scope_create(r, outer);
    for (const Node *set = node->items; scope && set; set = set->next)
        assign(r, scope, set->target, jinja_evaluate(r, outer, set->subject));
    return jinja_execute(r, scope, node->body, out);
}

static Flow execute_node(Render *r, Scope *scope, const Node *node, Writer *out)
{
    switch (node->kind) {
    case NODE_OUTPUT:
        write_value(r, out, jinja_evaluate(r, scope, node->subject));
        return FLOW_ON;
    case NODE_SET:
        assign(r, scope, node->target, jinja_evaluate(r, scope, node->subject));
        return FLOW_ON;
    case NODE_IF: {
        bool holds = value_is_true(jinja_evaluate(r, scope, node->condition));
        return jinja_execute(r, scope, holds ? node->body : node->otherwise, out);
    }
    case NODE_FOR:
        return run_loop(r, (Loop){node, scope}, jinja_evaluate(r, scope, node->subject), out);
    case NODE_WITH:
        return run_with(r, scope, node, out);
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

Flow jinja_execute(Render *r, Scope *scope, const Node *first, Writer *out)
{
    Flow flow = FLOW_ON;
    size_t outer_line = r->line;
    if (!scope || !render_descend(r))
        return flow;
    for (const Node *node = first; node && flow == FLOW_ON && !r->status; node = node->next) {
        r->line = node->line;
        flow = execute_node(r, scope, node, out);
    }
    r->depth--;
    r->line = outer_line;
    return flow;
}

Value jinja_capture(Render *r, Scope *scope, const Node *first)
{
    Writer out = {0};
    jinja_execute(r, scope, first, &out);
    return STRING(writer_string(&out));
}
