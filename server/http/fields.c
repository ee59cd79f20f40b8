#include "fields.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* json-c takes up to 800 bytes for an object and 80 for a number, however short their text. */
enum { MAX_DEPTH = 64, MAX_CONTAINERS = 1 << 18, MAX_VALUES = 1 << 22 };

#define DIGITS "0123456789"
#define SPACE " \t\r\n"

static bool take_one_of(Text *rest, const char *bytes)
{
    if (!rest->length || !*rest->bytes || !strchr(bytes, *rest->bytes))
        return false;
    *rest = (Text){rest->bytes + 1, rest->length - 1};
    return true;
}

static bool take_run(Text *rest, const char *bytes)
{
    size_t before = rest->length;
    while (take_one_of(rest, bytes))
        continue;
    return rest->length < before;
}

static bool is_number(Text word)
{
    take_one_of(&word, "-");
    if (!take_one_of(&word, "0") && !take_run(&word, DIGITS))
        return false;
    if (take_one_of(&word, ".") && !take_run(&word, DIGITS))
        return false;
    if (!take_one_of(&word, "eE"))
        return !word.length;
    take_one_of(&word, "+-");
    return take_run(&word, DIGITS) && !word.length;
}

/* Even when strict, json-c takes NaN, 1., -.5 and 'key', and a reply would repeat such numbers. */
static size_t check_word(Problem *p, Text text, size_t at)
{
    Text word = {text.bytes + at, 1};
    while (at + word.length < text.length && !strchr(SPACE ",:[]{}\"", word.bytes[word.length]))
        word.length++;
    if (!is_number(word) && !text_is(word, "true") && !text_is(word, "false") &&
        !text_is(word, "null"))
        refuse(p, PROBLEM_INVALID, NULL,
               "the body is not valid JSON at byte %zu: expected a string in double quotes, a "
               "number, true, false or null",
               at);
    return word.length;
}

static void check_values(Problem *p, Text text)
{
    size_t containers = 0, values = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.length && !p->kind; at++) {
        char c = text.bytes[at];
        if (c == '"')
            in_string = !in_string;
        else if (in_string)
            at += c == '\\';
        else if (c == '{' || c == '[')
            containers++;
        else if (c == ',')
            values++;
        else if (!strchr(SPACE ":]}", c))
            at += check_word(p, text, at) - 1;
    }
    if (text.length > INT32_MAX || containers > MAX_CONTAINERS || values > MAX_VALUES)
        refuse(p, PROBLEM_TOO_LARGE, NULL,
               "the body has more than %d values, or %d lists and objects", MAX_VALUES,
               MAX_CONTAINERS);
}

json_object *parse_object(Problem *p, Text text)
{
    if (utf8_valid_length(text) < text.length)
        refuse(p, PROBLEM_INVALID, NULL, "the body is not valid JSON: it is not UTF-8");
    check_values(p, text);
    json_tokener *tokener = p->kind ? NULL : json_tokener_new_ex(MAX_DEPTH);
    if (!tokener) {
        refuse_for_memory(p);
        return NULL;
    }
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *root = json_tokener_parse_ex(tokener, text.bytes, (int)text.length);
    enum json_tokener_error code = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (json_object_is_type(root, json_type_object) && end == text.length)
        return root;
    json_object_put(root);
    refuse(p, PROBLEM_INVALID, NULL, "the body is not valid JSON at byte %zu: %s", end,
           code == json_tokener_continue  ? "it ends too soon"
           : code == json_tokener_success ? "expected one object"
                                          : json_tokener_error_desc(code));
    return NULL;
}

static const char *type_name(json_type type)
{
    static const char *const names[] = {
        [json_type_null] = "null",        [json_type_boolean] = "a boolean",
        [json_type_double] = "a number",  [json_type_int] = "a number",
        [json_type_object] = "an object", [json_type_array] = "a list",
        [json_type_string] = "a string",
    };
    return names[type];
}

json_object *field(json_object *object, const char *key)
{
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

json_object *field_of_type(Problem *p, json_object *object, const char *key, json_type type)
{
    json_object *member = field(object, key);
    json_type found = json_object_get_type(member);
    if (!member || found == type || (type == json_type_double && found == json_type_int))
        return member;
    refuse(p, PROBLEM_INVALID, key, "\"%s\" must be %s, not %s", key, type_name(type),
           type_name(found));
    return NULL;
}

json_object *field_required(Problem *p, json_object *object, const char *key, json_type type)
{
    if (!field(object, key))
        refuse(p, PROBLEM_INVALID, key, "\"%s\" is required", key);
    return field_of_type(p, object, key, type);
}

bool field_flag(Problem *p, json_object *object, const char *key, bool fallback)
{
    json_object *member = field_of_type(p, object, key, json_type_boolean);
    return member ? json_object_get_boolean(member) : fallback;
}

double field_number(Problem *p, json_object *object, const char *key, double least, double most,
                    double fallback)
{
    json_object *member = field_of_type(p, object, key, json_type_double);
    if (!member)
        return fallback;
    double number = json_object_get_double(member);
    if (number >= least && number <= most)
        return number;
    refuse(p, PROBLEM_INVALID, key, "\"%s\" must be from %g to %g, not %g", key, least, most,
           number);
    return fallback;
}

int64_t field_integer(Problem *p, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback)
{
    json_object *member = field_of_type(p, object, key, json_type_double);
    if (!member)
        return fallback;
    double number = json_object_get_double(member);
    bool is_whole = json_object_is_type(member, json_type_int) ||
                    (number == floor(number) && fabs(number) < 0x1p63);
    int64_t whole = is_whole ? json_object_get_int64(member) : 0;
    if (is_whole && whole >= least && whole <= most)
        return whole;
    refuse(p, PROBLEM_INVALID, key,
           "\"%s\" must be a whole number from %" PRId64 " to %" PRId64 ", not %.15g", key, least,
           most, number);
    return fallback;
}

Text string_of(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (Text){0};
    return (Text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

Text field_text(Problem *p, json_object *object, const char *key)
{
    return string_of(field_of_type(p, object, key, json_type_string));
}

Text field_required_text(Problem *p, json_object *object, const char *key)
{
    return string_of(field_required(p, object, key, json_type_string));
}

size_t list_length(json_object *list)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

json_object *list_object(Problem *p, json_object *list, size_t index, const char *key)
{
    json_object *member = json_object_array_get_idx(list, index);
    if (json_object_is_type(member, json_type_object))
        return member;
    refuse(p, PROBLEM_INVALID, key, "%s[%zu] must be an object, not %s", key, index,
           type_name(json_object_get_type(member)));
    return NULL;
}

void list_tokens(Problem *p, json_object *list, const char *key, size_t limit, TextBuffer *out)
{
    for (size_t i = 0; i < list_length(list) && !p->kind; i++) {
        json_object *member = json_object_array_get_idx(list, i);
        int32_t token =
            json_object_is_type(member, json_type_int) ? json_object_get_int(member) : -1;
        if (token < 0 || (size_t)token >= limit)
            refuse(p, PROBLEM_INVALID, key, "%s[%zu] must be a token id from 0 to %zu", key, i,
                   limit - 1);
        text_buffer_add(out, &token, sizeof token);
    }
    if (out->failed)
        refuse_for_memory(p);
}

static bool asks_for_something(json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_object:
        return true;
    case json_type_array:
        return list_length(value);
    default:
        return json_object_get_boolean(value);
    }
}

void refuse_fields(Problem *p, json_object *object, const char *const *keys)
{
    for (; *keys; keys++)
        if (asks_for_something(field(object, *keys)))
            refuse(p, PROBLEM_UNSUPPORTED, *keys, "\"%s\" is not supported; leave it out", *keys);
}
