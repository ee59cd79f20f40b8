#include "format/gguf_save.h"

#include <string.h>

enum { VERSION = 3, ID_U32 = 4, ID_I32, ID_F32, ID_BOOL, ID_STRING, ID_LIST };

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

void gguf_put_flag(GgufHeader *header, const char *key, bool value)
{
    gguf_put(header, key, (Setting){SETTING_BOOL, .integer = value});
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
