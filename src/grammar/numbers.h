/* JSON numbers within bounds. */
#ifndef GRAMMAR_NUMBERS_H
#define GRAMMAR_NUMBERS_H

#include "grammar/grammar.h"

/* A long double holds any double and any integer of 64 bits. No bound is an infinite one. */
typedef struct Bound {
    long double value;
    bool is_exclusive;
} Bound;

/* Every integer between the bounds that fits 64 bits with a sign. */
NodeId grammar_integer(GrammarBuilder *b, Bound low, Bound high, NodeId next);

/* Numbers that are still between the bounds once read as doubles. With any bound, they have no
 * exponent. */
NodeId grammar_number(GrammarBuilder *b, Bound low, Bound high, NodeId next);

#endif
