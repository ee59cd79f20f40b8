#include "grammar/keywords.h"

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

bool is_schema(json_object *value)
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

unsigned types_named(json_object *value)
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

/* Any value will do for these: annotations, but for the first. */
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

unsigned keyword_check(Document *d, json_object *schema, const char *name, json_object *value)
{
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        if (strcmp(name, keywords[i].name) != 0)
            continue;
        if (!keywords[i].fits(value))
            document_fail(d, schema, GANDER_ERROR_ARGUMENT, "\"%s\" must be %s", name,
                          keywords[i].wanted);
        return keywords[i].describes;
    }
    /* Further down, an id would change what references mean. */
    bool is_own_id = schema == d->root && strcmp(name, "$id") == 0;
    if (!takes_anything(name) && !is_idle(name, value) && !is_own_id)
        document_fail(d, schema, GANDER_ERROR_UNSUPPORTED,
                      "the keyword \"%.*s\" is not supported; remove it",
                      TEXT_SHOWN(text_of(name)));
    return 0;
}
