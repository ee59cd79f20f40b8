/* Text files as editors save them. */
#ifndef BASE_ENCODING_H
#define BASE_ENCODING_H

#include "base/error.h"

/* Moves *text past a byte order mark, and refuses UTF-16. `name` is for the message. */
gander_status encoding_expect_utf8(const char **text, size_t *length, const char *name,
                                   gander_error *err);

/* The line, counted from 1, that holds text[offset]. */
size_t line_number_at(const char *text, size_t offset);

#endif
