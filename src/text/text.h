/* Runs of bytes, and the way that they travel through the stages of encoding. */
#ifndef TEXT_TEXT_H
#define TEXT_TEXT_H

#include "base/memory.h"

#include <string.h>

/* Borrowed bytes, which need not be UTF-8 or end in NUL. */
typedef struct Text {
    const char *bytes;
    size_t length;
} Text;

/* The arguments for "%.*s", cut to the whole characters that fit in a message. */
#define TEXT_SHOWN(text) text_shown_length(text), (text).bytes
int text_shown_length(Text text);

static inline Text text_of(const char *string)
{
    return (Text){string, strlen(string)};
}

static inline Text text_slice(Text text, size_t start, size_t end)
{
    return (Text){END_OF(text.bytes, start), end - start};
}

static inline Text text_from(Text text, size_t start)
{
    return text_slice(text, start, text.length);
}

static inline bool text_starts_with(Text text, Text prefix)
{
    return text.length >= prefix.length && memcmp(text.bytes, prefix.bytes, prefix.length) == 0;
}

static inline bool text_equals(Text a, Text b)
{
    return a.length == b.length && text_starts_with(a, b);
}

/* Orders by bytes, as strcmp() does. */
static inline int text_compare(Text a, Text b)
{
    int order = memcmp(a.bytes, b.bytes, min_size(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* Takes the first line off `rest`, and returns it without its line break: LF, CRLF or CR. */
Text text_take_line(Text *rest);

/* Reads all of `text` as 1 to 8 digits, in base 10 or 16. */
bool text_to_number(Text text, unsigned base, uint32_t *out);

/* Bytes that grow. A failed allocation is remembered, so a run of appends needs one check, by
 * text_buffer_status(). A zeroed TextBuffer is empty; its `bytes` are released with free(). */
typedef struct TextBuffer {
    char *bytes;
    size_t length, capacity;
    bool failed;
} TextBuffer;

void text_buffer_append(TextBuffer *buffer, Text text);
void text_buffer_append_byte(TextBuffer *buffer, uint8_t byte);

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

/* A part of the text that is being encoded. */
typedef struct Piece {
    Text text;
    bool is_first;      /* Nothing comes before it. */
    const uint8_t *own; /* As for tokenizer_encode_chat(); NULL where that is not known. */
} Piece;

/* A stage of encoding. It takes pieces in order, and hands what it makes of them to the next. */
typedef struct Stage {
    gander_status (*take)(void *self, Piece piece, gander_error *err);
    void *self;
} Stage;

/* Hands bytes [start, end) of `piece` to `stage`, unless there are none. */
static inline gander_status stage_give(Stage stage, Piece piece, size_t start, size_t end,
                                       gander_error *err)
{
    if (start >= end)
        return GANDER_OK;
    Piece part = {text_slice(piece.text, start, end), piece.is_first && start == 0,
                  piece.own ? piece.own + start : NULL};
    return stage.take(stage.self, part, err);
}

/* Refuses a sound tokenizer for the feature that the arguments name. */
#define FAIL_LACKING(err, ...)                                                           \
    (error_set(err, GANDER_ERROR_UNSUPPORTED, __VA_ARGS__), advise_other_tokenizer(err), \
     GANDER_ERROR_UNSUPPORTED)
void advise_other_tokenizer(gander_error *err);

#endif
