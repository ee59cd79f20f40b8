/* Walks a template's tree. */
#include "base/machine.h"
#include "jinja/builtins.h"
#include "jinja/syntax.h"

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Value evaluate(Render *r, Scope *scope, const Node *node);
static Flow execute(Render *r, Scope *scope, const Node *first, Writer *out);
static Value capture(Render *r, Scope *scope, const Node *first);
static Value call_macro(Render *r, Value macro, Arguments arguments);
static Value call_loop(Render *r, const Loop *loop, Arguments arguments);

/* Expressions */

/* Returns NULL after a failure. A macro keeps the scope that it was defined in, so scopes live in
 * the arena. */
static Scope *scope_create(Render *r, Scope *outer)
{
    Scope *scope = render_alloc(r, 1, sizeof *scope);
    if (scope)
        scope->outer = outer;
    return scope;
}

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
        list_append(r, &list, evaluate(r, scope, item));
    return LIST(list, node->kind == NODE_TUPLE ? FLAVOUR_TUPLE : FLAVOUR_PLAIN);
}

static Value evaluate_dict(Render *r, Scope *scope, const Node *node)
{
    Dict dict = {0};
    for (const Node *item = node->items; item; item = item->next) {
        Value key = evaluate(r, scope, item->subject);
        dict_set(r, &dict, key, evaluate(r, scope, item->operand));
    }
    return DICT(dict);
}

static void add_argument(Render *r, Scope *scope, const Node *node, Arguments *arguments)
{
    bool is_plain = node->kind != NODE_KEYWORD && node->kind != NODE_SPREAD;
    Value value = evaluate(r, scope, is_plain ? node : node->operand);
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
    Value start = evaluate(r, scope, bound), stop = evaluate(r, scope, bound->next);
    return value_slice(r, subject, start, stop, evaluate(r, scope, bound->next->next));
}

static Value evaluate_comparison(Render *r, Scope *scope, const Node *link, Value left)
{
    for (; link; link = link->next) {
        Value right = evaluate(r, scope, link->operand);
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
        return value_item(r, subject, evaluate(r, scope, node->operand));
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
                   : evaluate(r, scope, node->operand);
    case NODE_BINARY:
        return operator_apply(r, node->op, subject, evaluate(r, scope, node->operand));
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
        bool holds = value_is_true(evaluate(r, scope, node->condition));
        return evaluate(r, scope, holds ? node->subject : node->otherwise);
    }
    case NODE_CAPTURE:
        return capture(r, scope_create(r, scope), node->body);
    case NODE_MACRO:
        return (Value){KIND_MACRO, .macro = {node, scope}};
    default:
        return evaluate_on(r, scope, node, evaluate(r, scope, node->subject));
    }
}

static Value evaluate(Render *r, Scope *scope, const Node *node)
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

/* Statements, and the scopes that they open. An `if` opens none. */

static void define(Render *r, Scope *scope, Text name, Value value)
{
    dict_set(r, &scope->names, string_of_data(name), value);
}

static void assign(Render *r, Scope *scope, const Node *target, Value value)
{
    if (target->kind == NODE_NAME) {
        define(r, scope, target->name, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        Value holder = evaluate(r, scope, target->subject);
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

/* The loop's condition is applied first, so that loop.last and loop.length count only the items
 * that pass. */
static List chosen_items(Render *r, Scope *scope, const Node *node, Value iterable)
{
    List all = expect_iterable(r, iterable), chosen = {0};
    if (!node->condition)
        return all;
    FOR_ITEMS (r, item, all) {
        assign(r, scope, node->target, *item);
        if (value_is_true(evaluate(r, scope, node->condition)))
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
    bool reached_end = false; /* Jinja runs `else` unless some pass reached the body's end. */
    FOR_ITEMS (r, item, loop->items) {
        loop->index = (size_t)(item - loop->items.items);
        scope->names.count = 0; /* What one pass sets, the next does not see. */
        define(r, scope, text_of("loop"), (Value){KIND_LOOP, .loop = loop});
        assign(r, scope, node->target, *item);
        Flow flow = execute(r, scope, node->body, out);
        if (flow == FLOW_BREAK)
            break;
        reached_end |= flow == FLOW_ON;
    }
    scope->names.count = 0;
    return reached_end ? FLOW_ON : execute(r, scope, node->otherwise, out);
}

static Value call_loop(Render *r, const Loop *loop, Arguments arguments)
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
            value = given ? *given : evaluate(r, scope, parameter->operand);
        define(r, scope, parameter->name, value);
    }
    return count;
}

static Value call_macro(Render *r, Value macro, Arguments arguments)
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
    return capture(r, scope, macro.macro.node->body);
}

static Flow run_with(Render *r, Scope *outer, const Node *node, Writer *out)
{
    Scope *scope = scope_create(r, outer);
    for (const Node *set = node->items; scope && set; set = set->next)
        assign(r, scope, set->target, evaluate(r, outer, set->subject));
    return execute(r, scope, node->body, out);
}

static Flow execute_node(Render *r, Scope *scope, const Node *node, Writer *out)
{
    switch (node->kind) {
    case NODE_OUTPUT:
        write_value(r, out, evaluate(r, scope, node->subject));
        return FLOW_ON;
    case NODE_SET:
        assign(r, scope, node->target, evaluate(r, scope, node->subject));
        return FLOW_ON;
    case NODE_IF: {
        bool holds = value_is_true(evaluate(r, scope, node->condition));
        return execute(r, scope, holds ? node->body : node->otherwise, out);
    }
    case NODE_FOR:
        return run_loop(r, (Loop){node, scope}, evaluate(r, scope, node->subject), out);
    case NODE_WITH:
        return run_with(r, scope, node, out);
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static Flow execute(Render *r, Scope *scope, const Node *first, Writer *out)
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

static Value capture(Render *r, Scope *scope, const Node *first)
{
    Writer out = {0};
    execute(r, scope, first, &out);
    return STRING(writer_string(&out));
}

/* ---- The entry points ---- */

struct Jinja {
    Arena arena;
    const Node *body;
};

/* Numbers and dates must not follow the locale of the program that embeds the library. */
static void *enter_c_locale(Render *r)
{
    void *previous = locale_enter_c();
    if (!previous)
        r->status = FAIL_MEMORY(r->err);
    return previous;
}

/* Every line break becomes \n, and one that ends the template is dropped. */
static Text copy_source(Render *r, Text source)
{
    char *copy = render_alloc(r, source.length + 1, 1);
    size_t length = 0;
    if (!copy)
        return text_of("");
    for (size_t at = 0; at < source.length; at++)
        if (!text_starts_with(text_from(source, at), text_of("\r\n")))
            copy[length++] = (char)(source.bytes[at] == '\r' ? '\n' : source.bytes[at]);
    return (Text){copy, length - (length && copy[length - 1] == '\n')};
}

gander_status jinja_parse(Text source, Jinja **out, gander_error *err)
{
    enum { LONGEST_SOURCE = 1 << 20, DEEPEST_SOURCE = 200 };
    *out = NULL;
    if (source.length > LONGEST_SOURCE)
        return FAIL(err, GANDER_ERROR_FORMAT, "%zu bytes is too long for a chat template",
                    source.length);
    Render r = {.limits = {SIZE_MAX, DEEPEST_SOURCE, LONGEST_SOURCE}, .err = err};
    void *locale = enter_c_locale(&r);
    Jinja *jinja = render_alloc(&r, 1, sizeof *jinja);
    const Node *body = parse_template(&r, copy_source(&r, source));
    locale_leave_c(locale);
    if (r.status == GANDER_OK) {
        *jinja = (Jinja){r.arena, body};
        *out = jinja;
        return GANDER_OK;
    }
    arena_free(&r.arena);
    if (r.status == GANDER_ERROR_MEMORY)
        return r.status;
    if (err)
        err->status = GANDER_ERROR_FORMAT;
    return GANDER_ERROR_FORMAT;
}

void jinja_free(Jinja *jinja)
{
    if (jinja) {
        Arena arena = jinja->arena; /* It holds `jinja` itself. */
        arena_free(&arena);
    }
}

static Scope scope_of(Value variables, Scope *outer)
{
    return (Scope){variables.kind == KIND_DICT ? variables.dict : (Dict){0}, outer};
}

gander_status jinja_render(const Jinja *jinja, const JinjaInput *input, Rendering *out,
                           gander_error *err)
{
    Render r = {.limits = input->limits, .now = input->now, .err = err};
    void *locale = enter_c_locale(&r);
    Scope settings = scope_of(value_from_json(&r, input->settings, NULL, true), NULL);
    Scope data = scope_of(value_from_json(&r, input->data, input->own_words, false), &settings);
    String result = capture(&r, &data, jinja->body).string;
    locale_leave_c(locale);
    if (r.status == GANDER_OK && result.text.length) {
        text_buffer_append(&out->text, result.text);
        text_buffer_append(&out->own, (Text){(const char *)result.own, result.text.length});
    }
    arena_free(&r.arena);
    TRY(r.status);
    TRY(text_buffer_status(&out->text, err));
    return text_buffer_status(&out->own, err);
}

void rendering_free(Rendering *rendering)
{
    free(rendering->text.bytes);
    free(rendering->own.bytes);
    *rendering = (Rendering){0};
}
