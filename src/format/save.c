#include "format/save.h"

#include "base/json_write.h"
#include "base/utf8.h"

/* ---- GGUF ---- */

enum { VERSION = 3, ID_U8 = 0, ID_U32 = 4, ID_I32, ID_F32, ID_BOOL, ID_STRING, ID_LIST, ID_U64 };

static const uint32_t type_ids[] = {
    [SETTING_BOOL] = ID_BOOL,     [SETTING_INTEGER] = ID_I32, [SETTING_REAL] = ID_F32,
    [SETTING_STRING] = ID_STRING, [SETTING_LIST] = ID_LIST,
};

static void append_number(GgufHeader *h, uint64_t value, size_t width)
{
    text_buffer_add(&h->buffer, &value, width);
}

static void append_text(GgufHeader *h, const char *text, size_t length)
{
    append_number(h, length, 8);
    text_buffer_add(&h->buffer, text, length);
}

static void append_key(GgufHeader *h, const char *key)
{
    append_text(h, key, strlen(key));
    h->n_keys++;
}

static void append_value(GgufHeader *h, Setting value)
{
    if (value.kind == SETTING_STRING)
        append_text(h, value.string, value.length);
    else if (value.kind == SETTING_REAL)
        text_buffer_add(&h->buffer, &(float){(float)value.real}, 4);
    else
        append_number(h, (uint64_t)value.integer, value.kind == SETTING_BOOL ? 1 : 4);
}

void gguf_begin_list(GgufHeader *header, const char *key, SettingKind kind)
{
    append_key(header, key);
    append_number(header, ID_LIST, 4);
    append_number(header, type_ids[kind], 4);
    header->list_at = header->buffer.length;
    append_number(header, 0, 8);
}

void gguf_add_item(GgufHeader *header, Setting item)
{
    append_value(header, item);
    if (header->buffer.failed)
        return;
    uint64_t length;
    memcpy(&length, header->buffer.bytes + header->list_at, sizeof length);
    length++;
    memcpy(header->buffer.bytes + header->list_at, &length, sizeof length);
}

void gguf_put(GgufHeader *header, const char *key, Setting value)
{
    if (value.kind == SETTING_LIST) {
        gguf_begin_list(header, key, value.length ? value.items->kind : SETTING_INTEGER);
        for (size_t i = 0; i < value.length; i++)
            gguf_add_item(header, value.items[i]);
        return;
    }
    bool is_unsigned = value.kind == SETTING_INTEGER && value.integer >= 0;
    append_key(header, key);
    append_number(header, is_unsigned ? ID_U32 : type_ids[value.kind], 4);
    append_value(header, value);
}

void gguf_put_integer(GgufHeader *header, const char *key, int64_t value)
{
    gguf_put(header, key, (Setting){SETTING_INTEGER, .integer = value});
}

void gguf_put_wide_list(GgufHeader *header, const char *key, Setting list)
{
    append_key(header, key);
    append_number(header, ID_LIST, 4);
    append_number(header, ID_U64, 4);
    append_number(header, list.length, 8);
    for (size_t i = 0; i < list.length; i++)
        append_number(header, (uint64_t)list.items[i].integer, 8);
}

void gguf_put_flag(GgufHeader *header, const char *key, bool value)
{
    gguf_put(header, key, (Setting){SETTING_BOOL, .integer = value});
}

void gguf_put_bytes(GgufHeader *header, const char *key, Text bytes)
{
    append_key(header, key);
    append_number(header, ID_LIST, 4);
    append_number(header, ID_U8, 4);
    append_text(header, bytes.bytes, bytes.length);
}

void gguf_put_string(GgufHeader *header, const char *key, const char *value)
{
    gguf_put(header, key, (Setting){SETTING_STRING, strlen(value), .string = value});
}

void gguf_copy(GgufHeader *header, const NamedSetting *setting)
{
    append_key(header, setting->key);
    text_buffer_add(&header->buffer, setting->encoded, setting->encoded_size);
}

static void append_tensor(GgufHeader *h, const Tensor *tensor, size_t offset)
{
    append_text(h, tensor->name, strlen(tensor->name));
    append_number(h, tensor->rank, 4);
    for (size_t i = tensor->rank; i-- > 0;)
        append_number(h, tensor->shape[i], 8);
    append_number(h, tensor->type, 4);
    append_number(h, offset, 8);
}

gander_status gguf_write_header(GgufHeader *header, const Tensor *tensors, size_t count,
                                OutputFile *file, gander_error *err)
{
    const struct {
        char magic[4];
        uint32_t version;
        uint64_t n_tensors, n_keys;
    } start = {{'G', 'G', 'U', 'F'}, VERSION, count, header->n_keys};
    for (size_t i = 0, offset = 0; i < count; i++) {
        append_tensor(header, &tensors[i], offset);
        offset += round_up(tensors[i].size, GGUF_ALIGNMENT);
    }
    for (size_t at = sizeof start + header->buffer.length; at % GGUF_ALIGNMENT; at++)
        append_number(header, 0, 1);
    TRY(text_buffer_status(&header->buffer, err));
    TRY(output_write(file, &start, sizeof start, err));
    return output_write(file, header->buffer.bytes, header->buffer.length, err);
}

/* ---- safetensors ---- */

enum { ELEMENT_BYTES = 4, LENGTH_BYTES = 8, BYTES_PER_REPORT = 16 << 20 };

/* False if the size is beyond any memory. */
static bool measure(const gander_tensor *tensor, size_t *size)
{
    *size = ELEMENT_BYTES;
    for (size_t i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(*size, tensor->shape[i], size))
            return false;
    return *size <= PTRDIFF_MAX;
}

static size_t size_of(const gander_tensor *checked)
{
    size_t size;
    measure(checked, &size);
    return size;
}

static bool is_valid_name(const char *name)
{
    return name && strlen(name) <= MAX_NAME && strcmp(name, "__metadata__") != 0 &&
           utf8_valid_length(text_of(name)) == strlen(name);
}

static gander_status check_tensor(const gander_tensor *tensor, size_t index, gander_error *err)
{
    if (!is_valid_name(tensor->name))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "tensor %zu needs a name: up to %d bytes of UTF-8, other than __metadata__",
                    index, MAX_NAME);
    if (tensor->element != GANDER_F32 && tensor->element != GANDER_I32)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s is neither GANDER_F32 nor GANDER_I32",
                    tensor->name);
    size_t size;
    if (tensor->rank > GANDER_MAX_RANK || !measure(tensor, &size))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s has an impossible shape", tensor->name);
    if (size && !tensor->data)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s has no data", tensor->name);
    return GANDER_OK;
}

static gander_status check_tensors(const gander_tensor *tensors, size_t count, gander_error *err)
{
    for (size_t i = 0; i < count; i++)
        TRY(check_tensor(&tensors[i], i, err));
    const char **names = mem_alloc(count, sizeof *names);
    if (!names)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        names[i] = tensors[i].name;
    const char *repeated = sort_by_name(names, count, sizeof *names);
    free(names);
    if (repeated)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "two tensors are named %s; rename one", repeated);
    return GANDER_OK;
}

char *safetensors_header(const Tensor *tensors, size_t count, const char *metadata)
{
    TextBuffer header = {0};
    size_t offset = 0;
    append_string(&header, "{");
    if (metadata)
        text_buffer_printf(&header, "\"__metadata__\":%s", metadata);
    for (const Tensor *tensor = tensors; tensor != END_OF(tensors, count); tensor++) {
        json_separate(&header);
        json_printf(&header, "%s:{'dtype':%s,'shape':[", tensor->name,
                    type_info(tensor->type)->name);
        for (size_t axis = 0; axis < tensor->rank; axis++)
            json_printf(&header, axis ? ",%zu" : "%zu", tensor->shape[axis]);
        json_printf(&header, "],'data_offsets':[%zu,%zu]}", offset, offset + tensor->size);
        offset += tensor->size;
    }
    append_string(&header, "}");
    for (size_t i = header.length; i % LENGTH_BYTES; i++) /* So that the data is aligned. */
        append_string(&header, " ");
    return text_buffer_release(&header);
}

gander_status safetensors_write_header(const Tensor *tensors, size_t count, const char *metadata,
                                       OutputFile *file, gander_error *err)
{
    char *header = safetensors_header(tensors, count, metadata);
    if (!header)
        return FAIL_MEMORY(err);
    uint64_t length = strlen(header);
    gander_status status = output_write(file, &length, LENGTH_BYTES, err);
    if (status == GANDER_OK)
        status = output_write(file, header, length, err);
    free(header);
    return status;
}

static gander_status write_header(OutputFile *file, const gander_tensor *given, size_t count,
                                  gander_error *err)
{
    Tensor *tensors = mem_alloc(count, sizeof *tensors);
    if (!tensors)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        DataType type = given[i].element == GANDER_F32 ? TYPE_F32 : TYPE_I32;
        tensors[i] = (Tensor){given[i].name, type, given[i].rank, .size = size_of(&given[i])};
        memcpy(tensors[i].shape, given[i].shape, sizeof tensors[i].shape);
    }
    gander_status status = safetensors_write_header(tensors, count, NULL, file, err);
    free(tensors);
    return status;
}

static gander_status write_all(OutputFile *file, const gander_tensor *tensors, size_t count,
                               const gander_progress *progress, gander_error *err)
{
    TRY(write_header(file, tensors, count, err));
    uint64_t done = 0, total = 0;
    for (size_t i = 0; i < count; i++)
        total += size_of(&tensors[i]);
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0, size = size_of(&tensors[i]); at < size; at += BYTES_PER_REPORT) {
            size_t piece = min_size(BYTES_PER_REPORT, size - at);
            TRY(progress_report(progress, "saving", done, total, err));
            TRY(output_write(file, (const uint8_t *)tensors[i].data + at, piece, err));
            done += piece;
        }
    }
    return progress_report(progress, "saving", done, total, err);
}

gander_status gander_tensors_save(const char *path, const gander_tensor *tensors, size_t n_tensors,
                                  const gander_progress *progress, gander_error *err)
{
    if (!path || (n_tensors && !tensors))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_tensors_save needs a path and tensors");
    TRY(error_at(err, check_tensors(tensors, n_tensors, err), path));
    OutputFile file;
    TRY(output_open(&file, path, err));
    return output_close(&file, write_all(&file, tensors, n_tensors, progress, err), err);
}
