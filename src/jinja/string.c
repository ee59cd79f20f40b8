/* Strings, whose every byte remembers whether the template or the data supplied it. */
#include "jinja/value.h"

#include "text/unicode.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

Value string_of_data(Text text)
{
    return STRING((String){text});
}

Value own_string(Render *r, Text text)
{
    uint8_t *own = render_alloc(r, text.length + 1, 1);
    return STRING(((String){text, own ? memset(own, 1, text.length) : NULL}));
}

size_t text_count_characters(Text text)
{
    size_t count = 0;
    for (; text.length; count++)
        text = text_from(text, utf8_first(text).length);
    return count;
}

size_t text_find(Text text, Text part, size_t from)
{
    const char *found = text_search(text_from(text, from), part);
    return found ? (size_t)(found - text.bytes) : SIZE_MAX;
}

bool is_python_space(int32_t code)
{
    return (code >= 0x1c && code <= 0x1f) || (code >= 0 && unicode_is_space(code));
}

static bool is_stripped(Render *r, Text character, Value characters)
{
    if (characters.kind <= KIND_NONE)
        return render_spend(r, 1) && is_python_space(utf8_first(character).code);
    Text set = expect_string(r, characters).text;
    return render_scan(r, set) && text_find(set, character, 0) != SIZE_MAX;
}

String string_strip(Render *r, String string, Value characters, bool left, bool right)
{
    Text text = string.text;
    size_t start = 0, end = text.length;
    for (size_t next; left && start < end; start = next) {
        next = start + utf8_first(text_from(text, start)).length;
        if (!is_stripped(r, text_slice(text, start, next), characters))
            break;
    }
    for (size_t next; right && start < end; end = next) {
        next = end - utf8_last(text_slice(text, start, end)).length;
        if (!is_stripped(r, text_slice(text, next, end), characters))
            break;
    }
    return string_slice(string, start, end);
}

/* Appends `text`, and returns where its bytes' `own` flags go, or NULL. Strings that were taken
 * from the Writer stay valid, since the arena frees nothing. */
static uint8_t *write_text(Render *r, Writer *w, Text text)
{
    if (text.length > r->limits.output - w->length)
        render_fail(r, "the template makes more than %zu bytes; does it loop without end?",
                    r->limits.output);
    if (!render_scan(r, text) || text.length == 0)
        return NULL;
    size_t length = w->length + text.length;
    if (length > w->capacity) {
        size_t capacity = max_size(length, 2 * w->capacity) + 16;
        char *bytes = render_alloc(r, capacity, 2);
        if (!bytes)
            return NULL;
        if (w->length) {
            memcpy(bytes, w->bytes, w->length);
            memcpy(bytes + capacity, w->own, w->length);
        }
        *w = (Writer){bytes, (uint8_t *)bytes + capacity, w->length, capacity};
    }
    memcpy(w->bytes + w->length, text.bytes, text.length);
    w->length = length;
    return w->own + length - text.length;
}

void write_string(Render *r, Writer *w, String string)
{
    uint8_t *own = write_text(r, w, string.text);
    if (own && string.own) /* New room is zeroed, which marks it as data. */
        memcpy(own, string.own, string.text.length);
}

void write_own(Render *r, Writer *w, const char *text)
{
    uint8_t *own = write_text(r, w, text_of(text));
    if (own)
        memset(own, 1, strlen(text));
}

void write_repeated(Render *r, Writer *w, String string, int64_t times)
{
    for (; times > 0 && string.text.length && !r->status; times--)
        write_string(r, w, string);
}

void write_spaces(Render *r, Writer *w, int64_t count)
{
    write_repeated(r, w, (String){text_of(" ")}, count);
}

String writer_string(const Writer *w)
{
    return (String){{w->length ? w->bytes : "", w->length}, w->own};
}

/* Templates build long texts by adding to one string again and again. That takes linear time,
 * because `b` is appended to the Writer that holds `a`, unless something else has been appended
 * there since. */
String string_join(Render *r, String a, String b)
{
    Writer *home = a.home;
    if (!home || home->length != a.text.length) {
        if (!(home = render_alloc(r, 1, sizeof *home)))
            return a;
        write_string(r, home, a);
    }
    write_string(r, home, b);
    String sum = writer_string(home);
    sum.home = home;
    return sum;
}

/* Values as text, the way that Python prints them. */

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
