#include "grammar/compiler.h"

#include "grammar/json_syntax.h"
#include "grammar/string_shapes.h"

/* Names a rule: for a shape with its choices made, or else for terms that are yet to expand. */
typedef struct RuleKey {
    uint32_t types; /* UNEXPANDED for the latter. */
    uint32_t numbers[MAX_TERMS];
} RuleKey;

enum { UNEXPANDED = TYPE_ANY + 1 };

static bool combines(const Term *term)
{
    return term->target || term->all_of || term->any_of || term->one_of;
}

/* The rule's place in c->rules, where a new one is NEVER. */
static bool find_rule(Compiler *c, const Shape *shape, unsigned types, uint32_t *index)
{
    RuleKey key = {types};
    size_t count = 0, n_known = c->keys.count;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        size_t at = 0;
        while (at < count && key.numbers[at] != term->number)
            at++;
        if (at == count && (term->constrains || (types == UNEXPANDED && combines(term))))
            key.numbers[count++] = term->number;
    }
    if (!grammar_spend(c->d.b, 16 + shape->count))
        return false;
    if (!RESERVE(c->rules, c->capacity, n_known + 1) ||
        !intern(&c->keys, &key, (1 + count) * sizeof(uint32_t), index)) {
        grammar_fail_memory(c->d.b);
        return false;
    }
    if (*index == n_known)
        c->rules[n_known] = NEVER;
    return true;
}

/* A value within an array or object. Its rule is only declared, so nesting takes no stack. */
static NodeId inner_value(Compiler *c, Shape terms, NodeId next)
{
    uint32_t index;
    if (!find_rule(c, &terms, UNEXPANDED, &index))
        return NEVER;
    if (!c->rules[index])
        c->rules[index] = grammar_declare(c->d.b);
    return grammar_repeat(c->d.b, c->rules[index], (Count){1, 1}, next);
}

static NodeId array_rule(Compiler *c, const Shape *shape, Count count)
{
    GrammarBuilder *b = c->d.b;
    size_t n_first = 1; /* The first item has no comma, so it too stands apart. */
    for (size_t i = 0; i < shape->count; i++)
        n_first = max_size(n_first, json_count(shape->terms[i]->first_items));
    n_first = min_size(n_first, count.most);
    NodeId close = grammar_gap(b, grammar_text(b, "]", DONE));
    NodeId other = grammar_comma(b, inner_value(c, shape_of_item(&c->d, shape, n_first), DONE));
    NodeId rest = grammar_repeat(b, other, count_after(count, (uint32_t)n_first), close);
    for (size_t i = n_first; i-- > 0;) {
        rest = inner_value(c, shape_of_item(&c->d, shape, i), rest);
        rest = i ? grammar_comma(b, rest) : grammar_gap(b, rest);
        if (i >= count.least)
            rest = grammar_either(b, rest, close);
    }
    return grammar_text(b, "[", rest);
}

static void add_name(Document *d, Properties *properties, const char *name, bool is_required)
{
    uint32_t index;
    if (!grammar_spend(d->b, 1 + strlen(name)))
        return;
    if (intern(&properties->names, name, strlen(name), &index))
        properties->is_required[index] |= is_required;
    else
        grammar_fail_memory(d->b);
}

Properties properties_of(Document *d, const Shape *shape)
{
    size_t most = 0;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        most += json_count(term->required) +
                (term->properties ? (size_t)json_object_object_length(term->properties) : 0);
    }
    Properties properties = {.is_required = mem_alloc(most, sizeof(bool))};
    if (!properties.is_required) {
        grammar_fail_memory(d->b);
        return properties;
    }
    for (size_t i = 0; i < shape->count; i++) {
        json_object *named = shape->terms[i]->properties;
        for (struct lh_entry *e = named ? json_object_get_object(named)->head : NULL; e;
             e = e->next)
            add_name(d, &properties, lh_entry_k(e), false);
    }
    for (size_t i = 0; i < shape->count; i++) {
        json_object *names = shape->terms[i]->required;
        for (size_t n = 0; n < json_count(names); n++)
            add_name(d, &properties, json_object_get_string(json_object_array_get_idx(names, n)),
                     true);
    }
    return properties;
}

void properties_free(Properties *properties)
{
    interner_free(&properties->names);
    free(properties->is_required);
}

/* Whoever lists properties, and says nothing of others, hardly wants a model to invent some. */
static bool invites_others(const Shape *shape)
{
    bool lists = false, invites = false;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        if (json_object_is_type(term->other_properties, json_type_boolean) &&
            !json_object_get_boolean(term->other_properties))
            return false;
        lists |= term->properties != NULL;
        invites |= term->other_properties != NULL;
    }
    return invites || !lists;
}

static NodeId other_member(Compiler *c, const Shape *shape, const Interner *names)
{
    if (!invites_others(shape))
        return NEVER;
    Text *avoided = mem_alloc(names->count, sizeof *avoided);
    if (!avoided)
        return grammar_fail_memory(c->d.b);
    for (size_t i = 0; i < names->count; i++)
        avoided[i] = names->keys[i];
    NodeId value = inner_value(c, shape_of_property(&c->d, shape, NULL), DONE);
    NodeId member = grammar_other_key(c->d.b, avoided, names->count, value);
    free(avoided);
    return member;
}

static NodeId object_rule(Compiler *c, const Shape *shape)
{
    GrammarBuilder *b = c->d.b;
    Properties properties = properties_of(&c->d, shape);
    NodeId other = other_member(c, shape, &properties.names);
    NodeId close = grammar_close_object(b, DONE);
    /* What may follow a member, and what may follow a comma or the opening brace. */
    NodeId after = grammar_repeat(b, grammar_comma(b, other), ANY_COUNT, close);
    NodeId members = grammar_call(b, other, after);
    bool may_close = true;
    for (size_t i = properties.names.count; i-- > 0;) {
        Text name = properties.names.keys[i];
        NodeId value = inner_value(c, shape_of_property(&c->d, shape, name.bytes), after);
        members = grammar_either(b, grammar_key(b, name, value),
                                 properties.is_required[i] ? NEVER : members);
        may_close &= !properties.is_required[i];
        after = grammar_either(b, grammar_comma(b, members), may_close ? close : NEVER);
    }
    properties_free(&properties);
    NodeId empty = may_close ? grammar_marked(b, text_of("}"), MARK_OBJECT_END, DONE) : NEVER;
    return grammar_open_object(b, grammar_either(b, members, empty));
}

bool allowed_value(Document *d, const Shape *shape, size_t index, json_object **value)
{
    Listing listing = shape_listing(shape);
    *value = listing_value(listing, index);
    Fit fit = shape_fit(d, shape, *value);
    if (fit == FIT_UNKNOWN)
        document_fail(d, listing.term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"enum\" and \"const\" are not supported beside a pattern, or schemas for "
                      "items or properties; keep only the values");
    return fit == FIT_YES;
}

static NodeId listed_rule(Compiler *c, const Shape *shape, unsigned types)
{
    NodeId any = NEVER;
    json_object *value;
    for (size_t i = 0, count = shape_listing(shape).count; i < count; i++)
        if (allowed_value(&c->d, shape, i, &value) && type_of_value(value) & types)
            any = grammar_either(c->d.b, any, grammar_constant(c->d.b, value, DONE));
    return any;
}

static NodeId typed_rule(Compiler *c, const Shape *shape, unsigned types)
{
    GrammarBuilder *b = c->d.b;
    Limits limits = shape_limits(shape);
    NodeId any = types & TYPE_NULL ? grammar_text(b, "null", DONE) : NEVER;
    if (types & TYPE_BOOLEAN) {
        any = grammar_either(b, any, grammar_text(b, "true", DONE));
        any = grammar_either(b, any, grammar_text(b, "false", DONE));
    }
    if (types & TYPE_FRACTION)
        any = grammar_either(b, any, grammar_number(b, limits.low, limits.high, DONE));
    else if (types & TYPE_INTEGER)
        any = grammar_either(b, any, grammar_integer(b, limits.low, limits.high, DONE));
    if (types & TYPE_STRING) {
        NodeId contents = string_contents(&c->d, shape, SPELL_JSON, grammar_text(b, "\"", DONE));
        any = grammar_either(b, any, grammar_text(b, "\"", contents));
    }
    if (types & TYPE_ARRAY)
        any = grammar_either(b, any, array_rule(c, shape, limits.n_items));
    if (types & TYPE_OBJECT)
        any = grammar_either(b, any, object_rule(c, shape));
    return any;
}

NodeId compile_shape(Compiler *c, const Shape *shape, unsigned types)
{
    types &= shape_limits(shape).types;
    uint32_t index;
    if (!find_rule(c, shape, types, &index))
        return NEVER;
    if (!c->rules[index]) {
        NodeId rule =
            shape_listing(shape).term ? listed_rule(c, shape, types) : typed_rule(c, shape, types);
        c->rules[index] = rule; /* Only now, as the array may have moved. */
    }
    return c->rules[index];
}

typedef struct Union {
    Compiler *c;
    unsigned types;
    NodeId any;
} Union;

static void add_to_union(Document *d, const Shape *shape, void *user)
{
    Union *u = user;
    u->any = grammar_either(d->b, u->any, compile_shape(u->c, shape, u->types));
}

NodeId compile_terms(Compiler *c, const Shape *terms, unsigned types)
{
    Union u = {c, types};
    shape_expand(&c->d, terms, add_to_union, &u);
    return u.any;
}

void compiler_finish(Compiler *c)
{
    for (size_t i = 0; i < c->keys.count && !c->d.b->status; i++) {
        const uint32_t *key = (const uint32_t *)c->keys.keys[i].bytes;
        if (key[0] != UNEXPANDED)
            continue;
        Shape terms = {.count = c->keys.keys[i].length / sizeof *key - 1};
        for (size_t n = 0; n < terms.count; n++)
            terms.terms[n] = c->d.terms[key[1 + n]];
        NodeId rule = compile_terms(c, &terms, TYPE_ANY);
        grammar_define(c->d.b, c->rules[i], rule);
    }
    interner_free(&c->keys);
    free(c->rules);
    document_free(&c->d);
}
