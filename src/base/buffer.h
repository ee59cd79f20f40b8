/* Text and token ids that grow. */
#ifndef BASE_BUFFER_H
#define BASE_BUFFER_H

#include "base/text.h"

/* Bytes that grow. A failed allocation is remembered, so a run of appends needs one check, by
 * text_buffer_status(). A zeroed TextBuffer is empty; text_buffer_free() releases it. */
typedef struct TextBuffer {
    char *bytes;
    size_t length, capacity;
    bool failed;
} TextBuffer;

void text_buffer_append(TextBuffer *buffer, Text text);
void text_buffer_append_byte(TextBuffer *buffer, uint8_t byte);
void text_buffer_printf(TextBuffer *buffer, const char *format, ...) PRINTF_LIKE(2);
void text_buffer_join(TextBuffer *buffer, const TextBuffer *more); /* It passes on a failure too. */
void text_buffer_free(TextBuffer *buffer);                         /* Leaves it empty. */

/* Its bytes, with a NUL after them that its length does not count. NULL after a failure. */
const char *text_buffer_string(TextBuffer *buffer);

/* The same, but the caller frees the string in place of the buffer. */
char *text_buffer_release(TextBuffer *buffer);

/* Appends the bytes of any value, for a buffer that serves as an array. */
static inline void text_buffer_add(TextBuffer *buffer, const void *bytes, size_t size)
{
    text_buffer_append(buffer, (Text){bytes, size});
}

static inline void append_string(TextBuffer *out, const char *string)
{
    text_buffer_append(out, text_of(string));
}

static inline Text text_buffer_view(const TextBuffer *buffer)
{
    return (Text){buffer->bytes ? buffer->bytes : "", buffer->length};
}

static inline gander_status text_buffer_status(const TextBuffer *buffer, gander_error *err)
{
    return buffer->failed ? FAIL_MEMORY(err) : GANDER_OK;
}

/* Ids that grow. A zeroed IdList is empty; its `ids` are released with free(). */
typedef struct IdList {
    int32_t *ids;
    size_t count, capacity;
} IdList;

gander_status id_list_append(IdList *list, int32_t id, gander_error *err);

#endif
