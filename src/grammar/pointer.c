#include "grammar/pointer.h"

#include <stdio.h>

/* Decodes the step that follows the '/' at `at`, and returns where it ends. */
static size_t read_step(Text pointer, size_t at, TextBuffer *step)
{
    step->length = 0;
    for (at++; at < pointer.length && pointer.bytes[at] != '/'; at++) {
        Text rest = text_from(pointer, at);
        uint32_t byte = (uint8_t)rest.bytes[0], escaped;
        if (byte == '%' && rest.length > 2 &&
            text_to_number(text_slice(rest, 1, 3), 16, &escaped)) {
            byte = escaped;
            at += 2;
        } else if (text_starts_with(rest, text_of("~0")) || text_starts_with(rest, text_of("~1"))) {
            byte = rest.bytes[1] == '0' ? '~' : '/';
            at++;
        }
        text_buffer_append_byte(step, (uint8_t)byte);
    }
    text_buffer_append_byte(step, 0);
    return at;
}

static json_object *child(json_object *parent, const char *step)
{
    uint32_t index;
    if (!json_object_is_type(parent, json_type_array))
        return json_member(parent, step);
    return text_to_number(text_of(step), 10, &index) ? json_object_array_get_idx(parent, index)
                                                     : NULL;
}

bool pointer_follow(json_object *root, Text pointer, json_object **out)
{
    TextBuffer step = {0};
    *out = pointer.length == 1 || pointer.bytes[1] == '/' ? root : NULL;
    for (size_t at = 1; *out && at < pointer.length;) {
        at = read_step(pointer, at, &step);
        *out = step.failed ? NULL : child(*out, step.bytes);
    }
    free(step.bytes);
    return !step.failed;
}

static bool find_below(json_object *value, const char *step, const json_object *wanted,
                       TextBuffer *path)
{
    size_t length = path->length;
    text_buffer_append_byte(path, '/');
    append_string(path, step);
    if (pointer_find(value, wanted, path))
        return true;
    path->length = length;
    return false;
}

bool pointer_find(json_object *root, const json_object *wanted, TextBuffer *path)
{
    if (root == wanted)
        return true;
    if (json_object_is_type(root, json_type_object))
        for (struct lh_entry *e = json_object_get_object(root)->head; e; e = e->next)
            if (find_below(lh_entry_v(e), lh_entry_k(e), wanted, path))
                return true;
    if (json_object_is_type(root, json_type_array))
        for (size_t i = 0; i < json_object_array_length(root); i++) {
            char step[24];
            snprintf(step, sizeof step, "%zu", i);
            if (find_below(json_object_array_get_idx(root, i), step, wanted, path))
                return true;
        }
    return false;
}
