/* Regular expressions, as parts of a grammar. */
#ifndef GRAMMAR_REGEX_H
#define GRAMMAR_REGEX_H

#include "grammar/automaton.h"

/* The texts of `length` characters that pass all the tests. */
NodeId regex_texts(GrammarBuilder *b, const TextTest *tests, size_t n_tests, Count length,
                   Spelling spelling, NodeId next);

/* Whether this expression alone, with this length, needs no automaton and so meets none of its
 * limits. */
bool regex_is_direct(const Regex *regex, Count length);

/* The texts that match from start to end. A pattern that cannot be read fails the builder. */
NodeId regex_whole(GrammarBuilder *b, Text pattern, NodeId next);

/* The same, for gander's own patterns. */
NodeId grammar_regex(GrammarBuilder *b, const char *pattern, NodeId next);

#endif
