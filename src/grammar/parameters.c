/* Arguments as one tag for each property, in which a string is raw text. */
#include "grammar/schema.h"

#include "grammar/compiler.h"
#include "grammar/json_syntax.h"
#include "grammar/string_shapes.h"

#include <stdio.h>

typedef struct Writer {
    Compiler c;
    const ParameterTags *tags;
    NodeId any; /* The runs of tags so far. */
    Interner names, typed_names;
} Writer;

/* The values of one property. */
typedef struct Values {
    Writer *w;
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

/* Whoever reads a value that has no type has only its name to go by. */
static void check_one_typing(Writer *w, Text name, unsigned types)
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

static NodeId parameter(Writer *w, const Shape *object, Text name, NodeId next)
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
    Writer *w = user;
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
    Writer w = {{{b, schema, name}}, tags};
    Shape root = {0};
    shape_add(&w.c.d, &root, schema);
    shape_expand(&w.c.d, &root, add_object, &w);
    compiler_finish(&w.c);
    interner_free(&w.names);
    interner_free(&w.typed_names);
    return w.any;
}
