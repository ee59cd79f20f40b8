#include "grammar/shape.h"

#include "grammar/derivative.h"
#include "grammar/fit.h"
#include "grammar/json_syntax.h"

#include <math.h>

bool shape_add(Document *d, Shape *shape, const Term *term)
{
    if (term && shape->count == MAX_TERMS) {
        document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"$ref\" leads in a circle, or more than %d schemas apply to one value",
                      MAX_TERMS);
    } else if (term) {
        shape->parents[shape->count] = 0;
        shape->terms[shape->count++] = term;
    }
    return !d->b->status;
}

Limits shape_declared_limits(const Shape *shape)
{
    Limits limits = no_limits;
    size_t n_contained = 0; /* Each "contains" gets items of its own. */
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        limits_narrow(&limits, &term->limits);
        if (term->contained && !term->is_lenient)
            n_contained += term->n_contained.least;
    }
    limits.n_items = count_within(limits.n_items,
                                  (Count){(uint32_t)min_size(n_contained, UNBOUNDED), UNBOUNDED});
    return limits;
}

Limits shape_limits(const Shape *shape)
{
    Limits limits = shape_declared_limits(shape);
    if (limits.types == TYPE_ANY && limits.described && !shape_listing(shape).term)
        limits.types = limits.described;
    return limits;
}

/* ---- Listed values ---- */

Listing term_listing(const Term *term)
{
    if (!term || !term->lists_values)
        return (Listing){0};
    return (Listing){term, term->has_constant ? 1 : json_count(term->values)};
}

Listing shape_listing(const Shape *shape)
{
    Listing shortest = {0};
    for (size_t i = 0; i < shape->count; i++) {
        Listing listing = term_listing(shape->terms[i]);
        if (listing.term && (!shortest.term || listing.count < shortest.count))
            shortest = listing;
    }
    return shortest;
}

json_object *listing_value(Listing listing, size_t index)
{
    const Term *term = listing.term;
    return term->has_constant ? term->constant : json_object_array_get_idx(term->values, index);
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

/* ---- Properties ---- */

static void add_name(Document *d, Properties *properties, const char *name, bool is_required)
{
    uint32_t index;
    if (grammar_intern(d->b, &properties->names, name, strlen(name), &index))
        properties->is_required[index] |= is_required;
}

Properties shape_properties(Document *d, const Shape *shape)
{
    size_t most = shape->count;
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
    for (size_t i = 0; i < shape->count && !d->b->status; i++) {
        const Term *term = shape->terms[i];
        for (struct lh_entry *e = json_first(term->properties); e; e = e->next)
            add_name(d, &properties, lh_entry_k(e),
                     json_member_bool(lh_entry_v(e), "required", false));
        for (struct lh_entry *e = json_first(term->pattern_properties); e; e = e->next) {
            Text pattern = text_of(lh_entry_k(e));
            uint32_t index;
            document_regex(d, term, pattern, false); /* A refusal names this term. */
            grammar_intern(d->b, &properties.patterns, pattern.bytes, pattern.length, &index);
        }
    }
    for (size_t i = 0; i < shape->count && !d->b->status; i++) {
        const Term *term = shape->terms[i];
        for (size_t n = 0; n < json_count(term->required); n++)
            add_name(d, &properties, json_name_at(term->required, n), true);
        if (term->name)
            add_name(d, &properties, term->name, term->needs_name);
    }
    return properties;
}

void properties_free(Properties *properties)
{
    interner_free(&properties->names);
    interner_free(&properties->patterns);
    free(properties->is_required);
}

bool key_has_pattern(Key key, Text pattern)
{
    for (size_t i = 0; i < key.n_patterns; i++)
        if (text_equals(key.patterns[i], pattern))
            return true;
    return false;
}

static bool key_matches(Document *d, const Term *term, Key key, Text pattern, bool is_generous)
{
    if (!key.name)
        return key_has_pattern(key, pattern);
    const Regex *regex = document_regex(d, term, pattern, is_generous);
    return regex ? regex_accepts(d->b, regex, text_of(key.name)) : is_generous;
}

static bool name_fits(Document *d, const Term *names, const char *name)
{
    json_object *string = json_object_new_string(name);
    bool fits = string ? value_fits(d, names, string) : grammar_fail_memory(d->b);
    json_object_put(string);
    return fits;
}

bool shape_add_property(Document *d, Shape *shape, const Term *term, Key key)
{
    if (!grammar_spend(d->b, 1))
        return false;
    if (key.name && term->name && strcmp(key.name, term->name) == 0)
        shape_add(d, shape, term->member);
    if (key.name && term->names && !name_fits(d, term_within(d, term, term->names), key.name))
        shape_add(d, shape, document_derive(d, (Demand){DEMAND_TYPES, 0}));
    json_object *own = key.name ? json_member(term->properties, key.name) : NULL;
    shape_add(d, shape, term_within(d, term, own));
    /* Where validators disagree on a match, a strict term takes both schemas, and a lenient one
     * neither. */
    bool is_covered = own;
    for (struct lh_entry *e = json_first(term->pattern_properties); e && grammar_spend(d->b, 1);
         e = e->next) {
        Text pattern = text_of(lh_entry_k(e));
        if (!key_matches(d, term, key, pattern, true))
            continue;
        bool is_sure = key_matches(d, term, key, pattern, false);
        if (is_sure || !term->is_lenient)
            shape_add(d, shape, term_within(d, term, lh_entry_v(e)));
        is_covered |= is_sure || term->is_lenient;
    }
    if (!is_covered)
        shape_add(d, shape, term_within(d, term, term->other_properties));
    return is_covered || term->other_properties;
}

Shape shape_of_property(Document *d, const Shape *object, Key key)
{
    Shape shape = {0};
    for (size_t i = 0; i < object->count; i++)
        shape_add_property(d, &shape, object->terms[i], key);
    return shape;
}

/* Adds a term's schema for what is unevaluated, unless it or a term that it combines has applied.
 * Terms come after their parents, so one backward pass tells. */
static void add_unevaluated(Document *d, Shape *shape, const Shape *outer, bool *has_applied,
                            bool is_item)
{
    for (size_t i = outer->count; i-- > 0;) {
        const Term *term = outer->terms[i];
        json_object *schema = is_item ? term->unevaluated_items : term->unevaluated_properties;
        if (!has_applied[i])
            shape_add(d, shape, term_within(d, term, schema));
        if (outer->parents[i])
            has_applied[outer->parents[i] - 1] |= has_applied[i] || schema;
    }
}

Shape shape_of_member(Document *d, const Shape *object, Key key)
{
    Shape shape = {0};
    bool has_applied[MAX_TERMS] = {0};
    for (size_t i = 0; i < object->count; i++)
        has_applied[i] = shape_add_property(d, &shape, object->terms[i], key);
    add_unevaluated(d, &shape, object, has_applied, false);
    return shape;
}

/* ---- Items ---- */

json_object *term_item(const Term *term, size_t index)
{
    return index < json_count(term->first_items)
               ? json_object_array_get_idx(term->first_items, index)
               : term->other_items;
}

size_t shape_n_first_items(const Shape *array)
{
    size_t n_first = 0, n_contained = 0;
    for (size_t i = 0; i < array->count; i++) {
        const Term *term = array->terms[i];
        n_first = max_size(n_first, json_count(term->first_items));
        if (term->item && term->index != UNBOUNDED)
            n_first = max_size(n_first, term->index + 1);
        if (term->contained)
            n_contained += term->n_contained.least;
    }
    return max_size(n_first, n_contained);
}

/* The items that "contains" asks for come first, those of one term after those of another. */
Shape shape_of_item(Document *d, const Shape *array, size_t index)
{
    Shape shape = {0};
    bool has_applied[MAX_TERMS] = {0};
    size_t first = 0;
    for (size_t i = 0; i < array->count; i++) {
        const Term *term = array->terms[i];
        has_applied[i] = term_item(term, index);
        shape_add(d, &shape, term_within(d, term, term_item(term, index)));
        if (term->index == index || term->index == UNBOUNDED)
            shape_add(d, &shape, term->item);
        if (!term->contained)
            continue;
        if (index >= first && index - first < term->n_contained.least) {
            bool is_possible = term->n_contained.least <= term->n_contained.most;
            shape_add(d, &shape,
                      is_possible ? term_within(d, term, term->contained)
                                  : document_derive(d, (Demand){DEMAND_TYPES, 0}));
        } else if (term->n_contained.most != UNBOUNDED) {
            const Term *rival = term_against(d, term, term->contained);
            shape_add(d, &shape, document_derive(d, (Demand){DEMAND_AVOID, .rival = rival}));
        }
        first += term->n_contained.least;
    }
    add_unevaluated(d, &shape, array, has_applied, true);
    return shape;
}
