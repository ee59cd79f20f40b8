#include "base/pattern.h"

#include <stddef.h>

bool pattern_matches(const char *pattern, const char *text)
{
    const char *after_star = NULL, *retry = NULL; /* Only the latest star needs to grow. */
    while (*text) {
        if (*pattern == '*') {
            after_star = ++pattern;
            retry = text;
        } else if (*pattern == *text) {
            pattern++;
            text++;
        } else if (after_star) {
            pattern = after_star;
            text = ++retry;
        } else {
            return false;
        }
    }
    while (*pattern == '*')
        pattern++;
    return !*pattern;
}
