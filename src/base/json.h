/* json-c, with errors that name the place and lookups that tolerate what is absent. */
#ifndef BASE_JSON_H
#define BASE_JSON_H

#include "base/error.h"

#include <json-c/json.h>

/* Parses strict JSON whose root is an object or an array, after any byte order mark. `name` is
 * for messages. The caller releases *out with json_object_put(). */
gander_status json_parse(const void *text, size_t length, const char *name, json_object **out,
                         gander_error *err);
gander_status json_read_file(const char *path, json_object **out, gander_error *err);

/* Adds or replaces a member, and takes over `value`. Without memory it returns false, and the
 * caller still owns `value`. */
bool json_set_member(json_object *object, const char *key, json_object *value);

/* The member `key`, or NULL if it is absent or null, or `object` is NULL or no object. */
json_object *json_member(const json_object *object, const char *key);

/* The same, and NULL for a member of another type. */
json_object *json_member_of_type(const json_object *object, const char *key, json_type type);
const char *json_member_string(const json_object *object, const char *key);
bool json_member_bool(const json_object *object, const char *key, bool fallback);

#endif
