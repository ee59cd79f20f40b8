/* json-c, with errors that name the place and lookups that tolerate what is absent. */
#ifndef BASE_JSON_H
#define BASE_JSON_H

#include "base/text.h"

#include <json-c/json.h>

/* Parses JSON whose root is an object or an array, after any byte order mark. `name` is
 * for messages. The caller releases *out with json_object_put(). */
gander_status json_parse(const void *text, size_t length, const char *name, json_object **out,
                         gander_error *err);
gander_status json_read_file(const char *path, json_object **out, gander_error *err);

/* Parses the body of a request, which must be an object in UTF-8. Unlike json_parse(), it refuses
 * what json-c takes beyond the standard, such as NaN and "1.", since a reply may repeat values. */
gander_status json_parse_body(Text body, json_object **out, gander_error *err);

/* Counted from the text, since json-c takes up to 800 bytes for an object and 80 for a number. */
typedef struct JsonCounts {
    size_t objects, lists, values;
} JsonCounts;

JsonCounts json_count_values(Text json);

/* Adds or replaces a member, and takes over `value`. Without memory it returns false, and the
 * caller still owns `value`. */
bool json_set_member(json_object *object, const char *key, json_object *value);

/* The text of a string. It is empty for any other value. */
static inline Text json_text(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return text_of("");
    return (Text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

/* The same, but with NULL bytes for any other value. */
static inline Text json_string_text(json_object *value)
{
    return json_object_is_type(value, json_type_string) ? json_text(value) : (Text){0};
}

/* The member `key`, or NULL if it is absent or null, or `object` is NULL or no object. */
json_object *json_member(const json_object *object, const char *key);

/* The same, and NULL for a member of another type. */
json_object *json_member_of_type(const json_object *object, const char *key, json_type type);
const char *json_member_string(const json_object *object, const char *key);
bool json_member_bool(const json_object *object, const char *key, bool fallback);

#endif
