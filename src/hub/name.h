/* Hub names as people type or paste them, and the checks that keep a name from others inside the
 * cache. */
#ifndef HUB_NAME_H
#define HUB_NAME_H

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

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum { MAX_NAME_PART = 96 }; /* The hub's own limit. */

typedef struct HubName {
    char owner[MAX_NAME_PART + 1], model[MAX_NAME_PART + 1];
    Path revision;          /* A branch, a git tag or a commit: "main" unless one is named. */
    bool has_revision;      /* One is named. */
    bool has_tag;           /* One is named, though "latest" leaves `tag` NULL. */
    const char *tag, *file; /* At most one is not NULL. They point into `text`. */
    Path text;
} HubName;

/* `text` is known not to be a path that exists, so a failure says "no such file". `endpoint` is
 * the address of the hub in use, whose links are taken as well as huggingface.co's. */
gander_status hub_name_parse(const char *text, const char *endpoint, HubName *out,
                             gander_error *err);

#endif
