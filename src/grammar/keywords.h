/* The keywords that gander knows, and what each must hold. */
#ifndef GRAMMAR_KEYWORDS_H
#define GRAMMAR_KEYWORDS_H

#include "grammar/term.h"

/* Fails the builder unless the keyword is well formed, and is enforced or asks for nothing. Returns
 * the types whose values it describes. */
unsigned keyword_check(Document *d, json_object *schema, const char *name, json_object *value);

/* The types that the value of "type" names; 0 if it is malformed. */
unsigned types_named(json_object *value);

bool is_schema(json_object *value);

#endif
