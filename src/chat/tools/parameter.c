#include "chat/tools/parameter.h"

#include "chat/tools/literal.h"
#include "grammar/derivative.h"
#include "grammar/shape.h"
#include "text/unicode.h"

enum { LONGEST_KEY = 256, MAX_VISITS = 256 };

typedef struct Search {
    json_object *root;
    GrammarBuilder b; /* It builds nothing, but limits the work and records a lack of memory. */
    References references;
    size_t n_searched, n_typed; /* Schemas are counted, since references may form a circle. */
} Search;

static json_object *member_named(json_object *object, Text key)
{
    char name[LONGEST_KEY + 1] = {0};
    if (key.length > LONGEST_KEY)
        return NULL;
    memcpy(name, key.bytes, key.length);
    return json_member(object, name);
}

/* What the "$ref" of a schema points to, or NULL. */
static json_object *referent(Search *search, json_object *schema)
{
    json_object *found = NULL;
    if (json_member_string(schema, "$ref"))
        reference_follow(&search->b, &search->references, search->root, schema, &found);
    return found;
}

static bool key_matches(Search *search, const char *pattern, Text key)
{
    Arena arena = {0};
    const char *lacking = NULL;
    const Regex *regex =
        regex_parse(&search->b, text_of(pattern), REGEX_SEARCH | REGEX_GENEROUS, &arena, &lacking);
    bool matches = regex && regex_accepts(&search->b, regex, key);
    arena_free(&arena);
    return matches;
}

static Types types_named(json_object *name)
{
    static const struct {
        const char *name;
        Types types;
    } names[] = {
        {"null", TYPE(null)},     {"boolean", TYPE(boolean)},
        {"integer", TYPE(int)},   {"number", TYPE(int) | TYPE(double)},
        {"string", TYPE(string)}, {"array", TYPE(array)},
        {"object", TYPE(object)},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (text_equals(json_string_text(name), text_of(names[i].name)))
            return names[i].types;
    return ANY_TYPE;
}

static Types type_of(json_object *value)
{
    return 1u << json_object_get_type(value);
}

static Types union_of(json_object *list, Types (*types_of_item)(json_object *))
{
    if (!json_object_is_type(list, json_type_array))
        return ANY_TYPE;
    Types types = 0;
    for (size_t i = 0; i < json_object_array_length(list); i++)
        types |= types_of_item(json_object_array_get_idx(list, i));
    return types;
}

static const char *const combiners[] = {"allOf", "anyOf", "oneOf"};

/* NOLINTBEGIN(misc-no-recursion): no deeper than MAX_VISITS. */
static Types allowed_types(Search *search, json_object *schema)
{
    if (!schema || ++search->n_typed > MAX_VISITS)
        return ANY_TYPE;
    json_object *type = json_member(schema, "type"), *constant;
    Types types = types_named(type) & union_of(type, types_named) &
                  union_of(json_member(schema, "enum"), type_of) &
                  allowed_types(search, referent(search, schema));
    if (json_object_object_get_ex(schema, "const", &constant))
        types &= type_of(constant);
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        json_object *list = json_member_of_type(schema, combiners[i], json_type_array);
        Types all = ANY_TYPE, any = list ? 0 : ANY_TYPE;
        for (size_t k = 0; list && k < json_object_array_length(list); k++) {
            Types one = allowed_types(search, json_object_array_get_idx(list, k));
            all &= one;
            any |= one;
        }
        types &= i == 0 ? all : any;
    }
    return json_member_bool(schema, "nullable", false) ? types | TYPE(null) : types;
}

/* Narrows `types` to those of a property's schema, and returns whether there is one. */
static bool narrow(Search *search, json_object *property, Types *types)
{
    *types &= allowed_types(search, property);
    return property != NULL;
}

static bool find_property(Search *search, json_object *schema, Text key, Types *types)
{
    if (!schema || ++search->n_searched > MAX_VISITS)
        return false;
    bool found = narrow(search, member_named(json_member(schema, "properties"), key), types);
    json_object *patterns = json_member_of_type(schema, "patternProperties", json_type_object);
    for (struct lh_entry *e = patterns ? json_object_get_object(patterns)->head : NULL; e;
         e = e->next)
        if (key_matches(search, lh_entry_k(e), key))
            found |= narrow(search, lh_entry_v(e), types);
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        json_object *list = json_member_of_type(schema, combiners[i], json_type_array);
        for (size_t k = 0; !found && list && k < json_object_array_length(list); k++)
            found = find_property(search, json_object_array_get_idx(list, k), key, types);
    }
    return found || find_property(search, json_member(schema, "then"), key, types) ||
           find_property(search, json_member(schema, "else"), key, types) ||
           find_property(search, referent(search, schema), key, types) ||
           narrow(search, json_member_of_type(schema, "additionalProperties", json_type_object),
                  types);
}
/* NOLINTEND(misc-no-recursion) */

static bool look_up(json_object *schema, Text key, Types *types, TextBuffer *out)
{
    Search search = {schema, {.subject = "the schema"}};
    *types = ANY_TYPE;
    bool found = find_property(&search, schema, key, types);
    out->failed |= search.b.status == GANDER_ERROR_MEMORY;
    references_free(&search.references);
    return found;
}

bool parameter_is_listed(json_object *schema, Text key, TextBuffer *out)
{
    return !json_member(schema, "properties") || look_up(schema, key, &(Types){0}, out);
}

Types parameter_types(json_object *schema, Text key, TextBuffer *out)
{
    Types types;
    look_up(schema, key, &types, out);
    return types;
}

bool arguments_may_fit(json_object *schema, Text arguments, bool *lacks_memory)
{
    json_object *value;
    gander_status status = json_parse(arguments.bytes, arguments.length, "a call", &value, NULL);
    *lacks_memory |= status == GANDER_ERROR_MEMORY;
    if (status != GANDER_OK)
        return false;
    GrammarBuilder b = {.subject = "the schema"};
    Document d = {&b, schema};
    bool fits = schema ? value_fits(&d, document_term(&d, schema, true), value)
                       : json_object_object_length(value) == 0;
    *lacks_memory |= b.status == GANDER_ERROR_MEMORY;
    document_free(&d);
    json_object_put(value);
    return fits || b.status;
}

bool parameter_is_string(Types allowed, Text start)
{
    static const struct {
        Types types;
        const char *first_bytes;
    } others[] = {
        {TYPE(null), "nN"},  {TYPE(boolean), "tTfF"}, {TYPE(int) | TYPE(double), "-0123456789"},
        {TYPE(array), "[("}, {TYPE(object), "{"},
    };
    start = text_trim_start(start);
    if (!(allowed & TYPE(string)) || start.length == 0)
        return false;
    /* These types have no spelling that is longer than "False". */
    if (text_trim_end(start).length > strlen("False"))
        allowed &= ~(TYPE(null) | TYPE(boolean));
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if ((allowed & others[i].types) && strchr(others[i].first_bytes, start.bytes[0]))
            return false;
    return true;
}

/* What an empty text means where it cannot be a string; or NULL. */
static const char *empty_value(Types allowed)
{
    return allowed & TYPE(null)     ? "null"
           : allowed & TYPE(array)  ? "[]"
           : allowed & TYPE(object) ? "{}"
                                    : NULL;
}

/* A set or 1_000 is only read as Python would where the schema asks for a list or a number. */
static bool is_far_fetched(Text value, json_type type, Types allowed)
{
    if (type == json_type_array && value.bytes[0] == '{')
        return (allowed & (TYPE(array) | TYPE(string))) != TYPE(array);
    return (type == json_type_int || type == json_type_double) && (allowed & TYPE(string)) &&
           memchr(value.bytes, '_', value.length);
}

ValueState write_parameter(TextBuffer *out, Types allowed, Text text, bool is_exact)
{
    static const char *const words[] = {"True", "False", "None", NULL};
    Text value = text_trim_end(text_trim_start(text));
    bool may_be_string = allowed & TYPE(string);
    if (value.length == 0 && !may_be_string) {
        append_string(out, empty_value(allowed) ? empty_value(allowed) : "");
        return empty_value(allowed) ? VALUE_WRITTEN : VALUE_ABSENT;
    }
    size_t start = out->length;
    json_type type;
    /* With no type to go by, a text that only Python could read is more likely a string. */
    bool is_read =
        allowed != TYPE(string) && ((!is_exact && allowed != ANY_TYPE) ||
                                    text_is_among(value, words) || json_text_type(value, &type));
    if (is_read && write_literal(out, value, !may_be_string, &type) && type != json_type_string &&
        ((allowed & 1u << type) || !may_be_string) && !is_far_fetched(value, type, allowed))
        return VALUE_WRITTEN;
    out->length = start;
    if (!may_be_string && strchr("[{(", value.bytes[0]))
        return VALUE_IN_DOUBT;
    json_write_string(out, text);
    return VALUE_WRITTEN;
}
