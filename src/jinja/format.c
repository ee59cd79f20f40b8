/* Python's two ways to fill values into a string: "%5.2f" % x, and "{:5.2f}".format(x). */
#include "jinja/builtins.h"

#include <math.h>
#include <stdio.h>

enum { MOST_DIGITS = 64 };

typedef struct Field {
    char fill, align; /* '<', '>', '^', or '=' for between the sign and the digits. */
    bool shows_plus;
    int64_t width, precision; /* -1 if not given. */
    char type;
} Field;

/* Takes the next byte if it is in `set`, and otherwise gives 0. */
static char take_one_of(Text *text, const char *set)
{
    if (!text->length || !*text->bytes || !strchr(set, *text->bytes))
        return 0;
    *text = text_from(*text, 1);
    return text->bytes[-1];
}

static int64_t take_number(Text *text)
{
    int64_t number = -1;
    for (char digit; number < INT32_MAX && (digit = take_one_of(text, "0123456789"));)
        number = 10 * (number < 0 ? 0 : number) + digit - '0';
    return number;
}

static void take_sizes_and_type(Text *text, Field *field)
{
    field->width = take_number(text);
    field->precision = take_one_of(text, ".") ? take_number(text) : -1;
    field->type = take_one_of(text, "srdixXofeEgG");
}

static void write_number(Render *r, Writer *w, Value value, Field field)
{
    char format[] = "%.*?", digits[MOST_DIGITS + 320];
    double real = expect_real(r, value);
    int precision = field.precision < 0 ? 6 : (int)min_size((size_t)field.precision, MOST_DIGITS);
    write_own(r, w, signbit(real) ? "-" : field.shows_plus ? "+" : "");
    if (strchr("feEgG", field.type)) {
        format[3] = field.type;
        snprintf(digits, sizeof digits, format, precision, fabs(real));
    } else if (value.kind == KIND_REAL) {
        snprintf(digits, sizeof digits, "%.0f", trunc(fabs(real)));
    } else {
        char whole[] = "%ll?";
        unsigned long long bits = (unsigned long long)(value_is_number(value) ? value.integer : 0);
        whole[3] = (char)(strchr("di", field.type) ? 'u' : field.type);
        snprintf(digits, sizeof digits, whole, real < 0 ? -bits : bits);
    }
    write_own(r, w, digits);
}

static void write_field(Render *r, Writer *out, Value value, Field field)
{
    Writer w = {0};
    bool is_text = field.type == 's' || field.type == 'r';
    if (!is_text)
        write_number(r, &w, value, field);
    else if (field.type == 'r')
        write_repr(r, &w, value);
    else
        write_value(r, &w, value);
    String body = writer_string(&w), fill = {{&field.fill, 1}};
    if (is_text && field.precision >= 0)
        body = value_slice(r, STRING(body), NONE, INTEGER(field.precision), NONE).string;
    int64_t room = field.width - (int64_t)text_count_characters(body.text);
    int64_t before = field.align == '<' ? 0 : field.align == '^' ? room / 2 : room;
    size_t sign = field.align == '=' && !is_text && w.length && strchr("+-", *w.bytes);
    write_string(r, out, string_slice(body, 0, sign));
    write_repeated(r, out, fill, before);
    write_string(r, out, string_slice(body, sign, body.text.length));
    write_repeated(r, out, fill, room > 0 ? room - before : 0);
}

/* Copies the format from `rest` up to the next byte that is in `stops`. Consumes and returns that
 * byte, or returns 0 at the end. */
static char copy_until(Render *r, Writer *w, String format, Text *rest, const char *stops)
{
    size_t start = format.text.length - rest->length, end = start;
    char stop = 0;
    for (; rest->length && !(stop = take_one_of(rest, stops)); end++)
        *rest = text_from(*rest, 1);
    write_string(r, w, string_slice(format, start, end));
    return (char)(r->status ? 0 : stop);
}

static Text take_until(Text *text, const char *stops)
{
    size_t length = 0;
    while (length < text->length && !strchr(stops, text->bytes[length]))
        length++;
    Text taken = text_slice(*text, 0, length);
    *text = text_from(*text, length);
    return taken;
}

/* Repeats the byte before `rest`, with its origin: the second of %% or {{. */
static void copy_last(Render *r, Writer *w, String format, Text rest)
{
    size_t end = format.text.length - rest.length;
    write_string(r, w, string_slice(format, end - 1, end));
}

static Field take_percent_field(Text *rest)
{
    Field field = {' ', '>'};
    for (char flag; (flag = take_one_of(rest, "-+0"));) {
        field.shows_plus |= flag == '+';
        if (flag == '-' || (flag == '0' && field.align != '<'))
            field = (Field){flag == '0' ? '0' : ' ', flag == '0' ? '=' : '<', field.shows_plus};
    }
    take_sizes_and_type(rest, &field);
    return field;
}

Value format_with_percent(Render *r, String format, Value values)
{
    List list = values.flavour == FLAVOUR_TUPLE ? values.list : (List){&values, 1};
    size_t used = 0;
    Writer w = {0};
    for (Text rest = format.text; copy_until(r, &w, format, &rest, "%");) {
        if (take_one_of(&rest, "%")) {
            copy_last(r, &w, format, rest);
            continue;
        }
        const Value *value = NULL;
        if (values.kind == KIND_DICT && take_one_of(&rest, "(")) {
            value = dict_find(r, values.dict, string_of_data(take_until(&rest, ")")));
            take_one_of(&rest, ")");
        } else if (used < list.count) {
            value = &list.items[used++];
        }
        Field field = take_percent_field(&rest);
        if (!value || !field.type)
            return render_fail(r, "the format \"%.*s\" has a %% with no %s",
                               TEXT_SHOWN(format.text), value ? "known type" : "value");
        write_field(r, &w, *value, field);
    }
    if (used < list.count && values.kind != KIND_DICT && values.kind != KIND_UNDEFINED)
        return render_fail(r, "the format \"%.*s\" has too many values", TEXT_SHOWN(format.text));
    return STRING(writer_string(&w));
}

/* What follows the name: [!r][:[[fill]align][+][0][width][.precision][type]] */
static Field take_brace_field(Text *rest, Value value)
{
    Field field = {' ', .width = -1, .precision = -1};
    bool is_repr = take_one_of(rest, "!") && take_one_of(rest, "rs") == 'r';
    bool is_number = !is_repr && (value.kind == KIND_INTEGER || value.kind == KIND_REAL);
    if (take_one_of(rest, ":")) {
        if (rest->length > 1 && *rest->bytes != '}' && strchr("<>^=", rest->bytes[1])) {
            field.fill = *rest->bytes;
            *rest = text_from(*rest, 1);
        }
        field.align = take_one_of(rest, "<>^=");
        field.shows_plus = take_one_of(rest, "+");
        if (take_one_of(rest, "0"))
            field = (Field){'0', (char)(field.align ? field.align : '='), field.shows_plus};
        take_sizes_and_type(rest, &field);
    }
    if (!field.align)
        field.align = is_number ? '>' : '<';
    if (is_repr)
        field.type = 'r';
    else if (!field.type && is_number && (value.kind == KIND_INTEGER || field.precision >= 0))
        field.type = value.kind == KIND_INTEGER ? 'd' : 'g';
    else if (!field.type)
        field.type = 's';
    return field;
}

Value format_with_braces(Render *r, const Call *call)
{
    String format = call->self.string;
    int64_t next = 0;
    Writer w = {0};
    Text rest = format.text;
    for (char brace; (brace = copy_until(r, &w, format, &rest, "{}"));) {
        if (take_one_of(&rest, brace == '{' ? "{" : "}")) {
            copy_last(r, &w, format, rest);
            continue;
        }
        Text name = take_until(&rest, "!:}");
        int64_t index = name.length ? take_number(&name) : next++;
        const Value *value = NULL;
        if (index < 0)
            value = dict_find(r, call->all.named, string_of_data(name));
        else if (!name.length && index < (int64_t)call->all.positional.count)
            value = &call->all.positional.items[index];
        Field field = take_brace_field(&rest, value ? *value : UNDEFINED);
        if (!value || brace == '}' || !take_one_of(&rest, "}"))
            return render_fail(r, "cannot fill in the format \"%.*s\"", TEXT_SHOWN(format.text));
        write_field(r, &w, *value, field);
    }
    return STRING(writer_string(&w));
}
