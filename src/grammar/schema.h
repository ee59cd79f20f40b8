/* JSON Schemas as rules of a grammar. */
#ifndef GRAMMAR_SCHEMA_H
#define GRAMMAR_SCHEMA_H

#include "base/json.h"
#include "grammar/grammar.h"

/* The JSON values that fit. */
NodeId schema_values(GrammarBuilder *b, json_object *schema);

/* The JSON objects that fit the parameters of the function `name`. */
NodeId schema_arguments(GrammarBuilder *b, json_object *schema, const char *name);

/* Arguments as tags: `open`, a name, one of the next two, the value, and `close`. */
typedef struct ParameterTags {
    const char *open;
    const char *before_text; /* For a string, which is written raw. */
    const char *before_json; /* For any other value. NULL if nothing tells the two apart. */
    const char *close;
} ParameterTags;

/* The same objects, as a run of such tags. The builder's fence must be the closing tag. */
NodeId schema_parameters(GrammarBuilder *b, json_object *schema, const char *name,
                         const ParameterTags *tags);

#endif
