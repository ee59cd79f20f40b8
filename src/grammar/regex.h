/* Regular expressions without backreferences or lookaround, as parts of a grammar. */
#ifndef GRAMMAR_REGEX_H
#define GRAMMAR_REGEX_H

#include "grammar/characters.h"

/* The texts of `length` characters that match. If they cannot be built, *lacking names the feature
 * that the pattern would need. */
NodeId regex_matches(GrammarBuilder *b, Text pattern, Count length, Spelling spelling, NodeId next,
                     const char **lacking);

/* The same, for gander's own patterns. */
NodeId grammar_regex(GrammarBuilder *b, const char *pattern, NodeId next);

#endif
