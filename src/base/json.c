#include "base/json.h"

#include "base/encoding.h"
#include "base/file.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

/* json-c takes up to 800 bytes for an object and 80 for a number, however short their text. A
 * tokenizer has about four values a token, and a safetensors file an object for each tensor. */
enum { MAX_DEPTH = 64, MAX_OBJECTS = 1 << 18, MAX_VALUES = 1 << 24 };

static gander_status check_counts(const char *text, size_t length, const char *name,
                                  gander_error *err)
{
    size_t n_objects = 0, n_values = 1;
    char quote = '\0'; /* Even when strict, json-c takes a key in single quotes. */
    for (size_t at = 0; at < length; at++) {
        char c = text[at];
        if (quote) {
            at += c == '\\';
            quote = (char)(c == quote ? '\0' : quote);
        } else if (c == '"' || c == '\'') {
            quote = c;
        } else {
            n_objects += c == '{';
            n_values += c == '{' || c == '[' || c == ',';
        }
    }
    if (n_objects > MAX_OBJECTS || n_values > MAX_VALUES)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: it has more than %d objects or %d values; check that it is the right JSON",
                    name, MAX_OBJECTS, MAX_VALUES);
    return GANDER_OK;
}

/* json-c has no error code for a failed allocation, so errno tells. It also crashes when it stores
 * a value under a key that it failed to copy, so it is stopped at each colon, between the two. */
static json_object *parse_in_pieces(json_tokener *tokener, const char *text, size_t length,
                                    size_t *end)
{
    json_object *root;
    errno = 0;
    *end = 0;
    do {
        const char *piece = text + *end, *colon = memchr(piece, ':', length - *end);
        root = json_tokener_parse_ex(tokener, piece,
                                     (int)((colon ? colon + 1 : text + length) - piece));
        *end += json_tokener_get_parse_end(tokener);
    } while (json_tokener_get_error(tokener) == json_tokener_continue && *end < length &&
             errno != ENOMEM);
    return root;
}

/* Names the slips of hand-edited files, which to json-c are all an unexpected character. */
static const char *cause_of(enum json_tokener_error code, const char *text, size_t length,
                            size_t end)
{
    if (code == json_tokener_continue)
        return "it ends too soon";
    if (code == json_tokener_success)
        return "expected an object";
    int found = end < length ? text[end] : 0;
    if (found == '/' || found == '#')
        return "JSON has no comments";
    while (end > 0 && isspace((unsigned char)text[end - 1]))
        end--;
    bool ends_in_comma = (found == '}' || found == ']') && end > 0 && text[end - 1] == ',';
    return ends_in_comma ? "a comma follows the last item" : json_tokener_error_desc(code);
}

gander_status json_parse(const void *text, size_t length, const char *name, json_object **out,
                         gander_error *err)
{
    *out = NULL;
    const char *start = text;
    TRY(check_text_length(length, name, err));
    TRY(encoding_expect_utf8(&start, &length, name, err));
    TRY(check_counts(start, length, name, err));
    json_tokener *tokener = json_tokener_new_ex(MAX_DEPTH);
    if (!tokener)
        return FAIL_MEMORY(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    size_t end;
    json_object *root = parse_in_pieces(tokener, start, length, &end);
    bool out_of_memory = errno == ENOMEM;
    enum json_tokener_error code = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (!out_of_memory && (json_object_is_type(root, json_type_object) ||
                           json_object_is_type(root, json_type_array))) {
        *out = root;
        return GANDER_OK;
    }
    json_object_put(root);
    if (out_of_memory)
        return FAIL_MEMORY(err);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s: invalid JSON at byte %zu, in line %zu: %s; " CORRECT_IT, name, end,
                line_number_at(start, end), cause_of(code, start, length, end));
}

gander_status json_read_file(const char *path, json_object **out, gander_error *err)
{
    *out = NULL;
    Mapping file;
    TRY(file_map(path, &file, err));
    gander_status status = json_parse(file.data, file.size, path, out, err);
    file_unmap(&file);
    return status;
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
