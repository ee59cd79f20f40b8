/* The texts that a constrained reply may be. A grammar never changes, so threads may share one. */
#ifndef GANDER_GRAMMAR_H
#define GANDER_GRAMMAR_H

#include "gander/base.h"

typedef struct gander_grammar gander_grammar;

/* Makes the grammar of the JSON values that fit a JSON Schema. A keyword that gander cannot enforce
 * is GANDER_ERROR_UNSUPPORTED, and the message names it. */
GANDER_API gander_status gander_grammar_from_schema(const char *json, size_t length,
                                                    gander_grammar **out, gander_error *err);
GANDER_API void gander_grammar_free(gander_grammar *grammar);

#endif
