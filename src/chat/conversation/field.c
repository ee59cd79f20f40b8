#include "chat/conversation/field.h"

#include <stdio.h>

static const char *const type_names[] = {
    [json_type_null] = "nothing",     [json_type_boolean] = "a boolean",
    [json_type_double] = "a number",  [json_type_int] = "a number",
    [json_type_object] = "an object", [json_type_array] = "a list",
    [json_type_string] = "a string",
};

Field field_member(const Field *object, const char *key)
{
    Field member = {json_member(object->value, key)};
    snprintf(member.path, sizeof member.path, "%.64s%s%.30s", object->path,
             object->path[0] ? "." : "", key);
    return member;
}

Field field_item(const Field *list, size_t index)
{
    Field item = {json_object_array_get_idx(list->value, index)};
    snprintf(item.path, sizeof item.path, "%.64s[%zu]", list->path, index);
    return item;
}

size_t field_count(const Field *list)
{
    bool is_list = json_object_is_type(list->value, json_type_array);
    return is_list ? json_object_array_length(list->value) : 0;
}

bool field_equals(const Field *field, const char *string)
{
    return text_equals(json_string_text(field->value), text_of(string));
}

void field_blame(const Field *field, const char *expected, gander_error *err)
{
    Text text = json_string_text(field->value);
    if (text.bytes)
        error_set(err, GANDER_ERROR_ARGUMENT, "%s: expected %s, but found \"%.*s\"", field->path,
                  expected, TEXT_SHOWN(text));
    else
        error_set(err, GANDER_ERROR_ARGUMENT, "%s: expected %s, but found %s", field->path,
                  expected, type_names[json_object_get_type(field->value)]);
}

gander_status field_expect(const Field *field, json_type type, gander_error *err)
{
    return json_object_is_type(field->value, type) ? GANDER_OK
                                                   : FAIL_FIELD(err, field, type_names[type]);
}

gander_status field_required(const Field *object, const char *key, json_type type, Field *out,
                             gander_error *err)
{
    *out = field_member(object, key);
    return field_expect(out, type, err);
}

gander_status field_optional(const Field *object, const char *key, json_type type, Field *out,
                             gander_error *err)
{
    *out = field_member(object, key);
    return out->value ? field_expect(out, type, err) : GANDER_OK;
}
