/* The binary operators. Integers have 64 bits, and it is an error to need more. */
#include "jinja/builtins.h"

#include <math.h>

const char *operator_spelling(Operator op)
{
    static const char *const spellings[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                            "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return spellings[op];
}

static Value real_arithmetic(Operator op, double a, double b)
{
    double rest = op == OPERATOR_MODULO || op == OPERATOR_FLOOR_DIVIDE ? fmod(a, b) : 0;
    if (rest != 0 && (rest < 0) != (b < 0)) /* A remainder takes the divisor's sign. */
        rest += b;
    switch (op) {
    case OPERATOR_ADD:
        return REAL(a + b);
    case OPERATOR_SUBTRACT:
        return REAL(a - b);
    case OPERATOR_MULTIPLY:
        return REAL(a * b);
    case OPERATOR_DIVIDE:
        return REAL(a / b);
    case OPERATOR_FLOOR_DIVIDE:
        return REAL(round((a - rest) / b));
    case OPERATOR_MODULO:
        return REAL(rest != 0 ? rest : copysign(0, b));
    default:
        return REAL(pow(a, b));
    }
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *out)
{
    for (*out = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*out, base, out)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static bool integer_overflows(Operator op, int64_t a, int64_t b, int64_t *out)
{
    if (op == OPERATOR_ADD)
        return __builtin_add_overflow(a, b, out);
    if (op == OPERATOR_SUBTRACT)
        return __builtin_sub_overflow(a, b, out);
    if (op == OPERATOR_MULTIPLY)
        return __builtin_mul_overflow(a, b, out);
    if (op == OPERATOR_POWER)
        return power_overflows(a, b, out);
    if (a == INT64_MIN && b == -1)
        return true;
    bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    *out = op == OPERATOR_MODULO ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
    return false;
}

static Value arithmetic(Render *r, Operator op, Value a, Value b)
{
    if (op >= OPERATOR_DIVIDE && op <= OPERATOR_MODULO && !value_is_true(b))
        return render_fail(r, "division by zero");
    if (a.kind == KIND_REAL || b.kind == KIND_REAL || op == OPERATOR_DIVIDE ||
        (op == OPERATOR_POWER && b.integer < 0))
        return real_arithmetic(op, expect_real(r, a), expect_real(r, b));
    int64_t result;
    if (integer_overflows(op, a.integer, b.integer, &result))
        return render_fail(r, "the result of %s does not fit in 64 bits", operator_spelling(op));
    return INTEGER(result);
}

static Value add_strings(Render *r, Value a, Value b)
{
    if (a.flavour == FLAVOUR_MARKUP || b.flavour == FLAVOUR_MARKUP) {
        a = value_escaped(r, a);
        b = value_escaped(r, b);
    }
    a.string = string_join(r, a.string, b.string);
    return a;
}

static Value add_lists(Render *r, Value a, Value b)
{
    List sum = {0};
    list_extend(r, &sum, a.list);
    list_extend(r, &sum, b.list);
    return LIST(sum, a.flavour);
}

static Value repeat(Render *r, Value sequence, int64_t times)
{
    if (sequence.kind == KIND_STRING) {
        Writer w = {0};
        write_repeated(r, &w, sequence.string, times);
        return STRING(writer_string(&w));
    }
    List repeated = {0};
    for (; times > 0 && render_spend(r, 1); times--)
        list_extend(r, &repeated, sequence.list);
    return LIST(repeated, sequence.flavour);
}

static bool contains(Render *r, Value whole, Value part)
{
    if (whole.kind == KIND_STRING)
        return render_scan(r, whole.string.text) &&
               text_find(whole.string.text, expect_string(r, part).text, 0) != SIZE_MAX;
    if (whole.kind == KIND_DICT)
        return dict_find(r, whole.dict, part);
    List items = expect_iterable(r, whole);
    FOR_ITEMS (r, item, items)
        if (value_equals(r, *item, part))
            return true;
    return false;
}

static bool holds(Render *r, Operator op, Value a, Value b)
{
    if (op == OPERATOR_EQUAL || op == OPERATOR_UNEQUAL)
        return value_equals(r, a, b) == (op == OPERATOR_EQUAL);
    if (op == OPERATOR_IN || op == OPERATOR_NOT_IN)
        return contains(r, b, a) == (op == OPERATOR_IN);
    int order = value_compare(r, a, b);
    if (order == 0)
        return op == OPERATOR_LESS_EQUAL || op == OPERATOR_GREATER_EQUAL;
    return (order < 0) == (op <= OPERATOR_LESS_EQUAL);
}

static bool repeats(Value sequence, Value times)
{
    return (sequence.kind == KIND_STRING || sequence.kind == KIND_LIST) &&
           (times.kind == KIND_INTEGER || times.kind == KIND_BOOLEAN);
}

Value operator_apply(Render *r, Operator op, Value a, Value b)
{
    if (op >= OPERATOR_EQUAL)
        return BOOLEAN(holds(r, op, a, b));
    if (op == OPERATOR_JOIN)
        return STRING(string_join(r, value_string(r, a), value_string(r, b)));
    if (value_is_number(a) && value_is_number(b))
        return arithmetic(r, op, a, b);
    if (op == OPERATOR_ADD && a.kind == KIND_STRING && b.kind == KIND_STRING)
        return add_strings(r, a, b);
    if (op == OPERATOR_ADD && a.kind == KIND_LIST && b.kind == KIND_LIST && a.flavour == b.flavour)
        return add_lists(r, a, b);
    if (op == OPERATOR_MULTIPLY && (repeats(a, b) || repeats(b, a)))
        return repeats(a, b) ? repeat(r, a, b.integer) : repeat(r, b, a.integer);
    if (op == OPERATOR_MODULO && a.kind == KIND_STRING)
        return format_with_percent(r, a.string, b);
    if (a.kind == KIND_UNDEFINED || b.kind == KIND_UNDEFINED)
        return render_fail_type(r, "an operand", a.kind == KIND_UNDEFINED ? a : b);
    return render_fail(r, "cannot apply %s to %s and %s", operator_spelling(op), value_kind_name(a),
                       value_kind_name(b));
}
