/* Growing arrays of bytes, and JSON written into them. Replies are written as text and not built as
 * trees, since a tree of log-probabilities takes many times the memory. */
#ifndef SERVER_BUFFER_H
#define SERVER_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

typedef struct Text {
    const char *bytes;
    size_t length;
} Text;

/* The two arguments of "%.*s". */
#define SPAN(text) (int)(text).length, (text).bytes

/* A zeroed Buffer is empty. After a failed allocation it takes nothing more, so that its writers
 * check once, at the end. */
typedef struct Buffer {
    char *bytes;
    size_t length, capacity;
    bool failed;
} Buffer;

Text text_of(const char *string);
bool text_is(Text text, const char *string);
bool text_is_among(Text text, const char *const *strings); /* The list ends with NULL. */
bool text_is_utf8(Text text);

void buffer_append(Buffer *buffer, const void *bytes, size_t length);
void buffer_join(Buffer *buffer, const Buffer *more); /* Its failure too. */
void buffer_printf(Buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
Text buffer_text(const Buffer *buffer);
void buffer_free(Buffer *buffer); /* Leaves it empty. */

/* Appends `format`, in which ' stands for ", and these for JSON values:
 *
 *     %s    a string, or null         %zu, %d   an integer       %i   true or false
 *     %.*s  a string of that length   %g        a number         %p   a json_object
 *
 * Bytes that are not UTF-8 become U+FFFD. */
void json_write(Buffer *out, const char *format, ...) PRINTF_LIKE(2);

/* Appends a comma, unless a list, an object or the buffer has only just begun. */
void json_separate(Buffer *out);

#endif
