/* Writing GGUF and safetensors whose data is not all in memory at once. The header is written
 * first, and the caller writes each tensor's data after it. */
#ifndef FORMAT_SAVE_H
#define FORMAT_SAVE_H

#include "base/buffer.h"
#include "format/catalog.h"

enum { GGUF_ALIGNMENT = 32 }; /* Each tensor's data is padded to this. */

/* A zeroed GgufHeader is empty. The caller frees its buffer. */
typedef struct GgufHeader {
    TextBuffer buffer;
    size_t n_keys;
    size_t list_at; /* Where the newest list's length is. */
} GgufHeader;

/* Numbers take the types that llama.cpp insists on: U32 and F32, and I32 within a list. A list's
 * items are of one kind, and no lists. */
void gguf_put(GgufHeader *header, const char *key, Setting value);
void gguf_put_integer(GgufHeader *header, const char *key, int64_t value);
void gguf_put_wide_list(GgufHeader *header, const char *key, Setting list); /* As U64. */
void gguf_put_flag(GgufHeader *header, const char *key, bool value);
void gguf_put_bytes(GgufHeader *header, const char *key, Text bytes); /* As a list of U8. */
void gguf_put_string(GgufHeader *header, const char *key, const char *value);

/* Copies a key of another GGUF file, in the types that it has there. */
void gguf_copy(GgufHeader *header, const NamedSetting *setting);

/* Items join the newest list, until another key is put. */
void gguf_begin_list(GgufHeader *header, const char *key, SettingKind kind);
void gguf_add_item(GgufHeader *header, Setting item);

/* Writes all that comes before the data of `tensors`, which is to follow in their order. */
gander_status gguf_write_header(GgufHeader *header, const Tensor *tensors, size_t count,
                                OutputFile *file, gander_error *err);

/* The JSON that follows a safetensors file's first 8 bytes. Released with free(); NULL when out of
 * memory. */
char *safetensors_header(const Tensor *tensors, size_t count, const char *metadata);

/* Writes all that comes before the data of `tensors`, which is to follow in their order, without
 * padding. `metadata` is the text of a JSON object, or NULL. */
gander_status safetensors_write_header(const Tensor *tensors, size_t count, const char *metadata,
                                       OutputFile *file, gander_error *err);

#endif
