#include "grammar/multiples.h"

#include <math.h>

enum {
    MAX_DIGITS = 15, /* A double holds any such number of units exactly. */
    /* How many multiples there are, from the one nearest to zero, if their remainders are too many
     * to follow at every digit. */
    MAX_SPARSE = 1 << 14,
    MAX_REMAINDERS = 128,
};

static int64_t power_of_ten(int exponent)
{
    int64_t power = 1;
    while (exponent-- > 0)
        power *= 10;
    return power;
}

/* A number of `units`, each of which is a one at the last of `places` decimal places. */
typedef struct Scaled {
    int64_t units;
    int places;
} Scaled;

static double value_of(Scaled number)
{
    return (double)number.units / (double)power_of_ten(number.places);
}

/* With the fewest places. It has 0 units if it needs too many digits. */
static Scaled scaled_of(double value)
{
    for (int places = 0; places <= MAX_DIGITS; places++) {
        double units = round(value * (double)power_of_ten(places));
        if (units < (double)power_of_ten(MAX_DIGITS) &&
            value_of((Scaled){(int64_t)units, places}) == value)
            return (Scaled){(int64_t)units, places};
    }
    return (Scaled){0};
}

static int64_t greatest_divisor(int64_t a, int64_t b)
{
    return b ? greatest_divisor(b, a % b) : a;
}

/* It has 0 units if either has, or if it needs too many digits. */
static Scaled least_multiple(Scaled a, Scaled b)
{
    if (!a.units || !b.units)
        return (Scaled){0};
    if (a.places < b.places)
        return least_multiple(b, a);
    int64_t shift = power_of_ten(a.places - b.places), limit = power_of_ten(MAX_DIGITS);
    if (b.units > limit / shift)
        return (Scaled){0};
    b.units *= shift;
    a.units /= greatest_divisor(a.units, b.units);
    if (a.units > limit / b.units)
        return (Scaled){0};
    for (a.units *= b.units; a.places && a.units % 10 == 0; a.places--)
        a.units /= 10;
    return a;
}

bool is_multiple(long double value, double divisor, bool is_lenient)
{
    if (divisor == floor(divisor) && !is_lenient)
        return fmodl(value, divisor) == 0;
    if (is_lenient) {
        long double quotient = value / divisor;
        return fabsl(quotient - roundl(quotient)) <= 1e-9L * fmaxl(1, fabsl(quotient) / 1e6L);
    }
    Scaled number = scaled_of(fabs((double)value)), step = scaled_of(divisor);
    Scaled common = least_multiple(number, step);
    if (common.units)
        return common.units == number.units && common.places == number.places;
    /* A whole number too long to be scaled is still a multiple of whatever divides 1. */
    return value == 0 || (value == floorl(value) && least_multiple(step, (Scaled){1}).units == 1);
}

/* A tree of digits for the multiples of one sign, in which equal subtrees are shared. */
typedef struct Tree {
    GrammarBuilder *b;
    const Multiples *multiples;
    Scaled step;
    int64_t low, high; /* In the units of the step, with both included. */
    Memo by_remainder, by_children;
} Tree;

static bool is_allowed(const Tree *t, int64_t units)
{
    return units >= t->low && units <= t->high && units % t->step.units == 0 &&
           (t->multiples->may_be_whole || units % power_of_ten(t->step.places));
}

static NodeId after_digits(Tree *t, int64_t start, int n_left);

/* One digit from `least` on, and the `n_left` after it. */
static NodeId next_digit(Tree *t, int64_t start, int least, int n_left, bool has_point,
                         bool may_end)
{
    NodeId children[11] = {[10] = 2u * has_point + may_end}, any = NEVER;
    for (int digit = least; digit <= 9; digit++)
        children[digit] = after_digits(t, start + digit * power_of_ten(n_left), n_left);
    uint32_t index;
    size_t n_known = t->by_children.keys.count;
    if (!memo_find(t->b, &t->by_children, children, sizeof children, &index))
        return NEVER;
    if (index < n_known)
        return t->by_children.values[index].number;
    for (int first = 0, last = 0; first <= 9; first = ++last) {
        while (last < 9 && children[last + 1] == children[first])
            last++;
        NodeId run =
            grammar_range(t->b, (uint8_t)('0' + first), (uint8_t)('0' + last), children[first]);
        any = grammar_either(t->b, any, run);
    }
    any = grammar_text(t->b, has_point ? "." : "", any);
    return t->by_children.values[index].number = grammar_either(t->b, any, may_end ? DONE : NEVER);
}

/* What may follow the digits of `start`, all but its last `n_left`, which are zeros. */
static NodeId after_digits(Tree *t, int64_t start, int n_left)
{
    if (!n_left)
        return is_allowed(t, start) ? DONE : NEVER;
    int64_t end = start + power_of_ten(n_left) - 1, step = t->step.units;
    if (end < t->low || start > t->high || end - end % step < start || t->b->status)
        return NEVER;
    /* Away from the bounds, only the remainder matters. */
    bool is_shared = start >= t->low && end <= t->high;
    int64_t key[] = {n_left, start % step, start % power_of_ten(t->step.places) == 0};
    uint32_t index = 0;
    size_t n_known = t->by_remainder.keys.count;
    if (is_shared && !memo_find(t->b, &t->by_remainder, key, sizeof key, &index))
        return NEVER;
    if (is_shared && index < n_known)
        return t->by_remainder.values[index].number;
    NodeId rest = next_digit(t, start, 0, n_left - 1, n_left == t->step.places,
                             n_left <= t->step.places && is_allowed(t, start));
    if (is_shared)
        t->by_remainder.values[index].number = rest;
    return rest;
}

/* The fewest units that a lower bound allows, but no more than too many digits either way. */
static int64_t least_units(Bound low, int places)
{
    int64_t limit = power_of_ten(MAX_DIGITS);
    long double near = floorl(low.value * power_of_ten(places)) - 1;
    int64_t units = (int64_t)fminl(fmaxl(near, 1 - limit), limit);
    while (units < limit && (low.is_exclusive ? value_of((Scaled){units, places}) <= low.value
                                              : value_of((Scaled){units, places}) < low.value))
        units++;
    return units;
}

static NodeId magnitudes(Tree t, int64_t low, int64_t high)
{
    int64_t n_remainders = t.step.units;
    while (n_remainders % 10 == 0)
        n_remainders /= 10;
    int64_t most = n_remainders > MAX_REMAINDERS ? MAX_SPARSE : 0;
    t.low = low;
    t.high = most && (high - low) / t.step.units > most ? low + most * t.step.units : high;
    NodeId any = NEVER;
    for (int n_left = t.step.places; n_left <= MAX_DIGITS && low <= high; n_left++)
        any = grammar_either(t.b, any,
                             next_digit(&t, 0, n_left > t.step.places, n_left, false, false));
    memo_free(&t.by_remainder);
    memo_free(&t.by_children);
    return any;
}

/* There is no negative zero. */
static NodeId multiples_of(GrammarBuilder *b, const Multiples *m, Scaled step)
{
    if (!step.units)
        step = (Scaled){power_of_ten(MAX_DIGITS)}; /* Only zero is left. */
    Tree t = {b, m, step};
    int64_t low = least_units(m->low, step.places);
    int64_t high = -least_units((Bound){-m->high.value, m->high.is_exclusive}, step.places);
    NodeId negative = grammar_text(b, "-", magnitudes(t, high < 0 ? -high : 1, -low));
    return grammar_either(b, negative, magnitudes(t, low > 0 ? low : 0, high));
}

NodeId grammar_multiples(GrammarBuilder *b, const Multiples *m)
{
    Scaled step = m->n_divisors ? scaled_of(m->divisors[0]) : (Scaled){1, 6};
    for (size_t i = 1; i < m->n_divisors; i++)
        step = least_multiple(step, scaled_of(m->divisors[i]));
    return multiples_of(b, m, m->may_have_fraction ? step : least_multiple(step, (Scaled){1}));
}
