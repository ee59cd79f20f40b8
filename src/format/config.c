/* A config.json, flattened into settings. json_parse() bounds the depth of both recursions. */
#include "format/readers.h"

/* NOLINTNEXTLINE(misc-no-recursion) */
static bool convert(Arena *arena, json_object *json, Setting *out)
{
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        *out = (Setting){SETTING_BOOL, .integer = json_object_get_boolean(json)};
        return true;
    case json_type_int:
        *out = (Setting){SETTING_INTEGER, .integer = json_object_get_int64(json)};
        return true;
    case json_type_double:
        *out = (Setting){SETTING_REAL, .real = json_object_get_double(json)};
        return true;
    case json_type_string:
        *out = (Setting){SETTING_STRING, (size_t)json_object_get_string_len(json)};
        out->string = arena_string(arena, json_object_get_string(json), out->length);
        return out->string;
    case json_type_array: {
        size_t length = json_object_array_length(json);
        Setting *items = arena_alloc(arena, length, sizeof *items);
        *out = (Setting){SETTING_LIST, length, .items = items};
        for (size_t i = 0; items && i < length; i++)
            if (!convert(arena, json_object_array_get_idx(json, i), &items[i]))
                return false;
        return items;
    }
    default:
        *out = (Setting){SETTING_LIST};
        return true;
    }
}

/* NOLINTNEXTLINE(misc-no-recursion) */
gander_status config_read(Checkpoint *checkpoint, json_object *config, const char *prefix,
                          gander_error *err)
{
    if (!json_object_is_type(config, json_type_object))
        return FAIL_MISWRITTEN(err, "expected a JSON object, but found a list");
    json_object_iter member;
    json_object_object_foreachC(config, member)
    {
        char path[MAX_NAME];
        bool nested = json_object_is_type(member.val, json_type_object);
        size_t length =
            (size_t)snprintf(path, sizeof path, "%s%s%s%s", member.val ? "" : NULL_PREFIX, prefix,
                             member.key, nested ? "." : "");
        if (length >= sizeof path) /* No model asks for so long a key. */
            continue;
        if (nested) {
            TRY(config_read(checkpoint, member.val, path, err));
            continue;
        }
        const char *key;
        Setting value;
        TRY(catalog_name(checkpoint, path, length, &key, err));
        if (!convert(&checkpoint->arena, member.val, &value))
            return FAIL_MEMORY(err);
        TRY(catalog_add_setting(checkpoint, key, value, err));
    }
    return GANDER_OK;
}
