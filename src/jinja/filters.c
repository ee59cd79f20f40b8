/* Every filter but those for JSON. */
#include "jinja/builtins.h"
#include "text/unicode.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

/* ---- Filters on text, and `default` ---- */

static Value or_default(Render *r, const Call *call)
{
    (void)r;
    if (value_is_true(call->at[1]) ? value_is_true(call->self) : call->self.kind != KIND_UNDEFINED)
        return call->self;
    return call->given[0] ? call->at[0] : string_of_data(text_of(""));
}

/* The variant is the flavour that the result gains. */
static Value to_string(Render *r, const Call *call)
{
    bool is_markup = call->variant == FLAVOUR_MARKUP || call->self.flavour == FLAVOUR_MARKUP;
    return (Value){KIND_STRING, is_markup ? FLAVOUR_MARKUP : FLAVOUR_PLAIN,
                   .string = value_string(r, call->self)};
}

static Value escape(Render *r, const Call *call)
{
    return value_escaped(r, call->self);
}

static Value trim(Render *r, const Call *call)
{
    Value result = to_string(r, call);
    result.string = string_strip(r, result.string, call->at[0], true, true);
    return result;
}

static Value change_case(Render *r, const Call *call)
{
    return STRING(string_in_case(r, value_string(r, call->self), (Case)call->variant));
}

static Value replace(Render *r, const Call *call)
{
    return STRING(string_replace(r, value_string(r, call->self), value_string(r, call->at[0]),
                                 value_string(r, call->at[1]), integer_argument(r, call, 2, -1)));
}

static Value format(Render *r, const Call *call)
{
    Arguments all = call->all;
    return format_with_percent(r, value_string(r, call->self),
                               all.named.count ? DICT(all.named)
                                               : LIST(all.positional, FLAVOUR_TUPLE));
}

static Value center(Render *r, const Call *call)
{
    Value width = INTEGER(integer_argument(r, call, 0, 80));
    return builtin_call(r, builtin_find(jinja_string_methods, text_of("center")),
                        STRING(value_string(r, call->self)), (Arguments){{&width, 1}});
}

static Value indent(Render *r, const Call *call)
{
    bool first = value_is_true(call->at[1]), blank = value_is_true(call->at[2]);
    String whole = string_join(r, expect_string(r, call->self), (String){text_of("\n")});
    List lines = string_lines(r, whole, false);
    Writer w = {0};
    FOR_ITEMS (r, line, lines) {
        bool is_first = line == lines.items;
        write_own(r, &w, is_first ? "" : "\n");
        if (is_first ? first : blank || line->string.text.length) {
            if (call->at[0].kind == KIND_STRING)
                write_string(r, &w, call->at[0].string);
            else
                write_spaces(r, &w, integer_argument(r, call, 0, 4));
        }
        write_string(r, &w, line->string);
    }
    return STRING(writer_string(&w));
}

static Value truncate_text(Render *r, const Call *call)
{
    String string = value_string(r, call->self);
    String end = call->given[2] ? expect_string(r, call->at[2]) : (String){text_of("...")};
    int64_t length = integer_argument(r, call, 0, 255), leeway = integer_argument(r, call, 3, 5);
    int64_t end_length = (int64_t)text_count_characters(end.text);
    if (length < end_length || leeway < 0)
        return render_fail(r, "truncate has no room for its ending");
    if ((int64_t)text_count_characters(string.text) - length <= leeway)
        return STRING(string);
    String kept = value_slice(r, STRING(string), NONE, INTEGER(length - end_length), NONE).string;
    size_t last_word = kept.text.length;
    while (last_word && kept.text.bytes[last_word - 1] != ' ')
        last_word--;
    if (last_word && !value_is_true(call->at[1]))
        kept = string_slice(kept, 0, last_word - 1);
    return STRING(string_join(r, kept, end));
}

static Value count_words(Render *r, const Call *call)
{
    size_t count = 0;
    bool was_word = false;
    for (Text text = value_string(r, call->self).text; text.length && render_spend(r, 1);) {
        Character c = utf8_first(text);
        bool is_word = c.code >= 0 && unicode_is_word(c.code);
        count += is_word && !was_word;
        was_word = is_word;
        text = text_from(text, c.length);
    }
    return INTEGER(count);
}

/* ---- Filters that make numbers ---- */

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

/* ---- Filters on sequences ---- */

/* Looks up an `attribute` argument, such as "function.name" or 0. None gives the item itself. */
static Value follow(Render *r, Value item, Value path)
{
    if (path.kind != KIND_STRING)
        return path.kind <= KIND_NONE ? item : value_item(r, item, path);
    Text text = path.string.text;
    for (size_t start = 0, end; start <= text.length && render_spend(r, 1); start = end + 1) {
        end = min_size(text_find(text, text_of("."), start), text.length);
        Text part = text_slice(text, start, end);
        uint32_t index;
        item = value_item(r, item,
                          text_to_number(part, 10, &index) ? INTEGER(index) : string_of_data(part));
    }
    return item;
}

static Value sort_key(Render *r, Value item, Value path, Value case_sensitive)
{
    Value key = follow(r, item, path);
    if (key.kind != KIND_STRING || value_is_true(case_sensitive))
        return key;
    return STRING(string_in_case(r, key.string, CASE_LOWER));
}

/* Each item under its key, in the order of the keys. */
static Dict sorted_by(Render *r, List items, Value path, Value case_sensitive, bool descending)
{
    Dict keyed = {0};
    FOR_ITEMS (r, item, items)
        dict_append(r, &keyed, sort_key(r, *item, path, case_sensitive), *item);
    entries_sort(r, keyed.entries, keyed.count, descending);
    return keyed;
}

static Value length(Render *r, const Call *call)
{
    Value self = call->self;
    if (self.kind == KIND_STRING)
        return INTEGER(text_count_characters(self.string.text));
    return INTEGER(self.kind == KIND_DICT ? self.dict.count : expect_iterable(r, self).count);
}

static Value to_list(Render *r, const Call *call)
{
    return LIST(expect_iterable(r, call->self), FLAVOUR_PLAIN);
}

/* The variant is the index. */
static Value pick(Render *r, const Call *call)
{
    Value items = call->self.kind == KIND_STRING ? call->self : to_list(r, call);
    return value_item(r, items, INTEGER(call->variant));
}

static Value reverse(Render *r, const Call *call)
{
    if (call->self.kind == KIND_STRING)
        return value_slice(r, call->self, NONE, NONE, INTEGER(-1));
    return LIST(list_reversed(r, expect_iterable(r, call->self)), FLAVOUR_GENERATOR);
}

static List pairs_of(Render *r, Value mapping)
{
    if (mapping.kind == KIND_DICT)
        return dict_pairs(r, mapping.dict);
    render_fail_type(r, "a mapping", mapping);
    return (List){0};
}

static Value items(Render *r, const Call *call)
{
    List pairs = call->self.kind == KIND_UNDEFINED ? (List){0} : pairs_of(r, call->self);
    return LIST(pairs, FLAVOUR_GENERATOR);
}

static Value sort_dict(Render *r, const Call *call)
{
    bool by_value = call->given[1] && text_is(expect_string(r, call->at[1]).text, "value");
    Dict sorted = sorted_by(r, pairs_of(r, call->self), INTEGER(by_value), call->at[0],
                            value_is_true(call->at[2]));
    return LIST(dict_list_values(r, sorted), FLAVOUR_PLAIN);
}

static Value sort(Render *r, const Call *call)
{
    Dict sorted = sorted_by(r, expect_iterable(r, call->self), call->at[2], call->at[1],
                            value_is_true(call->at[0]));
    return LIST(dict_list_values(r, sorted), FLAVOUR_PLAIN);
}

/* The variant is true for the greatest. */
static Value extreme(Render *r, const Call *call)
{
    Dict sorted =
        sorted_by(r, expect_iterable(r, call->self), call->at[1], call->at[0], call->variant);
    return sorted.count ? sorted.entries[0].value : UNDEFINED;
}

static Value unique(Render *r, const Call *call)
{
    List all = expect_iterable(r, call->self);
    Dict seen = {0};
    FOR_ITEMS (r, item, all) {
        Value key = sort_key(r, *item, call->at[1], call->at[0]);
        if (!dict_find(r, seen, key))
            dict_append(r, &seen, key, *item);
    }
    return LIST(dict_list_values(r, seen), FLAVOUR_GENERATOR);
}

static Value join(Render *r, const Call *call)
{
    List all = expect_iterable(r, call->self);
    Writer w = {0};
    FOR_ITEMS (r, item, all) {
        if (item != all.items)
            write_value(r, &w, call->at[0]);
        write_value(r, &w, follow(r, *item, call->at[1]));
    }
    return STRING(writer_string(&w));
}

static Value sum(Render *r, const Call *call)
{
    List all = expect_iterable(r, call->self);
    Value total = call->given[1] ? call->at[1] : INTEGER(0);
    FOR_ITEMS (r, item, all)
        total = operator_apply(r, OPERATOR_ADD, total, follow(r, *item, call->at[0]));
    return total;
}

static Value batch(Render *r, const Call *call)
{
    List all = expect_iterable(r, call->self), rows = {0};
    int64_t width = expect_integer(r, call->at[0]);
    if (width < 1)
        return render_fail(r, "a batch must hold at least one item");
    for (size_t start = 0; start < all.count && !r->status; start += (size_t)width) {
        List row = {0};
        list_extend(r, &row, (List){all.items + start, min_size(all.count - start, (size_t)width)});
        while (call->at[1].kind > KIND_NONE && row.count < (size_t)width && !r->status)
            list_append(r, &row, call->at[1]);
        list_append(r, &rows, LIST(row, FLAVOUR_PLAIN));
    }
    return LIST(rows, FLAVOUR_GENERATOR);
}

/* Takes off the first positional argument, which is undefined if there is none. */
static Value shift(Arguments *arguments)
{
    if (arguments->positional.count == 0)
        return UNDEFINED;
    arguments->positional.count--;
    return *arguments->positional.items++;
}

/* Jinja's map and select treat a false value as an empty list, as when `tools` is none. */
static List items_unless_false(Render *r, Value value)
{
    return value_is_true(value) ? expect_iterable(r, value) : (List){0};
}

static Value map(Render *r, const Call *call)
{
    List all = items_unless_false(r, call->self), mapped = {0};
    Arguments rest = call->all;
    Value filter = shift(&rest), path = named_argument(r, call, "attribute");
    Value fallback = named_argument(r, call, "default");
    bool follows = filter.kind == KIND_UNDEFINED && path.kind != KIND_UNDEFINED;
    FOR_ITEMS (r, item, all) {
        Value result = follows ? follow(r, *item, path)
                               : apply_filter(r, expect_string(r, filter).text, *item, rest);
        bool falls_back = follows && result.kind == KIND_UNDEFINED && fallback.kind > KIND_NONE;
        list_append(r, &mapped, falls_back ? fallback : result);
    }
    return LIST(mapped, FLAVOUR_GENERATOR);
}

enum { KEEPS = 1, BY_ATTRIBUTE = 2 };

static Value choose(Render *r, const Call *call)
{
    List all = items_unless_false(r, call->self), chosen = {0};
    Arguments rest = call->all;
    Value path = call->variant & BY_ATTRIBUTE ? shift(&rest) : NONE;
    Value test = shift(&rest);
    FOR_ITEMS (r, item, all) {
        Value tested = follow(r, *item, path);
        bool passes = test.kind == KIND_UNDEFINED
                          ? value_is_true(tested)
                          : apply_test(r, expect_string(r, test).text, tested, rest);
        if (passes == (call->variant & KEEPS))
            list_append(r, &chosen, *item);
    }
    return LIST(chosen, FLAVOUR_GENERATOR);
}

const Builtin jinja_filters[] = {
    {"trim", trim, "chars"},
    {"default", or_default, "default_value boolean"},
    {"d", or_default, "default_value boolean"},
    {"string", to_string, ""},
    {"safe", to_string, "", FLAVOUR_MARKUP},
    {"escape", escape, ""},
    {"e", escape, ""},
    {"lower", change_case, "", CASE_LOWER},
    {"upper", change_case, "", CASE_UPPER},
    {"capitalize", change_case, "", CASE_CAPITAL},
    {"title", change_case, "", CASE_TITLE_FILTER},
    {"replace", replace, "old new count"},
    {"format", format, "*"},
    {"center", center, "width"},
    {"indent", indent, "width first blank"},
    {"truncate", truncate_text, "length killwords end leeway"},
    {"wordcount", count_words, ""},
    {"int", to_integer, "default base"},
    {"float", to_real, "default"},
    {"abs", absolute, ""},
    {"round", round_number, "precision method"},
    {"length", length, ""},
    {"count", length, ""},
    {"list", to_list, ""},
    {"first", pick, "", 0},
    {"last", pick, "", -1},
    {"reverse", reverse, ""},
    {"items", items, ""},
    {"dictsort", sort_dict, "case_sensitive by reverse"},
    {"sort", sort, "reverse case_sensitive attribute"},
    {"min", extreme, "case_sensitive attribute", false},
    {"max", extreme, "case_sensitive attribute", true},
    {"unique", unique, "case_sensitive attribute"},
    {"join", join, "d attribute"},
    {"sum", sum, "attribute start"},
    {"batch", batch, "linecount fill_with"},
    {"map", map, "*"},
    {"select", choose, "*", KEEPS},
    {"reject", choose, "*", 0},
    {"selectattr", choose, "*", BY_ATTRIBUTE | KEEPS},
    {"rejectattr", choose, "*", BY_ATTRIBUTE},
    {0},
};
