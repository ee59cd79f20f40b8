#include "base/json.h"

#include "base/json_text.h"
#include "base/utf8.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A tokenizer has about four values a token, and a safetensors file an object for each tensor. */
enum { MAX_DEPTH = 64, MAX_OBJECTS = 1 << 18, MAX_VALUES = 1 << 24 };

JsonCounts json_count_values(Text json)
{
    JsonCounts counts = {.values = 1};
    bool in_string = false;
    for (size_t at = 0; at < json.length; at++) {
        char c = json.bytes[at];
        if (c == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += c == '\\';
        } else {
            counts.objects += c == '{';
            counts.lists += c == '[';
            counts.values += c == '{' || c == '[' || c == ',';
        }
    }
    return counts;
}

/* json-c reads numbers and words, but objects and arrays are put together here: when
 * memory runs out, its own parser leaks the member that it cannot store, or crashes on a key that
 * it could not copy. */
typedef struct Parser {
    const char *text;
    size_t length, at;
    bool is_strict;
    json_tokener *scalars;
    enum json_tokener_error error; /* json_tokener_continue if the text ends too soon. */
    bool out_of_memory;
} Parser;

static bool has_failed(const Parser *p)
{
    return p->error != json_tokener_success || p->out_of_memory;
}

/* The next byte after any white space, or NUL at the end. */
static char peek(Parser *p)
{
    for (; p->at < p->length; p->at++) {
        char c = p->text[p->at];
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t')
            return c;
    }
    return '\0';
}

static bool take(Parser *p, char wanted)
{
    bool found = peek(p) == wanted;
    p->at += found;
    return found;
}

static void reject(Parser *p, enum json_tokener_error error)
{
    if (!has_failed(p))
        p->error = p->at < p->length ? error : json_tokener_continue;
}

/* Reads a string that has no escapes, or else returns false. It avoids json-c's tokener, which is
 * slow to set up for each of a vocabulary's short strings. */
static bool parse_plain_string(Parser *p, json_object **out)
{
    if (peek(p) != '"')
        return false;
    size_t first = p->at + 1, end = first;
    while (end < p->length && p->text[end] != '"' && p->text[end] != '\\' && p->text[end])
        end++;
    if (end == p->length || p->text[end] != '"')
        return false;
    *out = json_object_new_string_len(p->text + first, (int)(end - first));
    p->out_of_memory = !*out;
    p->at = end + 1;
    return true;
}

/* Reads a valid string, or else returns false. json-c 0.16 takes the escapes of a character such as
 * U+2D800 for half of a surrogate pair, and loses the character. */
static bool parse_escaped_string(Parser *p, json_object **out)
{
    Text string;
    if (peek(p) != '"' ||
        !json_take_value(&(TextCursor){{p->text + p->at, p->length - p->at}}, &string))
        return false;
    TextBuffer text = {0};
    json_unquote(&text, string);
    *out = text.failed ? NULL : json_object_new_string_len(text.bytes, (int)text.length);
    p->out_of_memory = !*out;
    p->at += string.length;
    text_buffer_free(&text);
    return true;
}

static json_object *parse_scalar(Parser *p)
{
    json_object *value;
    if (parse_plain_string(p, &value) || parse_escaped_string(p, &value))
        return value;
    Text word = {p->text + p->at};
    errno = 0; /* json-c 0.16 has no error code for a failed allocation. */
    value = json_tokener_parse_ex(p->scalars, p->text + p->at, (int)(p->length - p->at));
    p->out_of_memory = errno == ENOMEM;
    p->error = json_tokener_get_error(p->scalars);
    word.length = json_tokener_get_parse_end(p->scalars);
    if (p->is_strict && *word.bytes != '"' && !json_text_type(word, &(json_type){0}))
        reject(p, json_tokener_error_parse_unexpected);
    else
        p->at += word.length;
    return value;
}

static json_object *parse_value(Parser *p, int depth);

static void parse_item(Parser *p, json_object *array, int depth)
{
    json_object *item = parse_value(p, depth);
    if (!has_failed(p))
        p->out_of_memory = json_object_array_add(array, item) != 0;
    if (has_failed(p))
        json_object_put(item);
}

static void parse_member(Parser *p, json_object *object, int depth)
{
    if (peek(p) != '"') {
        reject(p, json_tokener_error_parse_object_key_name);
        return;
    }
    json_object *key = parse_scalar(p);
    if (!has_failed(p) && !take(p, ':'))
        reject(p, json_tokener_error_parse_object_key_sep);
    json_object *value = has_failed(p) ? NULL : parse_value(p, depth);
    if (!has_failed(p))
        p->out_of_memory = !json_set_member(object, json_object_get_string(key), value);
    if (has_failed(p))
        json_object_put(value);
    json_object_put(key);
}

/* Reads an object or an array, from after its opening bracket. */
static json_object *parse_container(Parser *p, bool is_object, int depth)
{
    json_object *container = is_object ? json_object_new_object() : json_object_new_array_ext(2);
    char closing = is_object ? '}' : ']';
    p->out_of_memory = !container;
    if (!container || take(p, closing))
        return container;
    do
        (is_object ? parse_member : parse_item)(p, container, depth + 1);
    while (!has_failed(p) && take(p, ','));
    if (!has_failed(p) && !take(p, closing))
        reject(p, is_object ? json_tokener_error_parse_object_value_sep
                            : json_tokener_error_parse_array);
    return container;
}

/* The caller releases the result, even after a failure. JSON's null is NULL. */
static json_object *parse_value(Parser *p, int depth)
{
    char first = peek(p);
    if (depth == MAX_DEPTH || !first) {
        reject(p, first ? json_tokener_error_depth : json_tokener_error_parse_unexpected);
        return NULL;
    }
    if (first != '{' && first != '[')
        return parse_scalar(p);
    p->at++;
    return parse_container(p, first == '{', depth);
}

/* Names the usual mistakes in hand-edited files. json-c only says "unexpected character". */
static const char *cause_of(const Parser *p)
{
    if (p->error == json_tokener_continue)
        return "it ends too soon";
    if (p->error == json_tokener_success)
        return "expected an object";
    size_t end = p->at;
    int found = end < p->length ? p->text[end] : 0;
    if (found == '/' || found == '#')
        return "JSON has no comments";
    while (end > 0 && isspace((unsigned char)p->text[end - 1]))
        end--;
    bool ends_in_comma = (found == '}' || found == ']') && end > 0 && p->text[end - 1] == ',';
    return ends_in_comma ? "a comma follows the last item" : json_tokener_error_desc(p->error);
}

/* The caller releases the result, even after a failure. */
static json_object *parse_root(Parser *p)
{
    p->scalars = json_tokener_new();
    p->out_of_memory = !p->scalars;
    if (!p->scalars)
        return NULL;
    json_tokener_set_flags(p->scalars, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    json_object *root = parse_value(p, 0);
    json_tokener_free(p->scalars);
    if (!has_failed(p) && (peek(p) || (p->is_strict && p->at < p->length)))
        reject(p, json_tokener_error_parse_unexpected);
    return root;
}

gander_status json_parse(const void *text, size_t length, const char *name, json_object **out,
                         gander_error *err)
{
    *out = NULL;
    TRY(check_text_length(length, name, err));
    Text json = utf8_skip_mark((Text){text, length});
    JsonCounts counts = json_count_values(json);
    if (counts.objects > MAX_OBJECTS || counts.values > MAX_VALUES)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: it has more than %d objects or %d values; check that it is the right JSON",
                    name, MAX_OBJECTS, MAX_VALUES);
    Parser p = {json.bytes, json.length};
    json_object *root = parse_root(&p);
    if (!has_failed(&p) && (json_object_is_type(root, json_type_object) ||
                            json_object_is_type(root, json_type_array))) {
        *out = root;
        return GANDER_OK;
    }
    json_object_put(root);
    if (p.out_of_memory)
        return FAIL_MEMORY(err);
    TRY(utf8_check(json, name, err)); /* Bad UTF-8 is the likelier cause. */
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s: invalid JSON at byte %zu, in line %zu: %s; " CORRECT_IT, name, p.at,
                line_number_at(json.bytes, p.at), cause_of(&p));
}

gander_status json_parse_body(Text body, json_object **out, gander_error *err)
{
    *out = NULL;
    TRY(check_text_length(body.length, "the body", err));
    if (utf8_valid_length(body) < body.length)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the body is not valid JSON: it is not UTF-8");
    Parser p = {body.bytes, body.length, .is_strict = true};
    json_object *root = parse_root(&p);
    if (!has_failed(&p) && json_object_is_type(root, json_type_object)) {
        *out = root;
        return GANDER_OK;
    }
    json_object_put(root);
    if (p.out_of_memory)
        return FAIL_MEMORY(err);
    return FAIL(err, GANDER_ERROR_ARGUMENT, "the body is not valid JSON at byte %zu: %s", p.at,
                cause_of(&p));
}

bool json_set_member(json_object *object, const char *key, json_object *value)
{
    if (json_object_object_get_ex(object, key, NULL))
        return json_object_object_add(object, key, value) == 0;
    /* json-c leaks its own copy of a key if the table cannot grow. So it borrows this one, and is
     * told afterwards that the copy is its to free. */
    char *copy = strdup(key);
    unsigned options = JSON_C_OBJECT_ADD_KEY_IS_NEW | JSON_C_OBJECT_ADD_CONSTANT_KEY;
    if (!copy || json_object_object_add_ex(object, copy, value, options) != 0) {
        free(copy);
        return false;
    }
    struct lh_entry *added = json_object_get_object(object)->tail;
    added->k = copy;
    added->k_is_constant = 0;
    return true;
}

json_object *json_member(const json_object *object, const char *key)
{
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

json_object *json_member_of_type(const json_object *object, const char *key, json_type type)
{
    json_object *member = json_member(object, key);
    return json_object_is_type(member, type) ? member : NULL;
}

const char *json_member_string(const json_object *object, const char *key)
{
    return json_object_get_string(json_member_of_type(object, key, json_type_string));
}

bool json_member_bool(const json_object *object, const char *key, bool fallback)
{
    json_object *member = json_member_of_type(object, key, json_type_boolean);
    return member ? json_object_get_boolean(member) : fallback;
}
