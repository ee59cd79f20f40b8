#ifndef BASE_PATTERN_H
#define BASE_PATTERN_H

#include <stdbool.h>

/* Whether all of `text` matches `pattern`, in which `*` is any text. */
bool pattern_matches(const char *pattern, const char *text);

#endif
