/* Filters that make numbers. */
#include "jinja/builtins.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

/* The number that a value is or spells, or none. `base` is for integers. */
static Value read_number(Render *r, Value value, int64_t base)
{
    if (value.kind == KIND_UNDEFINED)
        return render_fail_type(r, "a number", value);
    if (value.kind != KIND_STRING)
        return value_is_number(value) ? value : NONE;
    Text text = string_strip(r, value.string, NONE, true, true).text;
    char *digits = render_alloc(r, text.length + 1, 1), *end;
    if (!digits || !text.length || base < 2 || base > 36)
        return NONE;
    memcpy(digits, text.bytes, text.length);
    errno = 0;
    Value number = INTEGER(strtoll(digits, &end, (int)base));
    if ((errno || *end) && !strpbrk(digits, "xX(")) /* Only C reads those as floats. */
        number = REAL(strtod(digits, &end));
    return end == digits + text.length ? number : NONE;
}

static Value to_integer(Render *r, const Call *call)
{
    Value number = read_number(r, call->self, integer_argument(r, call, 1, 10));
    if (!value_is_number(number) || (number.kind == KIND_REAL && !isfinite(number.real)))
        return call->given[0] ? call->at[0] : INTEGER(0);
    if (number.kind != KIND_REAL)
        return INTEGER(number.integer);
    return fabs(number.real) < 0x1p63 ? INTEGER(number.real)
                                      : render_fail(r, "%g does not fit in 64 bits", number.real);
}

static Value to_real(Render *r, const Call *call)
{
    Value number = read_number(r, call->self, 10);
    if (value_is_number(number))
        return REAL(expect_real(r, number));
    return call->given[0] ? call->at[0] : REAL(0);
}

static Value absolute(Render *r, const Call *call)
{
    bool is_negative = signbit(expect_real(r, call->self));
    return operator_apply(r, OPERATOR_MULTIPLY, call->self, INTEGER(is_negative ? -1 : 1));
}

static Value round_number(Render *r, const Call *call)
{
    enum { MOST_DECIMALS = 30 };
    double number = expect_real(r, call->self);
    int64_t decimals = integer_argument(r, call, 0, 0);
    double scale = pow(10, (double)decimals);
    Text method = call->given[1] ? expect_string(r, call->at[1]).text : text_of("common");
    if (text_is(method, "ceil") || text_is(method, "floor"))
        return REAL((*method.bytes == 'c' ? ceil(number * scale) : floor(number * scale)) / scale);
    if (!text_is(method, "common"))
        return render_fail(r, "round's method is common, ceil or floor");
    if (decimals < 0) {
        Value rounded = REAL(nearbyint(number * scale) * pow(10, -(double)decimals));
        return call->self.kind == KIND_REAL ? rounded : to_integer(r, &(Call){rounded});
    }
    if (call->self.kind != KIND_REAL || decimals > MOST_DECIMALS)
        return call->self;
    char digits[MOST_DECIMALS + 320]; /* Printing rounds exactly, which scaling does not. */
    snprintf(digits, sizeof digits, "%.*f", (int)decimals, number);
    return REAL(strtod(digits, NULL));
}

const Builtin jinja_number_filters[] = {
    {"int", to_integer, "default base"},
    {"float", to_real, "default"},
    {"abs", absolute, ""},
    {"round", round_number, "precision method"},
    {0},
};
