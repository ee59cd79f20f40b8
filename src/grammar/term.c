#include "grammar/term.h"

#include "grammar/json_syntax.h"
#include "grammar/pointer.h"
#include "text/unicode.h"

#include <math.h>
#include <stdarg.h>
#include <stddef.h>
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
    pointer_find(d->root, schema ? schema : d->root, &path);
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

static bool is_positive(json_object *value)
{
    return is_number(value) && number_value(value) > 0;
}

/* In draft 3, a property says itself whether it is required. */
static bool is_required(json_object *value)
{
    return is_name_list(value) || is_boolean(value);
}

static bool is_dependency_map(json_object *value)
{
    if (!json_object_is_type(value, json_type_object))
        return false;
    for (struct lh_entry *e = json_first(value); e; e = e->next)
        if ((!is_schema(lh_entry_v(e)) && !is_name_list(lh_entry_v(e))) ||
            !is_name_text(text_of(lh_entry_k(e))))
            return false;
    return true;
}

#define A_COUNT is_count, "a whole number, 0 or more"
#define A_SCHEMA is_schema, "a schema"
#define SCHEMAS is_schema_list, "a list of schemas"
#define SCHEMA_MAP is_schema_map, "an object of schemas"
#define DEPENDENCIES is_dependency_map, "an object of schemas or lists of names"
#define IN(field) offsetof(Term, field)

/* Any other keyword only annotates, as the standard says. */
static const struct Keyword {
    const char *name;
    bool (*fits)(json_object *value); /* NULL for a keyword that gander cannot enforce. */
    const char *wanted;
    unsigned describes;
    size_t field;       /* Where a term keeps the value, or 0. */
    Draft since, until; /* The first draft that has it, and the first that no longer does. */
} keywords[] = {
    {"type", is_type, "the name of a JSON type, or a list of them"},
    {"enum", is_list, "a list", 0, IN(values)},
    {"$ref", is_string, "a string"},
    {"allOf", SCHEMAS, 0, IN(all_of)},
    {"anyOf", SCHEMAS, 0, IN(any_of)},
    {"oneOf", SCHEMAS, 0, IN(one_of)},
    {"not", A_SCHEMA, 0, IN(negated)},
    {"if", A_SCHEMA, 0, IN(condition), DRAFT_7},
    {"then", A_SCHEMA, 0, IN(then), DRAFT_7},
    {"else", A_SCHEMA, 0, IN(otherwise), DRAFT_7},
    {"minimum", is_number, "a number", TYPE_NUMBER},
    {"maximum", is_number, "a number", TYPE_NUMBER},
    {"exclusiveMinimum", is_number_or_flag, "a number", TYPE_NUMBER},
    {"exclusiveMaximum", is_number_or_flag, "a number", TYPE_NUMBER},
    {"multipleOf", is_positive, "a number above 0", TYPE_NUMBER, IN(divisor)},
    {"minLength", A_COUNT, TYPE_STRING},
    {"maxLength", A_COUNT, TYPE_STRING},
    {"pattern", is_string, "a string", TYPE_STRING, IN(pattern)},
    {"format", is_string, "a string", TYPE_STRING, IN(format)},
    {"items", is_items, "a schema", TYPE_ARRAY, IN(other_items)},
    {"prefixItems", SCHEMAS, TYPE_ARRAY, IN(first_items), DRAFT_2020},
    {"additionalItems", A_SCHEMA, TYPE_ARRAY},
    {"unevaluatedItems", A_SCHEMA, TYPE_ARRAY, IN(unevaluated_items), DRAFT_2019},
    {"minItems", A_COUNT, TYPE_ARRAY},
    {"maxItems", A_COUNT, TYPE_ARRAY},
    {"uniqueItems", is_boolean, "true or false", TYPE_ARRAY},
    {"contains", A_SCHEMA, TYPE_ARRAY, IN(contained), DRAFT_6},
    {"minContains", A_COUNT},
    {"maxContains", A_COUNT},
    {"properties", SCHEMA_MAP, TYPE_OBJECT, IN(properties)},
    {"required", is_required, "a list of names"},
    {"patternProperties", SCHEMA_MAP, TYPE_OBJECT, IN(pattern_properties)},
    {"additionalProperties", A_SCHEMA, TYPE_OBJECT, IN(other_properties)},
    {"unevaluatedProperties", A_SCHEMA, TYPE_OBJECT, IN(unevaluated_properties), DRAFT_2019},
    {"propertyNames", A_SCHEMA, TYPE_OBJECT, IN(names), DRAFT_6},
    {"minProperties", A_COUNT, TYPE_OBJECT},
    {"maxProperties", A_COUNT, TYPE_OBJECT},
    {"dependencies", DEPENDENCIES, TYPE_OBJECT, IN(dependencies[0]), DRAFT_3, DRAFT_2019},
    {"dependentRequired", DEPENDENCIES, TYPE_OBJECT, IN(dependencies[1]), DRAFT_2019},
    {"dependentSchemas", DEPENDENCIES, TYPE_OBJECT, IN(dependencies[2]), DRAFT_2019},
    {"$dynamicRef", .since = DRAFT_2020},
    {"$recursiveRef", .since = DRAFT_2019},
    {"extends", .until = DRAFT_4},
    {"disallow", .until = DRAFT_4},
    {"divisibleBy", .until = DRAFT_4},
};

/* A strict term also obeys the keywords of other drafts, which its author surely meant. */
static void read_keyword(Document *d, Term *term, const char *name, json_object *value)
{
    const struct Keyword *k = keywords, *end = keywords + COUNT_OF(keywords);
    while (k < end && strcmp(name, k->name) != 0)
        k++;
    if (k == end)
        return;
    Draft draft = draft_of(d->root);
    bool is_in_draft = draft >= k->since && (!k->until || draft < k->until);
    if (!is_in_draft && (term->is_lenient || !k->fits || !k->fits(value)))
        return;
    if (!k->fits)
        document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                      "the keyword \"%s\" is not supported; remove it", name);
    else if (!k->fits(value))
        document_fail(d, term->schema, GANDER_ERROR_ARGUMENT, "\"%s\" must be %s", name, k->wanted);
    else if (k->field)
        *(json_object **)((char *)term + k->field) = value;
    term->limits.described |= k->describes;
}

/* Reading the keywords, once they are checked. */

const Limits no_limits = {
    TYPE_ANY, 0, {-INFINITY}, {INFINITY}, {0, UNBOUNDED}, {0, UNBOUNDED}, {0, UNBOUNDED},
};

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
    limits->n_properties = count_within(limits->n_properties, by->n_properties);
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

static Count read_counts(json_object *schema, const char *least, const char *most)
{
    return (Count){read_count(schema, least, 0), read_count(schema, most, UNBOUNDED)};
}

static void read_limits(const Document *d, Term *term)
{
    json_object *schema = term->schema, *type = json_member(schema, "type");
    Limits *limits = &term->limits;
    /* "nullable" is OpenAPI's, whose schemas name no draft. */
    bool is_nullable = json_member_bool(schema, "nullable", false) &&
                       (term->is_lenient || draft_of(d->root) == DRAFT_UNNAMED);
    if (type)
        limits->types = types_named(type) | (is_nullable ? TYPE_NULL : 0);
    read_bound(schema, "minimum", "exclusiveMinimum", 1, &limits->low);
    read_bound(schema, "maximum", "exclusiveMaximum", -1, &limits->high);
    limits->length = read_counts(schema, "minLength", "maxLength");
    limits->n_items = read_counts(schema, "minItems", "maxItems");
    limits->n_properties = read_counts(schema, "minProperties", "maxProperties");
}

static json_object *read_target(Document *d, json_object *schema)
{
    json_object *reference = json_member(schema, "$ref"), *target = NULL;
    if (!is_string(reference))
        return NULL;
    if (!reference_follow(d->b, &d->references, d->root, schema, &target))
        document_fail(d, schema, GANDER_ERROR_UNSUPPORTED,
                      "\"$ref\" names another document, \"%.*s\"; copy that into \"$defs\"",
                      TEXT_SHOWN(json_text(reference)));
    else if (!is_schema(target))
        document_fail(d, schema, GANDER_ERROR_ARGUMENT,
                      "\"$ref\" names \"%.*s\", where there is no schema",
                      TEXT_SHOWN(json_text(reference)));
    return target;
}

static void read_items(Document *d, Term *term)
{
    json_object *schema = term->schema;
    Draft draft = draft_of(d->root);
    if (is_list(term->other_items)) {
        if (term->first_items)
            document_fail(d, schema, GANDER_ERROR_ARGUMENT,
                          "\"items\" must be one schema beside \"prefixItems\"");
        term->first_items = term->other_items;
        term->other_items = json_member(schema, "additionalItems");
    } else if (term->other_items && draft < DRAFT_2020) {
        term->first_items = NULL; /* In these drafts, "items" is for every item. */
    }
    term->is_set = json_member_bool(schema, "uniqueItems", false);
    term->n_contained = (Count){1, UNBOUNDED};
    if (draft >= DRAFT_2019)
        term->n_contained = (Count){read_count(schema, "minContains", 1),
                                    read_count(schema, "maxContains", UNBOUNDED)};
    if (term->contained)
        term->limits.n_items =
            count_within(term->limits.n_items, (Count){term->n_contained.least, UNBOUNDED});
}

static void read_keywords(Document *d, Term *term)
{
    json_object *schema = term->schema;
    Draft draft = draft_of(d->root);
    term->target = read_target(d, schema);
    term->combines = term->target;
    if (term->target && term->is_lenient && draft < DRAFT_2019)
        return; /* These drafts ignore whatever stands beside a reference. */
    for (struct lh_entry *e = json_first(schema); e && grammar_spend(d->b, 1); e = e->next)
        read_keyword(d, term, lh_entry_k(e), lh_entry_v(e));
    if (d->b->status)
        return;
    read_limits(d, term);
    read_items(d, term);
    if ((term->required = json_member_of_type(schema, "required", json_type_array)))
        term->limits.described |= TYPE_OBJECT;
    term->has_constant = (!term->is_lenient || draft >= DRAFT_6) &&
                         json_object_object_get_ex(schema, "const", &term->constant);
    term->lists_values = term->values || term->has_constant;
    term->tag = json_member_string(json_member(schema, "discriminator"), "propertyName");
    if (!term->then && !term->otherwise)
        term->condition = NULL;
    term->combines |=
        term->all_of || term->any_of || term->one_of || term->negated || term->condition;
    for (size_t i = 0; i < N_DEPENDENCY_KEYWORDS; i++)
        term->combines |= term->dependencies[i] != NULL;
}

/* Returns a blank term if the key is new, which the caller fills. *found is the key's term. */
static Term *add_term(Document *d, const void *key, size_t size, const Term **found)
{
    uint32_t number;
    *found = NULL;
    if (!memo_find(d->b, &d->terms, key, size, &number) ||
        (*found = d->terms.values[number].pointer) || !grammar_spend(d->b, sizeof(Term) / 8))
        return NULL;
    Term *term = arena_alloc(&d->arena, 1, sizeof *term);
    if (term)
        *term = (Term){.number = number, .limits = no_limits};
    else
        grammar_fail_memory(d->b);
    *found = d->terms.values[number].pointer = term;
    return term;
}

const Term *document_term(Document *d, json_object *schema, bool is_lenient)
{
    const Term *found = NULL;
    uintptr_t key = (uintptr_t)schema + is_lenient; /* Addresses are even. */
    Term *term = schema ? add_term(d, &key, sizeof key, &found) : NULL;
    if (!term)
        return found;
    term->schema = schema;
    term->is_lenient = is_lenient;
    if (json_object_is_type(schema, json_type_object))
        read_keywords(d, term);
    else if (!is_schema(schema))
        document_fail(d, schema, GANDER_ERROR_ARGUMENT, "a schema must be an object or a boolean");
    else if (!json_object_get_boolean(schema))
        term->limits.types = 0;
    term->constrains =
        term->limits.types != TYPE_ANY || term->limits.described || term->lists_values;
    return d->b->status ? NULL : term;
}

/* ---- Derived terms ---- */

static Count count_beyond(Count count, bool is_above)
{
    if (is_above ? count.most == UNBOUNDED : count.least == 0)
        return (Count){1, 0};
    return is_above ? (Count){count.most + 1, UNBOUNDED} : (Count){0, count.least - 1};
}

static void derive_beyond(Limits *limits, const Limits *rival, unsigned type, bool is_above)
{
    limits->types = limits->described = type;
    if (type == TYPE_STRING)
        limits->length = count_beyond(rival->length, is_above);
    else if (type == TYPE_ARRAY)
        limits->n_items = count_beyond(rival->n_items, is_above);
    else if (type == TYPE_OBJECT)
        limits->n_properties = count_beyond(rival->n_properties, is_above);
    else if (is_above)
        limits->low = (Bound){rival->high.value, !rival->high.is_exclusive};
    else
        limits->high = (Bound){rival->low.value, !rival->low.is_exclusive};
}

static void derive(Document *d, Term *term, Demand demand)
{
    const Term *rival = demand.rival;
    switch ((DemandKind)demand.kind) {
    case DEMAND_TYPES:
        term->limits.types = demand.number;
        break;
    case DEMAND_AVOID:
        term->avoided = rival;
        term->combines = true;
        break;
    case DEMAND_UNFIT:
        term->unfit = rival;
        break;
    case DEMAND_UNMATCHED:
        term->limits.types = TYPE_STRING;
        term->unmatched = rival->pattern;
        break;
    case DEMAND_BELOW:
    case DEMAND_ABOVE:
        derive_beyond(&term->limits, &rival->limits, demand.number, demand.kind == DEMAND_ABOVE);
        break;
    case DEMAND_ABSENT:
        term->name = demand.name;
        term->member = document_derive(d, (Demand){DEMAND_TYPES, 0});
        break;
    case DEMAND_PRESENT:
        term->name = demand.name;
        term->needs_name = true;
        term->member = rival ? document_derive(d, (Demand){DEMAND_AVOID, .rival = rival}) : NULL;
        break;
    case DEMAND_ITEM:
        term->limits.types = TYPE_ARRAY;
        term->limits.n_items.least = demand.number == UNBOUNDED ? 0 : demand.number + 1;
        term->index = demand.number;
        term->item = document_derive(d, (Demand){DEMAND_AVOID, .rival = rival});
        break;
    }
    term->constrains = !term->combines;
}

const Term *document_derive(Document *d, Demand demand)
{
    uint32_t name;
    if (demand.name) { /* Equal names get one address, and so make equal keys. */
        if (!grammar_intern(d->b, &d->names, demand.name, strlen(demand.name) + 1, &name))
            return NULL;
        demand.name = d->names.keys[name].bytes;
    }
    const Term *found;
    Term *term = add_term(d, &demand, sizeof demand, &found);
    if (term)
        derive(d, term, demand);
    return d->b->status ? NULL : found;
}

/* ---- Documents ---- */

const Regex *document_regex(Document *d, const Term *term, Text pattern, bool is_generous)
{
    uint32_t key[2] = {0, is_generous}, index;
    if (!grammar_intern(d->b, &d->names, pattern.bytes, pattern.length, &key[0]) ||
        !memo_find(d->b, &d->patterns, key, sizeof key, &index))
        return NULL;
    const char *lacking = NULL;
    unsigned flags = REGEX_SEARCH | (is_generous ? REGEX_GENEROUS : 0);
    if (!d->patterns.values[index].pointer)
        d->patterns.values[index].pointer =
            (Regex *)regex_parse(d->b, pattern, flags, &d->arena, &lacking);
    if (lacking && !term->is_lenient)
        document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                      "a pattern with %s is not supported; simplify or remove it", lacking);
    return d->patterns.values[index].pointer;
}

bool document_descend(Document *d, const Term *term)
{
    enum { MAX_DEPTH = 512 };
    if (++d->depth > MAX_DEPTH)
        document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"$ref\" leads in a circle, or schemas combine more than %d deep",
                      MAX_DEPTH);
    return grammar_spend(d->b, 1);
}

void document_free(Document *d)
{
    references_free(&d->references);
    memo_free(&d->terms);
    memo_free(&d->patterns);
    memo_free(&d->strings);
    memo_free(&d->verdicts);
    interner_free(&d->names);
    arena_free(&d->arena);
}
