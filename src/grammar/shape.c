#include "grammar/shape.h"

#include "base/utf8.h"
#include "grammar/derivative.h"
#include "grammar/json_syntax.h"
#include "grammar/multiples.h"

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

/* ---- Whether a value fits ---- */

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

static bool is_among(GrammarBuilder *b, json_object *value, json_object *list, size_t count)
{
    for (size_t i = 0; i < count && !b->status; i++)
        if (are_equal(b, value, json_object_array_get_idx(list, i)))
            return true;
    return false;
}

static bool is_within(Count count, size_t n)
{
    return count.least <= n && n <= count.most;
}

static bool fits_within(Document *d, const Term *outer, json_object *schema, json_object *value)
{
    return value_fits(d, term_within(d, outer, schema), value);
}

static bool fits_against(Document *d, const Term *outer, json_object *schema, json_object *value)
{
    return value_fits(d, term_against(d, outer, schema), value);
}

static bool number_fits(const Term *term, long double n)
{
    Bound low = term->limits.low, high = term->limits.high;
    return (low.is_exclusive ? n > low.value : n >= low.value) &&
           (high.is_exclusive ? n < high.value : n <= high.value) &&
           (!term->divisor ||
            is_multiple(n, json_object_get_double(term->divisor), term->is_lenient));
}

static bool matches(Document *d, const Term *term, json_object *pattern, bool is_generous,
                    Text text)
{
    const Regex *regex = document_regex(d, term, json_text(pattern), is_generous);
    return !regex || regex_accepts(d->b, regex, text);
}

static bool string_fits(Document *d, const Term *term, Text text)
{
    return grammar_spend(d->b, text.length / 16) &&
           is_within(term->limits.length, utf8_count(text)) &&
           (!term->pattern || matches(d, term, term->pattern, term->is_lenient, text)) &&
           (!term->unmatched || !matches(d, term, term->unmatched, true, text));
}

static bool array_fits(Document *d, const Term *term, json_object *array)
{
    size_t n_fitting = 0, n_rivalling = 0;
    for (size_t i = 0; i < json_count(array) && grammar_spend(d->b, 1); i++) {
        json_object *item = json_object_array_get_idx(array, i);
        if (!fits_within(d, term, term_item(term, i), item) ||
            ((term->index == i || term->index == UNBOUNDED) && !value_fits(d, term->item, item)) ||
            (term->is_set && is_among(d->b, item, array, i)))
            return false;
        n_fitting += fits_within(d, term, term->contained, item);
        n_rivalling += fits_against(d, term, term->contained, item);
    }
    return is_within(term->limits.n_items, json_count(array)) &&
           (!term->contained ||
            (n_fitting >= term->n_contained.least && n_rivalling <= term->n_contained.most));
}

static bool has_all(Document *d, json_object *object, json_object *names)
{
    for (size_t i = 0; i < json_count(names) && grammar_spend(d->b, 1); i++)
        if (!json_object_object_get_ex(object, json_name_at(names, i), NULL))
            return false;
    return true;
}

static bool object_fits(Document *d, const Term *term, json_object *object)
{
    for (struct lh_entry *e = json_first(object); e && !d->b->status; e = e->next) {
        Shape member = {0};
        shape_add_property(d, &member, term, (Key){lh_entry_k(e)});
        for (size_t i = 0; i < member.count; i++)
            if (!value_fits(d, member.terms[i], lh_entry_v(e)))
                return false;
    }
    return is_within(term->limits.n_properties, (size_t)json_object_object_length(object)) &&
           has_all(d, object, term->required) &&
           (!term->needs_name || json_object_object_get_ex(object, term->name, NULL));
}

/* With `is_listed`, the value came from the term's own listing. */
static bool fits_own_keywords(Document *d, const Term *term, json_object *value, bool is_listed)
{
    unsigned type = type_of_value(value);
    if (!grammar_spend(d->b, 1) || !(type & term->limits.types) ||
        (term->has_constant && !are_equal(d->b, value, term->constant)) ||
        (term->values && (!is_listed || term->has_constant) &&
         !is_among(d->b, value, term->values, json_count(term->values))) ||
        (term->unfit && value_fits(d, term->unfit, value)))
        return false;
    if (!term->is_lenient && ((type == TYPE_ARRAY && term->unevaluated_items) ||
                              (type == TYPE_OBJECT && term->unevaluated_properties)))
        document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"unevaluatedItems\" and \"unevaluatedProperties\" are not supported for "
                      "the values of \"enum\" and \"const\"; keep only the values");
    return type & TYPE_NUMBER    ? number_fits(term, number_value(value))
           : type == TYPE_STRING ? string_fits(d, term, json_text(value))
           : type == TYPE_ARRAY  ? array_fits(d, term, value)
                                 : type != TYPE_OBJECT || object_fits(d, term, value);
}

static size_t count_fitting(Document *d, json_object *schemas, bool is_lenient, json_object *value)
{
    size_t count = 0;
    for (size_t i = 0; i < json_count(schemas) && !d->b->status; i++)
        count += value_fits(d, document_term(d, json_object_array_get_idx(schemas, i), is_lenient),
                            value);
    return count;
}

static bool fits_dependencies(Document *d, const Term *term, json_object *value)
{
    for (size_t i = 0; i < N_DEPENDENCY_KEYWORDS; i++)
        for (struct lh_entry *e = json_first(term->dependencies[i]); e && grammar_spend(d->b, 1);
             e = e->next) {
            json_object *needed = lh_entry_v(e);
            if (json_object_object_get_ex(value, lh_entry_k(e), NULL) &&
                !(json_object_is_type(needed, json_type_array)
                      ? has_all(d, value, needed)
                      : fits_within(d, term, needed, value)))
                return false;
        }
    return true;
}

static bool fits_combined(Document *d, const Term *term, json_object *value)
{
    bool is_lenient = term->is_lenient;
    return fits_within(d, term, term->target, value) &&
           count_fitting(d, term->all_of, is_lenient, value) == json_count(term->all_of) &&
           (!term->any_of || count_fitting(d, term->any_of, is_lenient, value)) &&
           (!term->one_of || (count_fitting(d, term->one_of, is_lenient, value) &&
                              count_fitting(d, term->one_of, !is_lenient, value) <= 1)) &&
           (!term->negated || !fits_against(d, term, term->negated, value)) &&
           (!term->avoided || !value_fits(d, term->avoided, value)) &&
           (!term->condition ||
            (fits_within(d, term, term->condition, value) &&
             fits_within(d, term, term->then, value)) ||
            (!fits_against(d, term, term->condition, value) &&
             fits_within(d, term, term->otherwise, value))) &&
           fits_dependencies(d, term, value);
}

bool value_fits(Document *d, const Term *term, json_object *value)
{
    if (!term)
        return true;
    bool fits = document_descend(d, term) && fits_own_keywords(d, term, value, false) &&
                (!term->combines || fits_combined(d, term, value));
    d->depth--;
    return fits;
}

bool listed_value_fits(Document *d, const Shape *shape, json_object *value)
{
    const Term *source = shape_listing(shape).term;
    for (size_t i = 0; i < shape->count; i++)
        if (!fits_own_keywords(d, shape->terms[i], value, shape->terms[i] == source))
            return false;
    return true;
}
