#include "hub/path.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

gander_status path_format(Path out, gander_error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out, sizeof(Path), format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof(Path))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%.80s... is too long; use a shorter name", out);
    return GANDER_OK;
}

bool path_stays_inside(const char *path)
{
    while (path) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        if (!path[length])
            return true;
        path += length + 1;
    }
    return false;
}

bool is_hash(const char *text, size_t n_digits)
{
    return text && strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}
