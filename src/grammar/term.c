#include "grammar/term.h"

#include "grammar/json_syntax.h"
#include "grammar/keywords.h"
#include "grammar/pointer.h"

#include <math.h>

const Limits no_limits = {TYPE_ANY, 0, {-INFINITY}, {INFINITY}, {0, UNBOUNDED}, {0, UNBOUNDED}};

/* `sign` is 1 for a lower bound, and -1 for an upper one. */
static void narrow_bound(Bound *bound, Bound by, int sign)
{
    if (sign * by.value > sign * bound->value || (by.value == bound->value && by.is_exclusive))
        *bound = by;
}

void limits_narrow(Limits *limits, const Limits *by)
{
    limits->types &= by->types;
    limits->described |= by->described;
    narrow_bound(&limits->low, by->low, 1);
    narrow_bound(&limits->high, by->high, -1);
    limits->length = count_within(limits->length, by->length);
    limits->n_items = count_within(limits->n_items, by->n_items);
}

static void read_bound(json_object *schema, const char *name, const char *exclusive_name, int sign,
                       Bound *bound)
{
    json_object *value = json_member(schema, name), *beyond = json_member(schema, exclusive_name);
    if (value)
        *bound = (Bound){number_value(value), json_member_bool(schema, exclusive_name, false)};
    if (beyond && !json_object_is_type(beyond, json_type_boolean))
        narrow_bound(bound, (Bound){number_value(beyond), true}, sign);
}

static uint32_t read_count(json_object *schema, const char *name, uint32_t fallback)
{
    json_object *value = json_member(schema, name);
    return value ? (uint32_t)fminl(number_value(value), UNBOUNDED) : fallback;
}

static void read_limits(json_object *schema, Limits *limits)
{
    json_object *type = json_member(schema, "type");
    if (type)
        limits->types =
            types_named(type) | (json_member_bool(schema, "nullable", false) ? TYPE_NULL : 0);
    read_bound(schema, "minimum", "exclusiveMinimum", 1, &limits->low);
    read_bound(schema, "maximum", "exclusiveMaximum", -1, &limits->high);
    limits->length =
        (Count){read_count(schema, "minLength", 0), read_count(schema, "maxLength", UNBOUNDED)};
    limits->n_items =
        (Count){read_count(schema, "minItems", 0), read_count(schema, "maxItems", UNBOUNDED)};
}

static json_object *read_target(Document *d, json_object *schema)
{
    json_object *reference = json_member(schema, "$ref"), *target = NULL;
    if (!reference)
        return NULL;
    Text pointer = json_text(reference);
    if (!text_starts_with(pointer, text_of("#")))
        document_fail(d, schema, GANDER_ERROR_UNSUPPORTED,
                      "\"$ref\" names another document, \"%.*s\"; copy that into \"$defs\"",
                      TEXT_SHOWN(pointer));
    else if (!pointer_follow(d->root, pointer, &target))
        grammar_fail_memory(d->b);
    else if (!is_schema(target))
        document_fail(d, schema, GANDER_ERROR_ARGUMENT,
                      "\"$ref\" names \"%.*s\", where there is no schema", TEXT_SHOWN(pointer));
    return target;
}

static void read_items(Document *d, json_object *schema, Term *term)
{
    json_object *tuple = json_member_of_type(schema, "items", json_type_array);
    json_object *prefix = json_member(schema, "prefixItems");
    if (tuple && prefix)
        document_fail(d, schema, GANDER_ERROR_ARGUMENT,
                      "\"items\" must be one schema beside \"prefixItems\"");
    term->first_items = tuple ? tuple : prefix;
    term->other_items = json_member(schema, tuple ? "additionalItems" : "items");
}

static void read_keywords(Document *d, json_object *schema, Term *term)
{
    for (struct lh_entry *e = json_object_get_object(schema)->head; e; e = e->next)
        term->limits.described |= keyword_check(d, schema, lh_entry_k(e), lh_entry_v(e));
    if (d->b->status)
        return;
    read_limits(schema, &term->limits);
    read_items(d, schema, term);
    term->lists_values =
        json_member(schema, "enum") || json_object_object_get_ex(schema, "const", NULL);
    term->target = read_target(d, schema);
    term->all_of = json_member(schema, "allOf");
    term->any_of = json_member(schema, "anyOf");
    term->one_of = json_member(schema, "oneOf");
    term->pattern = json_member(schema, "pattern");
    term->format = json_member(schema, "format");
    term->properties = json_member(schema, "properties");
    term->required = json_member(schema, "required");
    term->other_properties = json_member(schema, "additionalProperties");
}

static const Term *read_term(Document *d, json_object *schema, uint32_t number)
{
    Term *term = arena_alloc(&d->arena, 1, sizeof *term);
    if (!term)
        return NULL;
    *term = (Term){schema, number, .limits = no_limits};
    if (json_object_is_type(schema, json_type_object))
        read_keywords(d, schema, term);
    else if (!is_schema(schema))
        document_fail(d, schema, GANDER_ERROR_ARGUMENT, "a schema must be an object or a boolean");
    else if (!json_object_get_boolean(schema))
        term->limits.types = 0;
    term->constrains =
        term->limits.types != TYPE_ANY || term->limits.described || term->lists_values;
    return term;
}

const Term *document_term(Document *d, json_object *schema)
{
    if (!grammar_spend(d->b, 1))
        return NULL;
    size_t n_known = d->addresses.count;
    uintptr_t address = (uintptr_t)schema;
    uint32_t number;
    if (!mem_reserve((void *)&d->terms, &d->capacity, n_known + 1, sizeof(Term *)) ||
        !intern(&d->addresses, &address, sizeof address, &number) ||
        (number == n_known && !(d->terms[number] = read_term(d, schema, number)))) {
        grammar_fail_memory(d->b);
        return NULL;
    }
    return d->b->status ? NULL : d->terms[number];
}

void document_free(Document *d)
{
    interner_free(&d->addresses);
    free((void *)d->terms);
    arena_free(&d->arena);
}
