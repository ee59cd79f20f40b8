/* The limits on a template's steps, depth and memory; and the truth, equality, order and containers
 * of values. */
#include "jinja/value.h"

#include "text/unicode.h"

#include <stdarg.h>
#include <stdio.h>

enum { BYTES_PER_STEP = 16, BASE_MEMORY = 64 << 20, MEMORY_PER_OUTPUT_BYTE = 12 };

Value render_fail(Render *r, const char *format, ...)
{
    if (r->status)
        return UNDEFINED;
    char cause[sizeof r->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    r->status = r->line ? FAIL(r->err, GANDER_ERROR_ARGUMENT, "line %zu: %s", r->line, cause)
                        : FAIL(r->err, GANDER_ERROR_ARGUMENT, "%s", cause);
    return UNDEFINED;
}

bool render_spend(Render *r, size_t steps)
{
    if (steps > r->limits.steps - r->steps)
        render_fail(r, "the template takes more than %zu steps; does it loop without end?",
                    r->limits.steps);
    else
        r->steps += steps;
    return !r->status;
}

bool render_scan(Render *r, Text text)
{
    return render_spend(r, 1 + text.length / BYTES_PER_STEP);
}

bool render_descend(Render *r)
{
    if (r->depth == r->limits.depth)
        render_fail(r, "the template nests more than %zu deep; does it recurse without end?",
                    r->limits.depth);
    if (!render_spend(r, 1))
        return false;
    r->depth++;
    return true;
}

void *render_alloc(Render *r, size_t count, size_t size)
{
    size_t most = BASE_MEMORY + MEMORY_PER_OUTPUT_BYTE * r->limits.output;
    if (count > (most - r->memory) / size)
        render_fail(r, "the template needs more than %zu MiB; does it loop without end?",
                    most >> 20);
    if (r->status)
        return NULL;
    r->memory += count * size;
    void *memory = arena_alloc(&r->arena, count, size);
    if (!memory)
        r->status = FAIL_MEMORY(r->err);
    return memory;
}

/* ---- Values ---- */

const char *value_kind_name(Value value)
{
    static const char *const names[] = {
        "an undefined value",
        "none",
        "a boolean",
        "an integer",
        "a float",
        "a string",
        "a list",
        "a mapping",
        "a namespace",
        "a loop",
        "a macro",
        "a function",
    };
    return value.flavour == FLAVOUR_TUPLE ? "a tuple" : names[value.kind];
}

Value render_fail_type(Render *r, const char *expected, Value found)
{
    if (found.kind == KIND_UNDEFINED && found.missing.length)
        return render_fail(r, "\"%.*s\" is undefined", TEXT_SHOWN(found.missing));
    return render_fail(r, "expected %s, but found %s", expected, value_kind_name(found));
}

bool value_is_number(Value value)
{
    return value.kind >= KIND_BOOLEAN && value.kind <= KIND_REAL;
}

bool value_is_true(Value value)
{
    switch (value.kind) {
    case KIND_UNDEFINED:
    case KIND_NONE:
        return false;
    case KIND_BOOLEAN:
    case KIND_INTEGER:
        return value.integer != 0;
    case KIND_REAL:
        return value.real != 0;
    case KIND_STRING:
        return value.string.text.length != 0;
    case KIND_LIST:
        return value.list.count != 0 || value.flavour == FLAVOUR_GENERATOR;
    case KIND_DICT:
        return value.dict.count != 0;
    default:
        return true;
    }
}

/* How many items two lists begin with in common. */
static size_t common_items(Render *r, List a, List b)
{
    size_t n = 0;
    if (!render_descend(r))
        return 0;
    while (n < a.count && n < b.count && render_spend(r, 1) &&
           value_equals(r, a.items[n], b.items[n]))
        n++;
    r->depth--;
    return n;
}

static bool dicts_equal(Render *r, Dict a, Dict b)
{
    if (a.count != b.count || !render_descend(r))
        return false;
    bool equal = true;
    for (size_t i = 0; equal && i < a.count; i++) {
        const Value *other = dict_find(r, b, a.entries[i].key);
        equal = other && value_equals(r, a.entries[i].value, *other);
    }
    r->depth--;
    return equal;
}

bool value_equals(Render *r, Value a, Value b)
{
    if (value_is_number(a) && value_is_number(b))
        return a.kind == KIND_REAL || b.kind == KIND_REAL ? expect_real(r, a) == expect_real(r, b)
                                                          : a.integer == b.integer;
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case KIND_STRING:
        return a.string.text.length == b.string.text.length && render_scan(r, a.string.text) &&
               text_equals(a.string.text, b.string.text);
    case KIND_LIST:
        return a.flavour == b.flavour && a.list.count == b.list.count &&
               common_items(r, a.list, b.list) == a.list.count;
    case KIND_DICT:
        return dicts_equal(r, a.dict, b.dict);
    case KIND_NAMESPACE:
        return a.attributes == b.attributes;
    default:
        return a.kind <= KIND_NONE;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_lists(Render *r, List a, List b)
{
    size_t n = common_items(r, a, b);
    if (n == a.count || n == b.count || !render_descend(r))
        return ORDER(a.count, b.count);
    int order = value_compare(r, a.items[n], b.items[n]);
    r->depth--;
    return order;
}

int value_compare(Render *r, Value a, Value b)
{
    if (value_is_number(a) && value_is_number(b))
        return a.kind == KIND_REAL || b.kind == KIND_REAL
                   ? ORDER(expect_real(r, a), expect_real(r, b))
                   : ORDER(a.integer, b.integer);
    if (a.kind == KIND_LIST && b.kind == KIND_LIST)
        return compare_lists(r, a.list, b.list);
    if (a.kind == KIND_STRING && b.kind == KIND_STRING) { /* UTF-8 sorts as code points do. */
        return render_scan(r, a.string.text) ? text_compare(a.string.text, b.string.text) : 0;
    }
    if (a.kind == KIND_UNDEFINED || b.kind == KIND_UNDEFINED)
        render_fail_type(r, "something to compare", a.kind == KIND_UNDEFINED ? a : b);
    render_fail(r, "cannot order %s and %s", value_kind_name(a), value_kind_name(b));
    return 0;
}

int64_t expect_integer(Render *r, Value value)
{
    if (value.kind == KIND_INTEGER || value.kind == KIND_BOOLEAN)
        return value.integer;
    render_fail_type(r, "an integer", value);
    return 0;
}

double expect_real(Render *r, Value value)
{
    if (value_is_number(value))
        return value.kind == KIND_REAL ? value.real : (double)value.integer;
    render_fail_type(r, "a number", value);
    return 0;
}

String expect_string(Render *r, Value value)
{
    if (value.kind == KIND_STRING)
        return value.string;
    render_fail_type(r, "a string", value);
    return (String){text_of("")};
}

List expect_iterable(Render *r, Value value)
{
    List items = {0};
    if (value.kind == KIND_LIST)
        return value.list;
    if (value.kind == KIND_DICT) {
        for (size_t i = 0; i < value.dict.count; i++)
            list_append(r, &items, value.dict.entries[i].key);
    } else if (value.kind == KIND_STRING) {
        Text text = value.string.text;
        for (size_t at = 0, end; at < text.length && !r->status; at = end) {
            end = at + utf8_first(text_from(text, at)).length;
            list_append(r, &items, STRING(string_slice(value.string, at, end)));
        }
    } else if (value.kind != KIND_UNDEFINED) {
        render_fail_type(r, "something to iterate over", value);
    }
    return items;
}

/* Returns `array`, or a larger copy if it is full, or NULL. */
static void *with_room(Render *r, void *array, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return array;
    size_t larger = max_size(2 * count, 2);
    void *copy = render_alloc(r, larger, size);
    if (copy)
        *capacity = larger;
    return copy && count ? memcpy(copy, array, count * size) : copy;
}

void list_append(Render *r, List *list, Value item)
{
    Value *items = with_room(r, list->items, list->count, &list->capacity, sizeof *items);
    if (items) {
        items[list->count++] = item;
        list->items = items;
    }
}

void list_extend(Render *r, List *list, List more)
{
    FOR_ITEMS (r, item, more)
        list_append(r, list, *item);
}

List list_reversed(Render *r, List list)
{
    List reversed = {0};
    while (list.count && !r->status)
        list_append(r, &reversed, list.items[--list.count]);
    return reversed;
}

Value value_pair(Render *r, Value first, Value second)
{
    List pair = {0};
    list_append(r, &pair, first);
    list_append(r, &pair, second);
    return LIST(pair, FLAVOUR_TUPLE);
}

Value *dict_find(Render *r, Dict dict, Value key)
{
    enum { KEYS_PER_STEP = 4 };
    if (!render_spend(r, dict.count / KEYS_PER_STEP))
        return NULL;
    for (size_t i = 0; i < dict.count; i++)
        if (value_equals(r, dict.entries[i].key, key))
            return &dict.entries[i].value;
    return NULL;
}

void dict_append(Render *r, Dict *dict, Value key, Value value)
{
    Entry *entries = with_room(r, dict->entries, dict->count, &dict->capacity, sizeof *entries);
    if (entries) {
        entries[dict->count++] = (Entry){key, value};
        dict->entries = entries;
    }
}

void dict_set(Render *r, Dict *dict, Value key, Value value)
{
    Value *known = dict_find(r, *dict, key);
    if (known)
        *known = value;
    else
        dict_append(r, dict, key, value);
}

List dict_pairs(Render *r, Dict dict)
{
    List pairs = {0};
    for (size_t i = 0; i < dict.count; i++)
        list_append(r, &pairs, value_pair(r, dict.entries[i].key, dict.entries[i].value));
    return pairs;
}

List dict_list_values(Render *r, Dict dict)
{
    List values = {0};
    for (size_t i = 0; i < dict.count; i++)
        list_append(r, &values, dict.entries[i].value);
    return values;
}

static void merge_sort(Render *r, Entry *entries, size_t count, int direction, Entry *spare)
{
    size_t half = count / 2, left = 0, right = half;
    if (count < 2 || !render_spend(r, count))
        return;
    merge_sort(r, entries, half, direction, spare);
    merge_sort(r, entries + half, count - half, direction, spare);
    for (size_t i = 0; i < count; i++) {
        bool takes_right =
            left == half ||
            (right < count &&
             direction * value_compare(r, entries[right].key, entries[left].key) < 0);
        spare[i] = entries[takes_right ? right++ : left++];
    }
    memcpy(entries, spare, count * sizeof *entries);
}

void entries_sort(Render *r, Entry *entries, size_t count, bool descending)
{
    Entry *spare = render_alloc(r, count, sizeof *spare);
    if (spare)
        merge_sort(r, entries, count, descending ? -1 : 1, spare);
}
