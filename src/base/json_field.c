#include "base/json_field.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

static const char *const type_names[] = {
    [json_type_null] = "null",        [json_type_boolean] = "a boolean",
    [json_type_double] = "a number",  [json_type_int] = "a number",
    [json_type_object] = "an object", [json_type_array] = "a list",
    [json_type_string] = "a string",
};

void field_refuse(Field field, gander_status status, const char *format, ...)
{
    if (field.err->status)
        return;
    char complaint[sizeof field.err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(complaint, sizeof complaint, format, arguments);
    va_end(arguments);
    error_set(field.err, status, "\"%s\" %s", field.path, complaint);
}

void field_expected(Field field, const char *expected)
{
    Text text = json_string_text(field.value);
    if (text.bytes)
        field_refuse(field, GANDER_ERROR_ARGUMENT, "must be %s, not \"%.*s\"", expected,
                     TEXT_SHOWN(text));
    else
        field_refuse(field, GANDER_ERROR_ARGUMENT, "must be %s, not %s", expected,
                     type_names[json_object_get_type(field.value)]);
}

static Field of_type(Field field, json_type type)
{
    json_type found = json_object_get_type(field.value);
    if (found != type && !(type == json_type_double && found == json_type_int)) {
        field_expected(field, type_names[type]);
        field.value = NULL;
    }
    return field;
}

Field field_member(Field object, const char *key)
{
    Field member = {json_member(object.value, key), object.err};
    snprintf(member.path, sizeof member.path, "%.64s%s%.30s", object.path,
             object.path[0] ? "." : "", key);
    return member;
}

Field field_optional(Field object, const char *key, json_type type)
{
    Field member = field_member(object, key);
    return member.value ? of_type(member, type) : member;
}

Field field_required(Field object, const char *key, json_type type)
{
    Field member = field_member(object, key);
    if (!member.value)
        field_refuse(member, GANDER_ERROR_ARGUMENT, "is required");
    return of_type(member, type);
}

size_t field_count(Field list)
{
    bool is_list = json_object_is_type(list.value, json_type_array);
    return is_list && !list.err->status ? json_object_array_length(list.value) : 0;
}

Field field_object_at(Field list, size_t index)
{
    Field item = {json_object_array_get_idx(list.value, index), list.err};
    snprintf(item.path, sizeof item.path, "%.64s[%zu]", list.path, index);
    return of_type(item, json_type_object);
}

bool field_flag(Field object, const char *key, bool fallback)
{
    json_object *value = field_optional(object, key, json_type_boolean).value;
    return value ? json_object_get_boolean(value) : fallback;
}

double field_number(Field object, const char *key, double least, double most, double fallback)
{
    Field field = field_optional(object, key, json_type_double);
    if (!field.value)
        return fallback;
    double number = json_object_get_double(field.value);
    if (number >= least && number <= most)
        return number;
    field_refuse(field, GANDER_ERROR_ARGUMENT, "must be from %g to %g, not %g", least, most,
                 number);
    return fallback;
}

int64_t field_integer(Field object, const char *key, int64_t least, int64_t most, int64_t fallback)
{
    Field field = field_optional(object, key, json_type_double);
    if (!field.value)
        return fallback;
    double number = json_object_get_double(field.value);
    bool is_whole = json_object_is_type(field.value, json_type_int) ||
                    (number == floor(number) && fabs(number) < 0x1p63);
    int64_t whole = is_whole ? json_object_get_int64(field.value) : 0;
    if (is_whole && whole >= least && whole <= most)
        return whole;
    field_refuse(field, GANDER_ERROR_ARGUMENT,
                 "must be a whole number from %" PRId64 " to %" PRId64 ", not %.15g", least, most,
                 number);
    return fallback;
}

Text field_text(Field object, const char *key)
{
    return json_string_text(field_optional(object, key, json_type_string).value);
}

Text field_required_text(Field object, const char *key)
{
    return json_string_text(field_required(object, key, json_type_string).value);
}

int field_choice(Field field, const char *const *words)
{
    char listed[160] = "";
    for (int i = 0; words[i]; i++) {
        if (text_is(json_string_text(field.value), words[i]))
            return i;
        size_t end = strlen(listed);
        const char *separator = words[i + 1] ? ", " : " or ";
        snprintf(listed + end, sizeof listed - end, "%s%s", i ? separator : "", words[i]);
    }
    if (field.value)
        field_expected(field, listed);
    return -1;
}

void field_refuse_unsupported(Field object, const char *const *keys)
{
    for (; *keys; keys++) {
        Field field = field_member(object, *keys);
        /* To json-c every list and object is false. */
        if (json_object_get_boolean(field.value) || field_count(field) ||
            json_object_is_type(field.value, json_type_object))
            field_refuse(field, GANDER_ERROR_UNSUPPORTED, "is not supported; leave it out");
    }
}
