/* Filters that read their subject as a sequence. */
#include "jinja/builtins.h"

/* Follows an `attribute` argument, such as "function.name" or 0. None leads nowhere. */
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

/* Jinja lets these two pass over whatever is false, such as `tools` when it is none. */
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

const Builtin jinja_list_filters[] = {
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
