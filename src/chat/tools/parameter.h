/* Formats that write each argument as bare text leave its type to the schema. */
#ifndef CHAT_TOOLS_PARAMETER_H
#define CHAT_TOOLS_PARAMETER_H

#include "base/json_text.h"

/* Writes `text` as the JSON value that the member `key` of `schema` makes of it. Text that is no
 * such value becomes a string, as does all text where the schema allows nothing else. */
void write_parameter(TextBuffer *out, json_object *schema, Text key, Text text);

#endif
