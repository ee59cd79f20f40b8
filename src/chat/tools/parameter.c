#include "chat/tools/parameter.h"

#include "grammar/pointer.h"
#include "text/unicode.h"

typedef unsigned Types; /* A bit for each json_type. */

#define TYPE(name) (1u << json_type_##name)
#define ANY_TYPE (~0u)

enum { LONGEST_KEY = 256, MAX_VISITS = 256 };

typedef struct Search {
    json_object *root;
    TextBuffer *out; /* It records a lack of memory. */
    size_t visits;   /* References may form a circle. */
} Search;

static json_object *member_named(json_object *object, Text key)
{
    char name[LONGEST_KEY + 1] = {0};
    if (key.length > LONGEST_KEY)
        return NULL;
    memcpy(name, key.bytes, key.length);
    return json_member(object, name);
}

/* What a "$ref" such as "#/$defs/Unit" points to, or NULL. */
static json_object *referent(const Search *search, json_object *schema)
{
    Text pointer = json_text(json_member(schema, "$ref"));
    json_object *found = NULL;
    if (text_starts_with(pointer, text_of("#")))
        search->out->failed |= !pointer_follow(search->root, pointer, &found);
    return found;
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
    if (!schema || ++search->visits > MAX_VISITS)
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

static json_object *find_property(Search *search, json_object *schema, Text key)
{
    if (!schema || ++search->visits > MAX_VISITS)
        return NULL;
    json_object *found = member_named(json_member(schema, "properties"), key);
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        json_object *list = json_member_of_type(schema, combiners[i], json_type_array);
        for (size_t k = 0; !found && list && k < json_object_array_length(list); k++)
            found = find_property(search, json_object_array_get_idx(list, k), key);
    }
    if (!found)
        found = find_property(search, referent(search, schema), key);
    return found ? found : json_member_of_type(schema, "additionalProperties", json_type_object);
}
/* NOLINTEND(misc-no-recursion) */

/* Some templates print values as Python does, and so their models write them. */
static Text without_python(Text text)
{
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (text_equals(text, text_of(words[i][0])))
            return text_of(words[i][1]);
    return text;
}

void write_parameter(TextBuffer *out, json_object *schema, Text key, Text text)
{
    json_object *property = find_property(&(Search){schema, out}, schema, key);
    Types allowed = allowed_types(&(Search){schema, out}, property);
    Text value = without_python(text_trim_end(text_trim_start(text)));
    json_type type;
    if (json_text_type(value, &type) && type != json_type_string &&
        ((allowed & 1u << type) || !(allowed & TYPE(string))))
        text_buffer_append(out, value);
    else
        json_write_string(out, text);
}
