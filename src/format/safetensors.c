/* Safetensors: a 64-bit length, that much JSON with an entry for each tensor, then the data. */
#include "format/catalog.h"
#include "format/cursor.h"

#include <string.h>

#define METADATA "__metadata__"

enum { MAX_HEADER = 100 * 1000 * 1000 }; /* The format's own limit. */

/* Safetensors and GGUF give plain numbers the same names. */
static gander_status read_type(Tensor *tensor, const char *dtype, gander_error *err)
{
    for (uint32_t type = 0; type < TYPE_COUNT; type++) {
        const TypeInfo *info = type_info(type);
        if (info && info->block_values == 1 && strcmp(info->name, dtype) == 0) {
            tensor->type = (DataType)type;
            return GANDER_OK;
        }
    }
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "tensor %s has dtype %s, which gander cannot read; use weights in F32, F16 or BF16",
                tensor->name, dtype);
}

static bool read_sizes(const json_object *list, size_t count, size_t *out)
{
    if (json_object_array_length(list) != count)
        return false;
    for (size_t i = 0; i < count; i++) {
        const json_object *item = json_object_array_get_idx(list, i);
        if (!json_object_is_type(item, json_type_int) || json_object_get_int64(item) < 0)
            return false;
        out[i] = (size_t)json_object_get_int64(item);
    }
    return true;
}

static gander_status read_entry(Tensor *tensor, const json_object *entry, const Mapping *file,
                                size_t start, gander_error *err)
{
    const char *dtype = json_member_string(entry, "dtype");
    const json_object *shape = json_member_of_type(entry, "shape", json_type_array);
    const json_object *offsets = json_member_of_type(entry, "data_offsets", json_type_array);
    if (!dtype || !shape || !offsets)
        return FAIL_DAMAGED(err, "tensor %s lacks a dtype, shape or data_offsets", tensor->name);
    TRY(read_type(tensor, dtype, err));
    TRY(tensor_set_rank(tensor, json_object_array_length(shape), err));
    size_t range[2];
    if (!read_sizes(shape, tensor->rank, tensor->shape) || !read_sizes(offsets, 2, range) ||
        range[0] > range[1])
        return FAIL_DAMAGED(err, "tensor %s has an invalid shape or data_offsets", tensor->name);
    TRY(tensor_measure(tensor, err));
    if (range[1] - range[0] != tensor->size)
        return FAIL_DAMAGED(err, "tensor %s has %zu bytes, but its shape and dtype need %zu",
                            tensor->name, range[1] - range[0], tensor->size);
    return tensor_place(tensor, file, start, range[0], err);
}

static gander_status read_entries(Checkpoint *checkpoint, json_object *header, const Mapping *file,
                                  size_t start, gander_error *err)
{
    size_t first = checkpoint->n_tensors;
    json_object_iter entry;
    json_object_object_foreachC(header, entry)
    {
        if (strcmp(entry.key, METADATA) == 0)
            continue;
        Tensor tensor = {0};
        TRY(catalog_name(checkpoint, entry.key, strlen(entry.key), &tensor.name, err));
        TRY(read_entry(&tensor, entry.val, file, start, err));
        TRY(catalog_add_tensor(checkpoint, &tensor, err));
    }
    json_object *metadata = json_member_of_type(header, METADATA, json_type_object);
    if (metadata && checkpoint->n_files == 1) /* Other shards repeat its keys. */
        TRY(config_read(checkpoint, metadata, METADATA ".", err));
    return catalog_check_disjoint(checkpoint, first, err);
}

/* Counts the members of a valid JSON object in its text, since json-c silently drops a repeated
 * one. */
static size_t count_members(const uint8_t *text, size_t length)
{
    size_t count = 0, depth = 0;
    bool in_string = false;
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '\\') {
            i++;
        } else if (text[i] == '"') {
            in_string = !in_string;
        } else if (!in_string) {
            depth += (text[i] == '{') - (text[i] == '}');
            count += text[i] == ':' && depth == 1;
        }
    }
    return count;
}

gander_status safetensors_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err)
{
    Cursor cursor = {file->data, file->size};
    size_t length = cursor_unsigned(&cursor, 8);
    const uint8_t *text = cursor_bytes(&cursor, length);
    if (!text)
        return FAIL_DAMAGED(err, "the header claims %zu bytes, but the file has %zu", length,
                            file->size);
    if (length > MAX_HEADER)
        return FAIL_DAMAGED(err, "the header claims %zu bytes, but safetensors allows %d", length,
                            MAX_HEADER);
    json_object *header;
    TRY(json_parse(text, length, "header", &header, err));
    gander_status status = count_members(text, length) == (size_t)json_object_object_length(header)
                               ? read_entries(checkpoint, header, file, 8 + length, err)
                               : FAIL_DAMAGED(err, "a tensor's name appears twice in the header");
    json_object_put(header);
    return status;
}
