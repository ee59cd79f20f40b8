/* a.b, a[b] and a[b:c:d]. What is not there is undefined, and only using that is an error. */
#include "jinja/builtins.h"
#include "text/unicode.h"

static Value undefined_as(Text name)
{
    return (Value){KIND_UNDEFINED, .missing = name};
}

static Value loop_attribute(const Loop *loop, Text name)
{
    size_t index = loop->index, count = loop->items.count;
    const struct {
        const char *name;
        Value value;
    } fields[] = {
        {"index0", INTEGER(index)},
        {"index", INTEGER(index + 1)},
        {"first", BOOLEAN(index == 0)},
        {"last", BOOLEAN(index + 1 == count)},
        {"length", INTEGER(count)},
        {"revindex0", INTEGER(count - index - 1)},
        {"revindex", INTEGER(count - index)},
        {"depth0", INTEGER(loop->depth)},
        {"depth", INTEGER(loop->depth + 1)},
        {"previtem", index ? loop->items.items[index - 1] : undefined_as(name)},
        {"nextitem", index + 1 < count ? loop->items.items[index + 1] : undefined_as(name)},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (text_is(name, fields[i].name))
            return fields[i].value;
    return undefined_as(name);
}

/* A method hides a key of the same name: schema.items is never the schema's "items". */
Value value_attribute(Render *r, Value subject, Text name)
{
    if (subject.kind == KIND_UNDEFINED)
        return render_fail_type(r, "something with attributes", subject);
    const Builtin *method = builtin_method(subject, name);
    if (method) {
        Value *self = render_alloc(r, 1, sizeof *self);
        if (!self)
            return UNDEFINED;
        *self = subject;
        return (Value){KIND_BUILTIN, .builtin = {method, self}};
    }
    if (subject.kind == KIND_LOOP)
        return loop_attribute(subject.loop, name);
    const Value *found = NULL;
    if (subject.kind == KIND_DICT || subject.kind == KIND_NAMESPACE)
        found = dict_find(r, subject.kind == KIND_DICT ? subject.dict : *subject.attributes,
                          string_of_data(name));
    return found ? *found : undefined_as(name);
}

/* Where character `index` begins. */
static size_t character_offset(Text text, int64_t index)
{
    size_t at = 0;
    for (; index > 0; index--)
        at += utf8_first(text_from(text, at)).length;
    return at;
}

static String characters(String string, int64_t start, int64_t count)
{
    size_t from = character_offset(string.text, start);
    return string_slice(string, from, from + character_offset(text_from(string.text, from), count));
}

/* Of a string or a list. */
static int64_t length_of(Render *r, Value sequence)
{
    if (sequence.kind == KIND_LIST)
        return (int64_t)sequence.list.count;
    Text text = sequence.string.text;
    return render_spend(r, text.length / 4) ? (int64_t)text_count_characters(text) : 0;
}

static bool is_sequence(Value value)
{
    return value.kind == KIND_LIST || value.kind == KIND_STRING;
}

Value value_item(Render *r, Value subject, Value key)
{
    if (subject.kind == KIND_UNDEFINED)
        return render_fail_type(r, "something with items", subject);
    const Value *found = subject.kind == KIND_DICT ? dict_find(r, subject.dict, key) : NULL;
    if (found)
        return *found;
    if (key.kind == KIND_STRING)
        return value_attribute(r, subject, key.string.text);
    if (!is_sequence(subject) || (key.kind != KIND_INTEGER && key.kind != KIND_BOOLEAN))
        return UNDEFINED;
    int64_t length = length_of(r, subject), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length)
        return UNDEFINED;
    return subject.kind == KIND_LIST ? subject.list.items[index]
                                     : STRING(characters(subject.string, index, 1));
}

/* Going backwards, a slice ends at -1: before the first item. */
static int64_t slice_bound(Render *r, Value bound, int64_t length, bool backwards, bool is_start)
{
    int64_t lowest = backwards ? -1 : 0, highest = length + lowest;
    if (bound.kind == KIND_NONE)
        return is_start == backwards ? highest : lowest;
    int64_t index = expect_integer(r, bound);
    index += index < 0 ? length : 0;
    return index < lowest ? lowest : index > highest ? highest : index;
}

Value value_slice(Render *r, Value subject, Value start, Value stop, Value step)
{
    if (!is_sequence(subject))
        return render_fail_type(r, "a string or a list to slice", subject);
    int64_t stride = step.kind == KIND_NONE ? 1 : expect_integer(r, step);
    if (stride == 0)
        return render_fail(r, "a slice cannot have a step of 0");
    int64_t length = length_of(r, subject);
    int64_t from = slice_bound(r, start, length, stride < 0, true);
    int64_t to = slice_bound(r, stop, length, stride < 0, false);
    int64_t count = stride > 0 ? (to > from ? (to - from - 1) / stride + 1 : 0)
                               : (to < from ? (to - from + 1) / stride + 1 : 0);
    if (stride == 1 && subject.kind == KIND_STRING)
        return STRING(characters(subject.string, from, count));
    List all = expect_iterable(r, subject), chosen = {0};
    if (stride == 1 && count)
        chosen = (List){all.items + from, (size_t)count};
    for (int64_t i = 0; stride != 1 && i < count && !r->status; i++)
        list_append(r, &chosen, all.items[from + i * stride]);
    if (subject.kind == KIND_LIST)
        return LIST(chosen, subject.flavour);
    Writer w = {0};
    FOR_ITEMS (r, character, chosen)
        write_value(r, &w, *character);
    return STRING(writer_string(&w));
}
