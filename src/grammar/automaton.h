/* Builds a part of a grammar from a deterministic automaton, for what a grammar cannot say itself:
 * lookaround, negation, and several demands on one text. */
#ifndef GRAMMAR_AUTOMATON_H
#define GRAMMAR_AUTOMATON_H

#include "grammar/derivative.h"

/* Texts of `length` characters that pass all the tests. If the automaton would be too large, the
 * longest texts are left out. */
NodeId automaton_texts(GrammarBuilder *b, const TextTest *tests, size_t n_tests, Count length,
                       Spelling spelling, NodeId next);

#endif
