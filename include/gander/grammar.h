/* The texts that a constrained reply may be. A grammar never changes, so threads may share one. */
#ifndef GANDER_GRAMMAR_H
#define GANDER_GRAMMAR_H

#include "gander/base.h"

typedef struct gander_grammar gander_grammar;

/* Makes the grammar of the JSON values that fit a JSON Schema. A keyword that gander cannot enforce
 * is GANDER_ERROR_UNSUPPORTED, and the message names it. */
GANDER_API gander_status gander_grammar_from_schema(const char *json, size_t length,
                                                    gander_grammar **out, gander_error *err);

/* Makes the grammar of the texts that match a regular expression from their start to their end. */
GANDER_API gander_status gander_grammar_from_regex(const char *pattern, size_t length,
                                                   gander_grammar **out, gander_error *err);

/* Makes a grammar from rules in GBNF, llama.cpp's notation. It starts at the rule "root". */
GANDER_API gander_status gander_grammar_from_gbnf(const char *rules, size_t length,
                                                  gander_grammar **out, gander_error *err);

GANDER_API void gander_grammar_free(gander_grammar *grammar);

#endif
