#include "grammar/fit.h"

#include "base/utf8.h"
#include "grammar/derivative.h"
#include "grammar/json_syntax.h"
#include "grammar/multiples.h"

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
