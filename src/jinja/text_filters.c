/* Filters that read their subject as text, and `default`. */
#include "jinja/builtins.h"
#include "text/unicode.h"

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

const Builtin jinja_text_filters[] = {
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
    {0},
};
