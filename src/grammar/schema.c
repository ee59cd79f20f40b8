#include "grammar/schema.h"

#include "grammar/json_syntax.h"
#include "grammar/string_shapes.h"
#include "text/unicode.h"

#include <stdio.h>

/* Only `d` needs to be set at first. */
typedef struct Compiler {
    Document d;
    Interner keys; /* The terms of each rule, so that it is made once and may recur. */
    NodeId *rules;
    size_t capacity;
} Compiler;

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

/* The properties that an object's shape names, in the order in which they are written. */
typedef struct Properties {
    Interner names;
    bool *is_required;
} Properties;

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

static Properties properties_of(Document *d, const Shape *shape)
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

static void properties_free(Properties *properties)
{
    interner_free(&properties->names);
    free(properties->is_required);
}

/* The standard allows other properties by default. But an author who lists properties, and says
 * nothing of others, hardly wants a model to invent some. */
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

/* Gets the listed value at `index`, and says whether the shape allows it. */
static bool allowed_value(Document *d, const Shape *shape, size_t index, json_object **value)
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

/* A rule for the JSON values of `types` that fit a shape whose choices are all made. */
static NodeId compile_shape(Compiler *c, const Shape *shape, unsigned types)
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

/* The same for all the shapes that some terms expand to. */
static NodeId compile_terms(Compiler *c, const Shape *terms, unsigned types)
{
    Union u = {c, types};
    shape_expand(&c->d, terms, add_to_union, &u);
    return u.any;
}

/* Defines the rules that are still only declared, and frees the compiler. */
static void compiler_finish(Compiler *c)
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

enum { MAX_SCHEMA_SIZE = 4 << 20 };

static NodeId compile(GrammarBuilder *b, json_object *schema, const char *name, unsigned types)
{
    Compiler c = {{b, schema, name}};
    Shape root = {0};
    shape_add(&c.d, &root, schema);
    NodeId rule = compile_terms(&c, &root, types);
    compiler_finish(&c);
    return rule;
}

NodeId schema_values(GrammarBuilder *b, json_object *schema)
{
    return compile(b, schema, NULL, TYPE_ANY);
}

NodeId schema_arguments(GrammarBuilder *b, json_object *schema, const char *name)
{
    return compile(b, schema, name, TYPE_OBJECT);
}

static gander_status parse_schema(Text text, json_object **out, gander_error *err)
{
    if (text.length > MAX_SCHEMA_SIZE)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the schema has %zu bytes, and the most is %d MiB; shorten it", text.length,
                    MAX_SCHEMA_SIZE >> 20);
    text = utf8_skip_mark(text);
    TRY(utf8_check(text, "the schema", err));
    Text word = text_trim_end(text_trim_start(text));
    bool is_true = text_equals(word, text_of("true"));
    if (!is_true && !text_equals(word, text_of("false")))
        return json_parse(text.bytes, text.length, "the schema", out, err);
    return (*out = json_object_new_boolean(is_true)) ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status gander_grammar_from_schema(const char *json, size_t length, gander_grammar **out,
                                         gander_error *err)
{
    *out = NULL;
    json_object *schema;
    TRY(parse_schema(json ? (Text){json, length} : text_of(""), &schema, err));
    GrammarBuilder b;
    grammar_begin(&b, "the schema", err);
    NodeId root = grammar_gap(&b, schema_values(&b, schema));
    json_object_put(schema);
    return grammar_finish(&b, root, out);
}

/* Arguments as one tag for each property, in which a string is raw text. */

typedef struct TagCompiler {
    Compiler c;
    const ParameterTags *tags;
    NodeId any; /* The runs of tags so far. */
    Interner names, typed_names;
} TagCompiler;

/* The values of one property. */
typedef struct Values {
    TagCompiler *w;
    NodeId json, text;
    unsigned some, whole; /* The types of which it allows some values, and all. */
    /* Raw text that begins so could be read as a value that the schema does not allow. */
    char misleading[32];
} Values;

static void add_json(Document *d, const Shape *shape, void *user)
{
    Values *v = user;
    Limits limits = shape_limits(shape);
    Listing listing = shape_listing(shape);
    NodeId rule = compile_shape(&v->w->c, shape, TYPE_ANY & ~TYPE_STRING);
    v->json = grammar_either(d->b, v->json, rule);
    json_object *value;
    for (size_t i = 0; i < listing.count; i++)
        if (allowed_value(d, shape, i, &value))
            v->some |= type_of_value(value);
    v->whole |= v->some & TYPE_NULL;
    if (!listing.term) {
        v->some |= limits.types;
        v->whole |= limits.types & (TYPE_NULL | TYPE_BOOLEAN | (TYPE_NUMBER & ~limits.described));
    }
}

static void find_misleading(Values *v)
{
    static const struct {
        unsigned types;
        const char *first_bytes;
    } starts[] = {
        {TYPE_BOOLEAN, "tfTF"},
        {TYPE_NUMBER, "-0123456789"},
        {TYPE_ARRAY, "["},
        {TYPE_OBJECT, "{"},
    };
    char *end = v->misleading;
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (v->some & ~v->whole & starts[i].types)
            end += sprintf(end, "%s", starts[i].first_bytes);
    if (end > v->misleading)
        sprintf(end, " \t\r\n");
}

static NodeId free_text(GrammarBuilder *b, Count length, const char *misleading)
{
    CodeRange ranges[sizeof((Values *)0)->misleading];
    CharacterSet first = {ranges, strlen(misleading), .is_negated = true};
    for (size_t i = 0; i < first.count; i++)
        ranges[i] = (CodeRange){misleading[i], misleading[i]};
    NodeId rest =
        length.most ? grammar_characters(b, count_after(length, 1), SPELL_RAW, DONE) : NEVER;
    return grammar_either(b, grammar_character(b, first, SPELL_RAW, rest),
                          length.least ? NEVER : DONE);
}

static NodeId listed_text(Document *d, const Shape *shape, const char *misleading)
{
    NodeId any = NEVER;
    json_object *value;
    for (size_t i = 0, count = shape_listing(shape).count; i < count; i++) {
        if (!allowed_value(d, shape, i, &value) || type_of_value(value) != TYPE_STRING)
            continue;
        Text text = json_text(value);
        if (!text.length || !strchr(misleading, text.bytes[0]))
            any = grammar_either(d->b, any, grammar_spelled(d->b, text, SPELL_RAW, DONE));
    }
    return any;
}

static void add_text(Document *d, const Shape *shape, void *user)
{
    Values *v = user;
    Limits limits = shape_limits(shape);
    NodeId rule = NEVER;
    if (!(limits.types & TYPE_STRING))
        return;
    if (shape_listing(shape).term)
        rule = listed_text(d, shape, v->misleading);
    else if (strings_are_free(shape))
        rule = free_text(d->b, limits.length, v->misleading);
    else if (!v->misleading[0] || !strings_have_pattern(shape)) /* No format is also JSON. */
        rule = string_contents(d, shape, SPELL_RAW, DONE);
    v->text = grammar_either(d->b, v->text, rule);
}

/* Templates that print values without their type print these as Python does. */
static NodeId python_words(GrammarBuilder *b, const Values *v)
{
    NodeId any = v->whole & TYPE_NULL ? grammar_text(b, "None", DONE) : NEVER;
    if (!(v->whole & TYPE_BOOLEAN))
        return any;
    any = grammar_either(b, any, grammar_text(b, "True", DONE));
    return grammar_either(b, any, grammar_text(b, "False", DONE));
}

/* In a format that does not mark types, the parser gets a value's type from its name alone. So each
 * name may have only one. */
static void check_one_typing(TagCompiler *w, Text name, unsigned types)
{
    Document *d = &w->c.d;
    struct {
        uint32_t name, types;
    } typed = {.types = types};
    uint32_t number;
    if (!intern(&w->names, name.bytes, name.length, &typed.name) ||
        !intern(&w->typed_names, &typed, sizeof typed, &number))
        grammar_fail_memory(d->b);
    else if (w->typed_names.count > w->names.count)
        document_fail(d, d->root, GANDER_ERROR_UNSUPPORTED,
                      "the branches of \"anyOf\" or \"oneOf\" give \"%.*s\" different types, which "
                      "this model's format cannot tell apart; rename one",
                      TEXT_SHOWN(name));
}

static NodeId parameter(TagCompiler *w, const Shape *object, Text name, NodeId next)
{
    GrammarBuilder *b = w->c.d.b;
    const ParameterTags *tags = w->tags;
    Shape terms = shape_of_property(&w->c.d, object, name.bytes);
    Values v = {w};
    shape_expand(&w->c.d, &terms, add_json, &v);
    if (!tags->before_json) {
        if (v.some)
            check_one_typing(w, name, v.some);
        find_misleading(&v);
        v.json = grammar_either(b, v.json, python_words(b, &v));
    }
    shape_expand(&w->c.d, &terms, add_text, &v);
    if (name.bytes[strcspn(name.bytes, "<>\"\n")]) /* It would end the tag. */
        return NEVER;
    next = grammar_markup(b, tags->close, next);
    NodeId text = grammar_markup(b, tags->before_text, grammar_call(b, v.text, next));
    NodeId json = grammar_markup(b, tags->before_json ? tags->before_json : tags->before_text,
                                 grammar_call(b, v.json, next));
    return grammar_markup(b, tags->open,
                          grammar_spelled(b, name, SPELL_RAW, grammar_either(b, text, json)));
}

static void add_object(Document *d, const Shape *shape, void *user)
{
    TagCompiler *w = user;
    Listing listing = shape_listing(shape);
    if (listing.term)
        document_fail(d, listing.term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"enum\" and \"const\" are not supported for whole arguments in this "
                      "model's format; list the properties");
    if (!(shape_limits(shape).types & TYPE_OBJECT))
        return;
    Properties properties = properties_of(d, shape);
    NodeId rest = DONE;
    for (size_t i = properties.names.count; i-- > 0;)
        rest = grammar_either(d->b, parameter(w, shape, properties.names.keys[i], rest),
                              properties.is_required[i] ? NEVER : rest);
    properties_free(&properties);
    w->any = grammar_either(d->b, w->any, rest);
}

NodeId schema_parameters(GrammarBuilder *b, json_object *schema, const char *name,
                         const ParameterTags *tags)
{
    TagCompiler w = {{{b, schema, name}}, tags};
    Shape root = {0};
    shape_add(&w.c.d, &root, schema);
    shape_expand(&w.c.d, &root, add_object, &w);
    compiler_finish(&w.c);
    interner_free(&w.names);
    interner_free(&w.typed_names);
    return w.any;
}
