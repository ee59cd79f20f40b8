/* Values as text, the way that Python prints them. */
#include "jinja/value.h"

#include "text/unicode.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

/* The fewest digits that read back as the same number. */
static void write_real(Render *r, Writer *w, double number)
{
    enum { MOST_DECIMALS = 16, LOWEST_PLAIN = -4, HIGHEST_PLAIN = 15 };
    char text[48];
    if (!isfinite(number)) {
        write_own(r, w, isnan(number) ? "nan" : number < 0 ? "-inf" : "inf");
        return;
    }
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++decimals, number);
    while (decimals < MOST_DECIMALS && strtod(text, NULL) != number);
    render_spend(r, 8 * (size_t)decimals);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= LOWEST_PLAIN && exponent <= HIGHEST_PLAIN)
        snprintf(text, sizeof text, "%.*f", decimals > exponent ? decimals - exponent : 1, number);
    write_own(r, w, text);
}

static bool is_printable(int32_t code)
{
    return code == ' ' || code < 0 ||
           (utf8proc_category(code) != UTF8PROC_CATEGORY_CN &&
            utf8proc_category(code) < UTF8PROC_CATEGORY_ZS);
}

static void write_quoted(Render *r, Writer *w, String string)
{
    Text text = string.text;
    bool doubled = memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length);
    const char *quote = doubled ? "\"" : "'";
    write_own(r, w, quote);
    for (size_t at = 0; at < text.length && !r->status;) {
        Character c = utf8_first(text_from(text, at));
        char escape[16] = "";
        if (c.code == *quote || c.code == '\\')
            snprintf(escape, sizeof escape, "\\%c", c.code);
        else if (c.code == '\n' || c.code == '\r' || c.code == '\t')
            snprintf(escape, sizeof escape, "\\%c", "tn  r"[c.code - '\t']);
        else if (!is_printable(c.code))
            snprintf(escape, sizeof escape,
                     c.code <= 0xff     ? "\\x%02x"
                     : c.code <= 0xffff ? "\\u%04x"
                                        : "\\U%08x",
                     (unsigned)c.code);
        if (*escape)
            write_own(r, w, escape);
        else
            write_string(r, w, string_slice(string, at, at + c.length));
        at += c.length;
    }
    write_own(r, w, quote);
}

static void write_list(Render *r, Writer *w, List list, bool is_tuple)
{
    write_own(r, w, is_tuple ? "(" : "[");
    FOR_ITEMS (r, item, list) {
        write_own(r, w, item == list.items ? "" : ", ");
        write_repr(r, w, *item);
    }
    write_own(r, w, !is_tuple ? "]" : list.count == 1 ? ",)" : ")");
}

static void write_dict(Render *r, Writer *w, Dict dict)
{
    write_own(r, w, "{");
    for (size_t i = 0; i < dict.count && !r->status; i++) {
        write_own(r, w, i ? ", " : "");
        write_repr(r, w, dict.entries[i].key);
        write_own(r, w, ": ");
        write_repr(r, w, dict.entries[i].value);
    }
    write_own(r, w, "}");
}

void write_repr(Render *r, Writer *w, Value value)
{
    char digits[24];
    if (!render_descend(r))
        return;
    switch (value.kind) {
    case KIND_UNDEFINED:
        write_own(r, w, "Undefined");
        break;
    case KIND_NONE:
        write_own(r, w, "None");
        break;
    case KIND_BOOLEAN:
        write_own(r, w, value.integer ? "True" : "False");
        break;
    case KIND_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        write_own(r, w, digits);
        break;
    case KIND_REAL:
        write_real(r, w, value.real);
        break;
    case KIND_STRING:
        write_quoted(r, w, value.string);
        break;
    case KIND_LIST:
        write_list(r, w, value.list, value.flavour == FLAVOUR_TUPLE);
        break;
    case KIND_DICT:
        write_dict(r, w, value.dict);
        break;
    case KIND_NAMESPACE:
        write_own(r, w, "<Namespace ");
        write_dict(r, w, *value.attributes);
        write_own(r, w, ">");
        break;
    default: /* Python prints an address, which no template can mean. */
        write_own(r, w, "<object>");
    }
    r->depth--;
}

void write_value(Render *r, Writer *w, Value value)
{
    if (value.kind == KIND_STRING)
        write_string(r, w, value.string);
    else if (value.kind != KIND_UNDEFINED)
        write_repr(r, w, value);
}

String value_string(Render *r, Value value)
{
    if (value.kind == KIND_STRING)
        return value.string;
    Writer w = {0};
    write_value(r, &w, value);
    return writer_string(&w);
}

Value value_escaped(Render *r, Value value)
{
    static const char unsafe[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.flavour == FLAVOUR_MARKUP)
        return value;
    String string = value_string(r, value);
    Writer w = {0};
    for (size_t at = 0; at < string.text.length && !r->status; at++) {
        const char *found = memchr(unsafe, string.text.bytes[at], COUNT_OF(entities));
        if (found)
            write_own(r, &w, entities[found - unsafe]);
        else
            write_string(r, &w, string_slice(string, at, at + 1));
    }
    return (Value){KIND_STRING, FLAVOUR_MARKUP, .string = writer_string(&w)};
}
