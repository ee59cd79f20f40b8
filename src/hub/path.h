/* Paths and addresses in fixed buffers, and checks on the parts that others supply. */
#ifndef HUB_PATH_H
#define HUB_PATH_H

#include "base/error.h"

#include <limits.h>

typedef char Path[PATH_MAX];

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef char Commit[SHA1_DIGITS + 1];

/* Fails if the result does not fit. */
gander_status path_format(Path out, gander_error *err, const char *format, ...) PRINTF_LIKE(3);

/* Whether `path` is relative and has no part that is empty, "." or "..". NULL is not. */
bool path_stays_inside(const char *path);

/* Whether `text` is exactly `n_digits` lower-case hexadecimal digits. NULL is not. */
bool is_hash(const char *text, size_t n_digits);

#endif
