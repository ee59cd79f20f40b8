/* JSON numbers that are multiples of others, reckoned in decimal as the standard says. */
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

/* With `is_lenient`, a value that is only a rounding error away counts too. */
bool is_multiple(long double value, double divisor, bool is_lenient);

#endif
