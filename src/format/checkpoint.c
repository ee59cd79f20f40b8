/* The tables of tensors and settings in a checkpoint. */
#include "format/catalog.h"

#include <math.h>
#include <string.h>

/* ---- Filling them ---- */

gander_status catalog_add_file(Checkpoint *checkpoint, Mapping file, gander_error *err)
{
    if (!RESERVE(checkpoint->files, checkpoint->files_capacity, checkpoint->n_files + 1)) {
        file_unmap(&file);
        return FAIL_MEMORY(err);
    }
    checkpoint->files[checkpoint->n_files++] = file;
    return GANDER_OK;
}

gander_status catalog_check_room(const Checkpoint *checkpoint, size_t n_tensors, size_t n_settings,
                                 gander_error *err)
{
    if (n_tensors > MAX_TENSORS - checkpoint->n_tensors)
        return FAIL_DAMAGED(err, "it has more than %d tensors", MAX_TENSORS);
    if (n_settings > MAX_SETTINGS - checkpoint->n_settings)
        return FAIL_MISWRITTEN(err, "it has more than %d settings", MAX_SETTINGS);
    return GANDER_OK;
}

gander_status catalog_name(Checkpoint *checkpoint, const char *text, size_t length,
                           const char **out, gander_error *err)
{
    if (length > MAX_NAME || memchr(text, '\0', length))
        return FAIL_DAMAGED(err, "the name \"%.*s...\" holds a NUL or is longer than %d bytes",
                            (int)min_size(length, 40), text, MAX_NAME);
    *out = arena_string(&checkpoint->arena, text, length);
    return *out ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status catalog_add_tensor(Checkpoint *checkpoint, const Tensor *tensor, gander_error *err)
{
    TRY(catalog_check_room(checkpoint, 1, 0, err));
    if (!RESERVE(checkpoint->tensors, checkpoint->tensors_capacity, checkpoint->n_tensors + 1))
        return FAIL_MEMORY(err);
    checkpoint->tensors[checkpoint->n_tensors++] = *tensor;
    return GANDER_OK;
}

gander_status catalog_add_setting(Checkpoint *checkpoint, const char *key, Setting value,
                                  gander_error *err)
{
    TRY(catalog_check_room(checkpoint, 0, 1, err));
    if (!RESERVE(checkpoint->settings, checkpoint->settings_capacity, checkpoint->n_settings + 1))
        return FAIL_MEMORY(err);
    checkpoint->settings[checkpoint->n_settings++] = (NamedSetting){key, value};
    return GANDER_OK;
}

/* An empty tensor comes before the one that starts at the same byte. */
static int compare_places(const void *a, const void *b)
{
    const Tensor *x = a, *y = b;
    if (x->data != y->data)
        return x->data < y->data ? -1 : 1;
    return (x->size > y->size) - (x->size < y->size);
}

gander_status catalog_check_disjoint(Checkpoint *checkpoint, size_t first, gander_error *err)
{
    size_t count = checkpoint->n_tensors - first;
    if (count < 2)
        return GANDER_OK;
    Tensor *tensors = checkpoint->tensors + first;
    qsort(tensors, count, sizeof *tensors, compare_places);
    for (size_t i = 1; i < count; i++)
        if (tensors[i - 1].data + tensors[i - 1].size > tensors[i].data)
            return FAIL_DAMAGED(err, "tensors %s and %s overlap", tensors[i - 1].name,
                                tensors[i].name);
    return GANDER_OK;
}

gander_status catalog_sort(Checkpoint *checkpoint, gander_error *err)
{
    const char *name = sort_by_name(checkpoint->tensors, checkpoint->n_tensors, sizeof(Tensor));
    if (name)
        return FAIL_DAMAGED(err, "tensor %s appears twice", name);
    name = sort_by_name(checkpoint->settings, checkpoint->n_settings, sizeof(NamedSetting));
    return name ? FAIL_MISWRITTEN(err, "key %s appears twice", name) : GANDER_OK;
}

static const char *name_of(const void *item)
{
    return *(const char *const *)item;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(name_of(a), name_of(b));
}

const char *sort_by_name(void *items, size_t count, size_t size)
{
    if (count < 2)
        return NULL;
    qsort(items, count, size, compare_names);
    const char *item = items;
    for (size_t i = 1; i < count; i++, item += size)
        if (compare_names(item, item + size) == 0)
            return name_of(item);
    return NULL;
}

const void *find_by_name(const char *name, const void *items, size_t count, size_t size)
{
    return count ? bsearch(&name, items, count, size, compare_names) : NULL;
}

gander_status tensor_set_rank(Tensor *tensor, size_t rank, gander_error *err)
{
    if (rank > GANDER_MAX_RANK)
        return FAIL_DAMAGED(err, "tensor %s has %zu dimensions, but a model's have at most %d",
                            tensor->name, rank, GANDER_MAX_RANK);
    tensor->rank = rank;
    return GANDER_OK;
}

gander_status tensor_measure(Tensor *tensor, gander_error *err)
{
    /* Far above any file, and low enough that no product of dimensions and bytes overflows. */
    const size_t most_values = (size_t)1 << 56;
    size_t room = most_values;
    tensor->n_values = 1;
    for (size_t i = 0; i < tensor->rank; i++) {
        room /= max_size(tensor->shape[i], 1);
        tensor->n_values *= tensor->shape[i];
    }
    if (room == 0)
        return FAIL_DAMAGED(err, "tensor %s has an impossibly large shape", tensor->name);
    const TypeInfo *type = type_info(tensor->type);
    size_t row = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    if (row % type->block_values)
        return FAIL_DAMAGED(err, "tensor %s has rows of %zu values, but %s comes in blocks of %zu",
                            tensor->name, row, type->name, type->block_values);
    tensor->size = type_bytes(tensor->type, tensor->n_values);
    return GANDER_OK;
}

gander_status tensor_place(Tensor *tensor, const Mapping *file, size_t start, size_t offset,
                           gander_error *err)
{
    size_t end;
    if (__builtin_add_overflow(start + tensor->size, offset, &end))
        end = SIZE_MAX;
    if (end > file->size)
        return FAIL_DAMAGED(err, "tensor %s ends at byte %zu, but the file has %zu bytes",
                            tensor->name, end, file->size);
    tensor->data = file->data + start + offset;
    return GANDER_OK;
}

/* ---- Settings from JSON ---- */

/* NOLINTNEXTLINE(misc-no-recursion): json_parse() bounds the depth. */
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

/* NOLINTNEXTLINE(misc-no-recursion): json_parse() bounds the depth. */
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

/* ---- Looking things up ---- */

bool checkpoint_is_outline(const Checkpoint *checkpoint)
{
    return checkpoint->is_outline;
}

Container checkpoint_container(const Checkpoint *checkpoint)
{
    return checkpoint->container;
}

const char *checkpoint_name(const Checkpoint *checkpoint)
{
    return checkpoint->name;
}

const char *checkpoint_folder(const Checkpoint *checkpoint)
{
    return checkpoint->folder;
}

const char *checkpoint_tower_path(const Checkpoint *checkpoint)
{
    return checkpoint->tower_path;
}

gander_status checkpoint_check_unchanged(const Checkpoint *checkpoint, gander_error *err)
{
    for (size_t i = 0; i < checkpoint->n_files; i++)
        if (file_has_changed(&checkpoint->files[i]))
            return FAIL(err, GANDER_ERROR_IO,
                        "%s has changed on disk while in use; load it again, and replace such a "
                        "file only by renaming another over it",
                        path_file_name(checkpoint->name));
    return GANDER_OK;
}

const Tensor *checkpoint_tensors(const Checkpoint *checkpoint, size_t *count)
{
    *count = checkpoint->n_tensors;
    return checkpoint->tensors;
}

const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name)
{
    return find_by_name(name, checkpoint->tensors, checkpoint->n_tensors, sizeof(Tensor));
}

const Setting *checkpoint_setting(const Checkpoint *checkpoint, const char *key)
{
    const NamedSetting *found =
        find_by_name(key, checkpoint->settings, checkpoint->n_settings, sizeof *found);
    return found ? &found->value : NULL;
}

static gander_status wrong_kind(const char *key, const char *expected, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_FORMAT, "setting %s is not %s; " CORRECT_IT, key, expected);
}

gander_status checkpoint_size(const Checkpoint *checkpoint, const char *key, size_t *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    double value = setting->kind == SETTING_INTEGER ? (double)setting->integer
                   : setting->kind == SETTING_REAL  ? setting->real /* As in 32768.0. */
                                                    : -1;
    if (value != floor(value) || value < 0 || value > INT32_MAX)
        return wrong_kind(key, "a whole number from 0 to 2147483647", err);
    *out = (size_t)value;
    return GANDER_OK;
}

gander_status checkpoint_real(const Checkpoint *checkpoint, const char *key, double *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind == SETTING_INTEGER)
        *out = (double)setting->integer;
    else if (setting->kind == SETTING_REAL && isfinite(setting->real))
        *out = setting->real;
    else
        return wrong_kind(key, "a finite number", err);
    return GANDER_OK;
}

gander_status checkpoint_bool(const Checkpoint *checkpoint, const char *key, bool *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind != SETTING_BOOL)
        return wrong_kind(key, "true or false", err);
    *out = setting->integer;
    return GANDER_OK;
}

gander_status checkpoint_string(const Checkpoint *checkpoint, const char *key, const char **out,
                                gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind != SETTING_STRING)
        return wrong_kind(key, "a string", err);
    *out = setting->string;
    return GANDER_OK;
}

void checkpoint_release(const Checkpoint *checkpoint, const void *from, size_t size)
{
    for (size_t i = 0; i < checkpoint->n_files; i++) /* Files that do not hold it do nothing. */
        file_release(&checkpoint->files[i], from, size);
}

void checkpoint_release_all(const Checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->n_files; i++)
        file_release(&checkpoint->files[i], checkpoint->files[i].data, checkpoint->files[i].size);
}
