#include "grammar/shape.h"

#include "base/utf8.h"
#include "grammar/json_syntax.h"

#include <math.h>

/* The values of enum and const, and whether the keywords beside them allow each. */

static Listing listing_of(const Term *term)
{
    bool has_const = json_object_object_get_ex(term->schema, "const", NULL);
    return (Listing){term, has_const ? 1 : json_count(json_member(term->schema, "enum"))};
}

Listing shape_listing(const Shape *shape)
{
    for (size_t i = 0; i < shape->count; i++)
        if (shape->terms[i]->lists_values)
            return listing_of(shape->terms[i]);
    return (Listing){0};
}

json_object *listing_value(Listing listing, size_t index)
{
    json_object *schema = listing.term->schema, *constant;
    return json_object_object_get_ex(schema, "const", &constant)
               ? constant
               : json_object_array_get_idx(json_member(schema, "enum"), index);
}

unsigned type_of_value(json_object *value)
{
    static const unsigned types[] = {
        [json_type_null] = TYPE_NULL,     [json_type_boolean] = TYPE_BOOLEAN,
        [json_type_int] = TYPE_INTEGER,   [json_type_double] = TYPE_FRACTION,
        [json_type_string] = TYPE_STRING, [json_type_array] = TYPE_ARRAY,
        [json_type_object] = TYPE_OBJECT,
    };
    unsigned type = types[json_object_get_type(value)];
    bool is_whole = type == TYPE_FRACTION && number_value(value) == floorl(number_value(value));
    return is_whole ? TYPE_INTEGER : type;
}

/* Unlike json_object_equal(), it takes 1.0 for 1. */
static bool are_equal(GrammarBuilder *builder, json_object *a, json_object *b)
{
    unsigned type = type_of_value(a);
    if (!grammar_spend(builder, 1) || type != type_of_value(b))
        return false;
    if (type & TYPE_NUMBER)
        return number_value(a) == number_value(b);
    if (type == TYPE_ARRAY) {
        for (size_t i = 0; i < json_count(a); i++)
            if (!are_equal(builder, json_object_array_get_idx(a, i),
                           json_object_array_get_idx(b, i)))
                return false;
        return json_count(a) == json_count(b);
    }
    if (type != TYPE_OBJECT)
        return json_object_equal(a, b);
    json_object *other;
    for (struct lh_entry *e = json_object_get_object(a)->head; e; e = e->next)
        if (!json_object_object_get_ex(b, lh_entry_k(e), &other) ||
            !are_equal(builder, lh_entry_v(e), other))
            return false;
    return json_object_object_length(a) == json_object_object_length(b);
}

/* `source` is the term whose listing the value came from. */
static bool is_listed(GrammarBuilder *b, const Term *term, const Term *source, json_object *value)
{
    json_object *values = json_member(term->schema, "enum"), *constant;
    bool has_const = json_object_object_get_ex(term->schema, "const", &constant);
    if (has_const && !are_equal(b, value, constant))
        return false;
    if (!values || (term == source && !has_const))
        return true;
    for (size_t i = 0; i < json_count(values) && !b->status; i++)
        if (are_equal(b, value, json_object_array_get_idx(values, i)))
            return true;
    return false;
}

static bool is_within(Count count, size_t n)
{
    return count.least <= n && n <= count.most;
}

static bool meets_limits(GrammarBuilder *b, const Limits *limits, json_object *value)
{
    unsigned type = type_of_value(value) & limits->types;
    if (type == TYPE_STRING)
        return grammar_spend(b, json_text(value).length / 16) &&
               is_within(limits->length, utf8_count(json_text(value)));
    if (type == TYPE_ARRAY)
        return is_within(limits->n_items, json_count(value));
    if (!(type & TYPE_NUMBER))
        return type;
    long double n = number_value(value);
    return (limits->low.is_exclusive ? n > limits->low.value : n >= limits->low.value) &&
           (limits->high.is_exclusive ? n < limits->high.value : n <= limits->high.value);
}

static bool looks_inside(const Term *term, unsigned type)
{
    return (type == TYPE_STRING && term->pattern) ||
           (type == TYPE_ARRAY && (term->first_items || term->other_items)) ||
           (type == TYPE_OBJECT && term->limits.described & TYPE_OBJECT);
}

Fit shape_fit(Document *d, const Shape *shape, json_object *value)
{
    const Term *source = shape_listing(shape).term;
    Fit fit = FIT_YES;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        if (!grammar_spend(d->b, 1) || !meets_limits(d->b, &term->limits, value) ||
            (term->lists_values && !is_listed(d->b, term, source, value)))
            return FIT_NO;
        if (looks_inside(term, type_of_value(value)))
            fit = FIT_UNKNOWN;
    }
    return fit;
}

/* Expanding a schema into shapes. */

/* How far into objects to look for the property that tells two branches apart. */
enum { MAX_PROOF_DEPTH = 3 };

bool shape_add(Document *d, Shape *shape, json_object *schema)
{
    const Term *term = schema ? document_term(d, schema) : NULL;
    if (term && shape->count == MAX_TERMS)
        document_fail(d, schema, GANDER_ERROR_UNSUPPORTED,
                      "\"$ref\" leads in a circle, or more than %d schemas apply to one value",
                      MAX_TERMS);
    else if (term)
        shape->terms[shape->count++] = term;
    return !d->b->status;
}

static Limits declared_limits(const Shape *shape)
{
    Limits limits = no_limits;
    for (size_t i = 0; i < shape->count; i++)
        limits_narrow(&limits, &shape->terms[i]->limits);
    return limits;
}

Limits shape_limits(const Shape *shape)
{
    Limits limits = declared_limits(shape);
    if (limits.types == TYPE_ANY && limits.described && !shape_listing(shape).term)
        limits.types = limits.described;
    return limits;
}

Shape shape_of_property(Document *d, const Shape *object, const char *name)
{
    Shape shape = {0};
    for (size_t i = 0; i < object->count; i++) {
        json_object *own = name ? json_member(object->terms[i]->properties, name) : NULL;
        shape_add(d, &shape, own ? own : object->terms[i]->other_properties);
    }
    return shape;
}

Shape shape_of_item(Document *d, const Shape *array, size_t index)
{
    Shape shape = {0};
    for (size_t i = 0; i < array->count; i++) {
        const Term *term = array->terms[i];
        shape_add(d, &shape,
                  index < json_count(term->first_items)
                      ? json_object_array_get_idx(term->first_items, index)
                      : term->other_items);
    }
    return shape;
}

/* A search through the choices. The shape's terms are also its list of work. */
typedef struct Expansion {
    Document *d;
    Shape shape;
    size_t chosen[MAX_TERMS]; /* The branch of each term's oneOf. */
    /* Returns false to end the search. */
    bool (*reach)(struct Expansion *e);
    ShapeVisitor *visit;
    void *user;
    /* For a proof that nothing fits: the types that matter, and how many objects lie around. */
    unsigned types;
    size_t depth;
} Expansion;

enum { STEP_ALL_OF, STEP_ANY_OF, STEP_ONE_OF, N_STEPS };

/* False if the search was ended. */
static bool expand(Expansion *e, size_t step)
{
    size_t at = step / N_STEPS, count = e->shape.count;
    if (!grammar_spend(e->d->b, 1))
        return false;
    if (at == count)
        return e->reach(e);
    const Term *term = e->shape.terms[at];
    json_object *choices = step % N_STEPS == STEP_ANY_OF ? term->any_of : term->one_of;
    if (step % N_STEPS == STEP_ALL_OF) {
        shape_add(e->d, &e->shape, term->target);
        for (size_t i = 0; i < json_count(term->all_of); i++)
            shape_add(e->d, &e->shape, json_object_array_get_idx(term->all_of, i));
        return expand(e, step + 1);
    }
    for (size_t i = 0; i < json_count(choices); i++) {
        e->shape.count = count;
        e->chosen[at] = i;
        shape_add(e->d, &e->shape, json_object_array_get_idx(choices, i));
        if (!expand(e, step + 1))
            return false;
    }
    return choices || expand(e, step + 1);
}

static bool is_impossible(Document *d, const Shape *start, unsigned types, size_t depth);

static bool requires_impossible(const Expansion *e)
{
    for (size_t i = 0; i < e->shape.count && e->depth < MAX_PROOF_DEPTH; i++) {
        json_object *names = e->shape.terms[i]->required;
        for (size_t n = 0; n < json_count(names) && !e->d->b->status; n++) {
            const char *name = json_object_get_string(json_object_array_get_idx(names, n));
            Shape property = shape_of_property(e->d, &e->shape, name);
            if (is_impossible(e->d, &property, TYPE_ANY, e->depth + 1))
                return true;
        }
    }
    return false;
}

static bool allows_nothing(Expansion *e)
{
    Listing listing = shape_listing(&e->shape);
    for (size_t i = 0; i < listing.count; i++) {
        json_object *value = listing_value(listing, i);
        if (shape_fit(e->d, &e->shape, value) != FIT_NO && type_of_value(value) & e->types)
            return false;
    }
    if (listing.term)
        return true;
    Limits limits = declared_limits(&e->shape);
    unsigned types = limits.types & e->types;
    if (limits.low.value > limits.high.value ||
        (limits.low.value == limits.high.value &&
         (limits.low.is_exclusive || limits.high.is_exclusive)))
        types &= ~(unsigned)TYPE_NUMBER;
    if (limits.length.least > limits.length.most)
        types &= ~(unsigned)TYPE_STRING;
    if (limits.n_items.least > limits.n_items.most)
        types &= ~(unsigned)TYPE_ARRAY;
    return !types || (types == TYPE_OBJECT && requires_impossible(e));
}

/* True only where it is certain that no value of these types fits. */
static bool is_impossible(Document *d, const Shape *start, unsigned types, size_t depth)
{
    Expansion e = {d, *start, .reach = allows_nothing, .types = types, .depth = depth};
    return expand(&e, 0);
}

/* Whether no value of `shape`, whose choices are all made, also fits `rival`. */
static bool excludes(Document *d, const Shape *shape, json_object *rival)
{
    Expansion e = {d, *shape, .reach = allows_nothing, .types = shape_limits(shape).types};
    return shape_add(d, &e.shape, rival) && expand(&e, shape->count * N_STEPS);
}

static bool visit_if_exclusive(Expansion *e)
{
    for (size_t at = 0; at < e->shape.count; at++) {
        const Term *term = e->shape.terms[at];
        for (size_t i = 0; i < json_count(term->one_of); i++)
            if (i != e->chosen[at] &&
                !excludes(e->d, &e->shape, json_object_array_get_idx(term->one_of, i))) {
                document_fail(e->d, term->schema, GANDER_ERROR_UNSUPPORTED,
                              "a value might fit both branch %zu and branch %zu of \"oneOf\"; use "
                              "\"anyOf\", or require a property that tells them apart",
                              e->chosen[at], i);
                return false;
            }
    }
    e->visit(e->d, &e->shape, e->user);
    return true;
}

void shape_expand(Document *d, const Shape *start, ShapeVisitor *visit, void *user)
{
    Expansion e = {d, *start, .reach = visit_if_exclusive, .visit = visit, .user = user};
    expand(&e, 0);
}
