/* The values of enum and const, and whether the keywords beside them allow each. */
#include "grammar/shape.h"

#include "grammar/json_syntax.h"

#include <math.h>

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

static size_t count_characters(Text text)
{
    size_t n = 0;
    for (size_t i = 0; i < text.length; i++)
        n += (text.bytes[i] & 0xc0) != 0x80;
    return n;
}

static bool meets_limits(GrammarBuilder *b, const Limits *limits, json_object *value)
{
    unsigned type = type_of_value(value) & limits->types;
    if (type == TYPE_STRING)
        return grammar_spend(b, json_text(value).length / 16) &&
               is_within(limits->length, count_characters(json_text(value)));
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
