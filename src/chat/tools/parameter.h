/* Formats that write each argument as bare text leave its type to the schema. */
#ifndef CHAT_TOOLS_PARAMETER_H
#define CHAT_TOOLS_PARAMETER_H

#include "base/json_text.h"

typedef unsigned Types; /* A bit for each json_type. */

#define TYPE(name) (1u << json_type_##name)
#define ANY_TYPE (~0u)

/* These two look up the member `key` of a tool's schema, and note a lack of memory in `out`. A
 * schema with no "properties" is taken to list every key. */
bool parameter_is_listed(json_object *schema, Text key, TextBuffer *out);
Types parameter_types(json_object *schema, Text key, TextBuffer *out);

/* False if the JSON object `arguments` surely does not fit the schema. A NULL one allows only {}.
 */
bool arguments_may_fit(json_object *schema, Text arguments, bool *lacks_memory);

/* Whether any text that begins with `start` will be written as a string. */
bool parameter_is_string(Types allowed, Text start);

typedef enum ValueState {
    VALUE_WRITTEN,
    VALUE_ABSENT,   /* The text is empty, and that can only mean that there is no value. */
    VALUE_IN_DOUBT, /* It begins as a list or an object, but is none, and cannot be a string. */
} ValueState;

/* Writes `text` as a JSON value of an allowed type. Other text becomes a string, as does all text
 * where nothing else is allowed. With `is_exact`, as under a grammar, only strict JSON, True, False
 * and None are values. */
ValueState write_parameter(TextBuffer *out, Types allowed, Text text, bool is_exact);

#endif
