/* Reading a request's JSON. A member that is null counts as absent. One of the wrong type or out of
 * range is recorded in `p`, and reads as absent too. Keys are literals. */
#ifndef SERVER_HTTP_FIELDS_H
#define SERVER_HTTP_FIELDS_H

#include "problem.h"

#include <json.h>

/* The object that `text` holds, which the caller releases; or NULL. */
json_object *parse_object(Problem *p, Text text);

json_object *field(json_object *object, const char *key);
json_object *field_of_type(Problem *p, json_object *object, const char *key, json_type type);
json_object *field_required(Problem *p, json_object *object, const char *key, json_type type);

bool field_flag(Problem *p, json_object *object, const char *key, bool fallback);
double field_number(Problem *p, json_object *object, const char *key, double least, double most,
                    double fallback);
int64_t field_integer(Problem *p, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback);

/* Their bytes are NULL if there is no such string, and otherwise end in a NUL. */
Text string_of(json_object *value);
Text field_text(Problem *p, json_object *object, const char *key);
Text field_required_text(Problem *p, json_object *object, const char *key);

/* The members of a list, which may be NULL. `key` names the list in errors. */
size_t list_length(json_object *list);
json_object *list_object(Problem *p, json_object *list, size_t index, const char *key);

/* Appends a list of ids, each below `limit`, to `out` as int32_t. */
void list_tokens(Problem *p, json_object *list, const char *key, size_t limit, TextBuffer *out);

/* Refuses the first of `keys`, which ends in NULL, that is neither false nor empty. */
void refuse_fields(Problem *p, json_object *object, const char *const *keys);

#endif
