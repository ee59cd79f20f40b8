/* JSON numbers that are multiples of others. Some validators reckon in decimal, and some divide
 * doubles, for which 0.07 is no multiple of 0.01. These numbers satisfy both. */
#ifndef GRAMMAR_MULTIPLES_H
#define GRAMMAR_MULTIPLES_H

#include "grammar/numbers.h"

typedef struct Multiples {
    Bound low, high;
    const double *divisors; /* With none, they are multiples of a millionth. */
    size_t n_divisors;
    bool may_be_whole, may_have_fraction;
} Multiples;

/* A rule for such numbers, of up to 15 digits and without an exponent. */
NodeId grammar_multiples(GrammarBuilder *b, const Multiples *multiples);

/* Whether all validators would say so, or with `is_lenient` whether any might. */
bool is_multiple(long double value, double divisor, bool is_lenient);

#endif
