#include "grammar/term.h"

#include "grammar/json_syntax.h"
#include "grammar/pointer.h"
#include "text/unicode.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

NodeId document_fail(Document *d, json_object *schema, gander_status status, const char *format,
                     ...)
{
    if (d->b->status)
        return NEVER;
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    TextBuffer path = {0};
    pointer_find(d->root, schema, &path);
    Text steps = text_buffer_view(&path);
    d->b->status = path.failed ? FAIL_MEMORY(d->b->err)
                               : FAIL(d->b->err, status, "the schema%s%.100s at #%.*s: %s",
                                      d->name ? " of " : "", d->name ? d->name : "",
                                      (int)min_size(steps.length, 300), steps.bytes, cause);
    free(path.bytes);
    return NEVER;
}

static bool is_schema(json_object *value)
{
    return json_object_is_type(value, json_type_object) ||
           json_object_is_type(value, json_type_boolean);
}

static bool is_string(json_object *value)
{
    return json_object_is_type(value, json_type_string);
}

static bool is_boolean(json_object *value)
{
    return json_object_is_type(value, json_type_boolean);
}

static bool is_list(json_object *value)
{
    return json_object_is_type(value, json_type_array);
}

static bool is_number(json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           (json_object_is_type(value, json_type_double) && isfinite(number_value(value)));
}

/* Draft 4 and OpenAPI 3.0 have a flag here. */
static bool is_number_or_flag(json_object *value)
{
    return is_number(value) || is_boolean(value);
}

static bool is_count(json_object *value)
{
    return is_number(value) && number_value(value) >= 0 &&
           number_value(value) == floorl(number_value(value));
}

static bool is_list_of(json_object *list, bool (*fits)(json_object *))
{
    for (size_t i = 0; is_list(list) && i < json_count(list); i++)
        if (!fits(json_object_array_get_idx(list, i)))
            return false;
    return is_list(list);
}

static bool is_schema_list(json_object *value)
{
    return is_list_of(value, is_schema);
}

/* Before draft 2020-12, a list was a tuple. */
static bool is_items(json_object *value)
{
    return is_schema(value) || is_schema_list(value);
}

/* json-c cuts the keys of an object at NUL, so no property can have such a name. */
static bool is_name_text(Text name)
{
    return utf8_valid_length(name) == name.length && !memchr(name.bytes, 0, name.length);
}

static bool is_name(json_object *value)
{
    return is_string(value) && is_name_text(json_text(value));
}

static bool is_name_list(json_object *value)
{
    return is_list_of(value, is_name);
}

static bool is_schema_map(json_object *value)
{
    if (!json_object_is_type(value, json_type_object))
        return false;
    for (struct lh_entry *e = json_object_get_object(value)->head; e; e = e->next)
        if (!is_schema(lh_entry_v(e)) || !is_name_text(text_of(lh_entry_k(e))))
            return false;
    return true;
}

static unsigned type_named(json_object *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } types[] = {
        {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
        {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT},
    };
    for (size_t i = 0; is_string(name) && i < COUNT_OF(types); i++)
        if (text_equals(json_text(name), text_of(types[i].name)))
            return types[i].types;
    return 0;
}

/* The types that the value of "type" names; 0 if it is malformed. */
static unsigned types_named(json_object *value)
{
    unsigned types = type_named(value);
    for (size_t i = 0; is_list(value) && i < json_count(value); i++) {
        unsigned type = type_named(json_object_array_get_idx(value, i));
        if (!type)
            return 0;
        types |= type;
    }
    return types;
}

static bool is_type(json_object *value)
{
    return types_named(value);
}

static const struct {
    const char *name;
    bool (*fits)(json_object *value);
    const char *wanted;
    unsigned describes;
} keywords[] = {
    {"type", is_type, "the name of a JSON type, or a list of them"},
    {"nullable", is_boolean, "true or false"},
    {"enum", is_list, "a list"},
    {"$ref", is_string, "a string"},
    {"allOf", is_schema_list, "a list of schemas"},
    {"anyOf", is_schema_list, "a list of schemas"},
    {"oneOf", is_schema_list, "a list of schemas"},
    {"minimum", is_number, "a number", TYPE_NUMBER},
    {"maximum", is_number, "a number", TYPE_NUMBER},
    {"exclusiveMinimum", is_number_or_flag, "a number", TYPE_NUMBER},
    {"exclusiveMaximum", is_number_or_flag, "a number", TYPE_NUMBER},
    {"minLength", is_count, "a whole number, 0 or more", TYPE_STRING},
    {"maxLength", is_count, "a whole number, 0 or more", TYPE_STRING},
    {"pattern", is_string, "a string", TYPE_STRING},
    {"format", is_string, "a string", TYPE_STRING},
    {"items", is_items, "a schema", TYPE_ARRAY},
    {"prefixItems", is_schema_list, "a list of schemas", TYPE_ARRAY},
    {"additionalItems", is_schema, "a schema", TYPE_ARRAY},
    {"minItems", is_count, "a whole number, 0 or more", TYPE_ARRAY},
    {"maxItems", is_count, "a whole number, 0 or more", TYPE_ARRAY},
    {"properties", is_schema_map, "an object of schemas", TYPE_OBJECT},
    {"required", is_name_list, "a list of names", TYPE_OBJECT},
    {"additionalProperties", is_schema, "a schema", TYPE_OBJECT},
};

/* These may have any value: "const", and the annotations. */
static bool takes_anything(const char *name)
{
    static const char *const names[] = {
        "const",         "$schema",         "$comment",         "$defs",         "definitions",
        "title",         "description",     "default",          "examples",      "example",
        "deprecated",    "readOnly",        "writeOnly",        "discriminator", "externalDocs",
        "contentSchema", "contentEncoding", "contentMediaType",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return strncmp(name, "x-", 2) == 0;
}

/* Keywords that gander cannot enforce, with the values that generators write to mean nothing. */
static bool is_idle(const char *name, json_object *value)
{
    if (strcmp(name, "uniqueItems") == 0)
        return is_boolean(value) && !json_object_get_boolean(value);
    return strcmp(name, "propertyNames") == 0 &&
           types_named(json_member(value, "type")) == TYPE_STRING &&
           json_object_object_length(value) == 1;
}

/* Fails the builder unless the keyword is well formed, and either is enforced or demands nothing.
 * Returns the types whose values it describes. */
static unsigned keyword_check(Document *d, json_object *schema, const char *name,
                              json_object *value)
{
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        if (strcmp(name, keywords[i].name) != 0)
            continue;
        if (!keywords[i].fits(value))
            document_fail(d, schema, GANDER_ERROR_ARGUMENT, "\"%s\" must be %s", name,
                          keywords[i].wanted);
        return keywords[i].describes;
    }
    /* Below the root, an "$id" would change what references mean. */
    bool is_own_id = schema == d->root && strcmp(name, "$id") == 0;
    if (!takes_anything(name) && !is_idle(name, value) && !is_own_id)
        document_fail(d, schema, GANDER_ERROR_UNSUPPORTED,
                      "the keyword \"%.*s\" is not supported; remove it",
                      TEXT_SHOWN(text_of(name)));
    return 0;
}

/* Reading the keywords, once they are checked. */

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
