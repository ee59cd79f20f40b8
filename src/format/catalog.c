#include "format/catalog.h"

#include <string.h>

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
