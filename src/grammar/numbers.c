#include "grammar/numbers.h"

#include "grammar/regex.h"

#include <math.h>
#include <stdio.h>

enum { N_WHOLE = 19, N_PLACES = 20, N_DIGITS = N_WHOLE + N_PLACES };

/* A magnitude in fixed point, padded with zeros at both ends. */
typedef struct Decimal {
    uint8_t digits[N_DIGITS];
} Decimal;

/* With the fewest places that read back as the same double, so that 0.1 is within a bound of 0.1.
 * If none do, it moves by a last place in the direction `inward`. */
static Decimal decimal_of(long double magnitude, int inward)
{
    char text[2 * N_DIGITS];
    bool is_exact = false;
    for (int places = 0; places <= N_PLACES && !is_exact; places++) {
        snprintf(text, sizeof text, "%.*Lf", places, magnitude);
        is_exact = magnitude == floorl(magnitude) || strtod(text, NULL) == magnitude;
    }
    if (!is_exact)
        snprintf(text, sizeof text, "%.*Lf", N_PLACES,
                 fmaxl(magnitude + inward * powl(10, -N_PLACES), 0));
    Decimal decimal = {0};
    size_t at = N_WHOLE - strspn(text, "0123456789");
    for (const char *c = text; *c; c++)
        if (*c >= '0' && *c <= '9')
            decimal.digits[at++] = (uint8_t)(*c - '0');
    return decimal;
}

static bool are_zeros(const Decimal *decimal, size_t start, size_t end)
{
    while (start < end && !decimal->digits[start])
        start++;
    return start == end;
}

/* Whether the digits so far are those of a bound, which then limits the next one. */
enum { AT_LOW = 1, AT_HIGH = 2, N_EDGES = 4 };

static NodeId digit(GrammarBuilder *b, int least, int low, int high, unsigned edges,
                    const NodeId after[N_EDGES])
{
    int first = edges & AT_LOW && low > least ? low : least, last = edges & AT_HIGH ? high : 9;
    NodeId any = NEVER;
    while (first <= last) {
        unsigned stays = edges & ((first == low ? AT_LOW : 0) | (first == high ? AT_HIGH : 0));
        int end = stays ? first : edges & AT_HIGH ? last - 1 : last;
        NodeId run = grammar_range(b, (uint8_t)('0' + first), (uint8_t)('0' + end), after[stays]);
        any = grammar_either(b, any, run);
        first = end + 1;
    }
    return any;
}

/* The texts without a sign from `low` to `high`, of which `n_digits` count. */
static NodeId magnitudes(GrammarBuilder *b, Decimal low, Decimal high, size_t n_digits, NodeId next)
{
    NodeId after[N_EDGES] = {next, next, next, next}, any = NEVER;
    for (size_t i = n_digits; i-- > 0;) {
        if (i < N_WHOLE && are_zeros(&low, 0, i)) { /* The text may begin at this digit. */
            unsigned edges = AT_LOW | (are_zeros(&high, 0, i) ? AT_HIGH : 0);
            int least = i < N_WHOLE - 1;
            any = grammar_either(b, any,
                                 digit(b, least, low.digits[i], high.digits[i], edges, after));
        }
        NodeId here[N_EDGES];
        for (unsigned edges = 0; edges < N_EDGES; edges++) {
            here[edges] = digit(b, 0, low.digits[i], high.digits[i], edges, after);
            if (i == N_WHOLE)
                here[edges] = grammar_text(b, ".", here[edges]);
            if (i >= N_WHOLE && (!(edges & AT_LOW) || are_zeros(&low, i, N_DIGITS)))
                here[edges] = grammar_either(b, here[edges], next);
        }
        memcpy(after, here, sizeof after);
    }
    return any;
}

/* Both ends are included. There is no negative zero. */
static NodeId between(GrammarBuilder *b, long double low, long double high, size_t n_digits,
                      NodeId next)
{
    const long double largest = INT64_MAX;
    low = fmaxl(low, -largest);
    high = fminl(high, largest);
    if (low > high)
        return NEVER;
    NodeId positive = NEVER, negative = NEVER;
    if (high >= 0)
        positive = magnitudes(b, decimal_of(low > 0 ? low : 0, 1), decimal_of(fabsl(high), -1),
                              n_digits, next);
    if (low < 0) {
        Decimal least = {0};
        least.digits[n_digits - 1] = 1;
        negative = magnitudes(b, high < 0 ? decimal_of(-high, 1) : least, decimal_of(-low, -1),
                              n_digits, next);
    }
    return grammar_either(b, positive, grammar_text(b, "-", negative));
}

NodeId grammar_integer(GrammarBuilder *b, Bound low, Bound high, NodeId next)
{
    return between(b, low.is_exclusive ? floorl(low.value) + 1 : ceill(low.value),
                   high.is_exclusive ? ceill(high.value) - 1 : floorl(high.value), N_WHOLE, next);
}

/* The least double that a lower bound allows. */
static double least_double(long double value, bool is_exclusive)
{
    double near = (double)value;
    return near < value || (near == value && is_exclusive) ? nextafter(near, INFINITY) : near;
}

NodeId grammar_number(GrammarBuilder *b, Bound low, Bound high, NodeId next)
{
    if (isinf(low.value) && isinf(high.value)) /* At most 1e308, which a double holds. */
        return grammar_regex(
            b, "^-?(0|[1-9]\\d{0,18})(\\.\\d{1,20})?([eE][+-]?([01]?\\d\\d?|2[0-8]\\d))?$", next);
    const double largest = 0x1p63 - 1024;
    return between(b, fmax(least_double(low.value, low.is_exclusive), -largest),
                   fmin(-least_double(-high.value, high.is_exclusive), largest), N_DIGITS, next);
}
