/* JSON into values, and out again as Python's json.dumps() writes it. */
#include "base/json_write.h"
#include "jinja/builtins.h"
#include "text/unicode.h"

#include <math.h>

/* A copy, so that the value does not depend on the tree. */
static Value copy_text(Render *r, Text text, bool is_own)
{
    char *bytes = render_alloc(r, text.length + 1, is_own ? 2 : 1);
    if (!bytes)
        return UNDEFINED;
    String copy = {{memcpy(bytes, text.bytes, text.length), text.length}};
    if (is_own)
        copy.own = memset(bytes + text.length, 1, text.length);
    return STRING(copy);
}

Value value_from_json(Render *r, json_object *json, const char *const *own_words, bool all_own)
{
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return BOOLEAN(json_object_get_boolean(json));
    case json_type_int:
        return INTEGER(json_object_get_int64(json));
    case json_type_double:
        return REAL(json_object_get_double(json));
    case json_type_string: {
        Text text = json_text(json);
        return copy_text(r, text, all_own || (own_words && text_is_among(text, own_words)));
    }
    case json_type_array: {
        List list = {0};
        for (size_t i = 0; i < json_object_array_length(json); i++)
            list_append(r, &list,
                        value_from_json(r, json_object_array_get_idx(json, i), own_words, all_own));
        return LIST(list, FLAVOUR_PLAIN);
    }
    case json_type_object: {
        Dict dict = {0};
        json_object_iter member;
        json_object_object_foreachC(json, member)
        {
            Value key = copy_text(r, text_of(member.key), all_own);
            dict_append(r, &dict, key, value_from_json(r, member.val, own_words, all_own));
        }
        return DICT(dict);
    }
    default:
        return NONE;
    }
}

typedef struct Dump {
    Render *r;
    Writer out;
    bool only_ascii, sorts_keys, indents;
    String indent, comma, colon;
    int64_t level;
} Dump;

static void dump_value(Dump *d, Value value);

static void dump_string(Dump *d, String string)
{
    size_t done = 0;
    write_own(d->r, &d->out, "\"");
    for (size_t at = 0; at < string.text.length && !d->r->status;) {
        Character c = utf8_first(text_from(string.text, at));
        if (json_needs_escape(c.code) || (d->only_ascii && c.code > '~')) {
            write_string(d->r, &d->out, string_slice(string, done, at));
            write_own(d->r, &d->out, json_escape(c.code, JSON_LETTERED).text);
            done = at + c.length;
        }
        at += c.length;
    }
    write_string(d->r, &d->out, string_slice(string, done, string.text.length));
    write_own(d->r, &d->out, "\"");
}

static void dump_line_break(Dump *d)
{
    if (d->indents) {
        write_own(d->r, &d->out, "\n");
        write_repeated(d->r, &d->out, d->indent, d->level);
    }
}

static void dump_key(Dump *d, Value key)
{
    const char *quote = key.kind == KIND_STRING ? "" : "\"";
    if (key.kind > KIND_STRING)
        render_fail_type(d->r, "a string or a number as a JSON key", key);
    write_own(d->r, &d->out, quote);
    dump_value(d, key);
    write_own(d->r, &d->out, quote);
    write_string(d->r, &d->out, d->colon);
}

static void dump_container(Dump *d, Value value)
{
    Render *r = d->r;
    bool is_list = value.kind == KIND_LIST;
    if (!is_list && d->sorts_keys) {
        Dict sorted = {0};
        for (size_t i = 0; i < value.dict.count; i++)
            dict_append(r, &sorted, value.dict.entries[i].key, value.dict.entries[i].value);
        entries_sort(r, sorted.entries, sorted.count, false);
        value.dict = sorted;
    }
    size_t count = is_list ? value.list.count : value.dict.count;
    write_own(r, &d->out, is_list ? "[" : "{");
    d->level++;
    for (size_t i = 0; i < count && !r->status; i++) {
        if (i)
            write_string(r, &d->out, d->comma);
        dump_line_break(d);
        if (!is_list)
            dump_key(d, value.dict.entries[i].key);
        dump_value(d, is_list ? value.list.items[i] : value.dict.entries[i].value);
    }
    d->level--;
    if (count)
        dump_line_break(d);
    write_own(r, &d->out, is_list ? "]" : "}");
}

static void dump_value(Dump *d, Value value)
{
    Render *r = d->r;
    if (!render_descend(r))
        return;
    if (value.kind == KIND_NONE)
        write_own(r, &d->out, "null");
    else if (value.kind == KIND_BOOLEAN)
        write_own(r, &d->out, value.integer ? "true" : "false");
    else if (value.kind == KIND_REAL && !isfinite(value.real))
        write_own(r, &d->out,
                  isnan(value.real) ? "NaN"
                  : value.real < 0  ? "-Infinity"
                                    : "Infinity");
    else if (value_is_number(value))
        write_repr(r, &d->out, value);
    else if (value.kind == KIND_STRING)
        dump_string(d, value.string);
    else if (value.kind == KIND_LIST || value.kind == KIND_DICT)
        dump_container(d, value);
    else
        render_fail_type(r, "something that JSON can hold", value);
    r->depth--;
}

/* transformers replaces Jinja's own filter, which would sort keys and escape for HTML. */
static Value to_json(Render *r, const Call *call)
{
    Value indent = call->at[1], separators = call->at[2];
    Dump d = {r, .only_ascii = value_is_true(call->at[0]), .sorts_keys = value_is_true(call->at[3]),
              .indents = indent.kind > KIND_NONE};
    Writer spaces = {0};
    if (d.indents && indent.kind != KIND_STRING)
        write_spaces(r, &spaces, expect_integer(r, indent));
    d.indent = indent.kind == KIND_STRING ? indent.string : writer_string(&spaces);
    d.comma.text = text_of(d.indents ? "," : ", ");
    d.colon.text = text_of(": ");
    if (separators.kind > KIND_NONE) {
        List pair = expect_iterable(r, separators);
        if (pair.count != 2)
            return render_fail(r, "tojson takes two separators, not %zu", pair.count);
        d.comma = expect_string(r, pair.items[0]);
        d.colon = expect_string(r, pair.items[1]);
    }
    dump_value(&d, call->self);
    return STRING(writer_string(&d.out));
}

/* transformers lacks this one, but DeepSeek-V3.2's template counts on it. */
static Value from_json(Render *r, const Call *call)
{
    Text text = expect_string(r, call->self).text;
    json_object *json;
    gander_error cause;
    if (!render_spend(r, text.length))
        return UNDEFINED;
    gander_status status = json_parse(text.bytes, text.length, "from_json", &json, &cause);
    if (status == GANDER_ERROR_MEMORY)
        r->status = FAIL_MEMORY(r->err);
    if (status)
        return render_fail(r, "\"%.*s\" is not a JSON object or list", TEXT_SHOWN(text));
    Value value = value_from_json(r, json, NULL, false);
    json_object_put(json);
    return value;
}

const Builtin jinja_json_filters[] = {
    {"tojson", to_json, "ensure_ascii indent separators sort_keys"},
    {"from_json", from_json, ""},
    {0},
};
