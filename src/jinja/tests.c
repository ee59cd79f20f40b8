/* What may follow `is`. */
#include "jinja/builtins.h"

#define ONLY(kind) (1 << KIND_##kind)

/* The variant is a set of kinds. */
static Value is_of_kind(Render *r, const Call *call)
{
    (void)r;
    return BOOLEAN(call->variant >> call->self.kind & 1);
}

static Value is_boolean(Render *r, const Call *call)
{
    (void)r;
    return BOOLEAN(call->self.kind == KIND_BOOLEAN && call->self.integer == call->variant);
}

static Value is_escaped(Render *r, const Call *call)
{
    (void)r;
    return BOOLEAN(call->self.flavour == FLAVOUR_MARKUP);
}

static Value compares(Render *r, const Call *call)
{
    return operator_apply(r, (Operator)call->variant, call->self, call->at[0]);
}

static Value is_same(Render *r, const Call *call)
{
    return BOOLEAN(call->self.kind == call->at[0].kind && value_equals(r, call->self, call->at[0]));
}

/* The variant is the remainder, and the divisor is 2 unless it is a parameter. */
static Value has_remainder(Render *r, const Call *call)
{
    Value divisor = call->given[0] ? call->at[0] : INTEGER(2);
    Value remainder = operator_apply(r, OPERATOR_MODULO, call->self, divisor);
    return BOOLEAN(value_equals(r, remainder, INTEGER(call->variant)));
}

static Value has_case(Render *r, const Call *call)
{
    Text text = value_string(r, call->self).text;
    return BOOLEAN(render_spend(r, text.length) && text_has_case(text, (Case)call->variant));
}

enum { SEQUENCES = ONLY(UNDEFINED) | ONLY(STRING) | ONLY(LIST) | ONLY(DICT) };

const Builtin jinja_tests[] = {
    {"defined", is_of_kind, "", ~ONLY(UNDEFINED)},
    {"undefined", is_of_kind, "", ONLY(UNDEFINED)},
    {"none", is_of_kind, "", ONLY(NONE)},
    {"boolean", is_of_kind, "", ONLY(BOOLEAN)},
    {"integer", is_of_kind, "", ONLY(INTEGER)},
    {"float", is_of_kind, "", ONLY(REAL)},
    {"number", is_of_kind, "", ONLY(BOOLEAN) | ONLY(INTEGER) | ONLY(REAL)},
    {"string", is_of_kind, "", ONLY(STRING)},
    {"mapping", is_of_kind, "", ONLY(DICT)},
    {"sequence", is_of_kind, "", SEQUENCES},
    {"iterable", is_of_kind, "", SEQUENCES | ONLY(LOOP)},
    {"callable", is_of_kind, "", ONLY(UNDEFINED) | ONLY(LOOP) | ONLY(MACRO) | ONLY(BUILTIN)},
    {"true", is_boolean, "", true},
    {"false", is_boolean, "", false},
    {"escaped", is_escaped, ""},
    {"sameas", is_same, "other"},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"lower", has_case, "", CASE_LOWER},
    {"upper", has_case, "", CASE_UPPER},
    {"in", compares, "seq", OPERATOR_IN},
    {"==", compares, "other", OPERATOR_EQUAL},
    {"eq", compares, "other", OPERATOR_EQUAL},
    {"equalto", compares, "other", OPERATOR_EQUAL},
    {"!=", compares, "other", OPERATOR_UNEQUAL},
    {"ne", compares, "other", OPERATOR_UNEQUAL},
    {"<", compares, "other", OPERATOR_LESS},
    {"lt", compares, "other", OPERATOR_LESS},
    {"lessthan", compares, "other", OPERATOR_LESS},
    {"<=", compares, "other", OPERATOR_LESS_EQUAL},
    {"le", compares, "other", OPERATOR_LESS_EQUAL},
    {">", compares, "other", OPERATOR_GREATER},
    {"gt", compares, "other", OPERATOR_GREATER},
    {"greaterthan", compares, "other", OPERATOR_GREATER},
    {">=", compares, "other", OPERATOR_GREATER_EQUAL},
    {"ge", compares, "other", OPERATOR_GREATER_EQUAL},
    {0},
};
