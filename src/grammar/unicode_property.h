/* The characters that \p{...} stands for. */
#ifndef GRAMMAR_UNICODE_PROPERTY_H
#define GRAMMAR_UNICODE_PROPERTY_H

#include "grammar/characters.h"

/* Adds the characters that have a property, or with `is_negated` those that lack it. Unassigned
 * ones, which a later Unicode may give any property, are added only if `is_generous`. Returns false
 * if `name` is not a category, a script or a binary property. */
bool unicode_property_add(GrammarBuilder *b, Text name, bool is_negated, bool is_generous,
                          RangeList *ranges);

#endif
