#include "base/error.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_set(gander_error *err, gander_status status, const char *format, ...)
{
    if (!err)
        return;
    char message[sizeof err->message]; /* The arguments may point into err->message. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (size_t at = 0, length = strlen(message); at < length;) {
        Character c = utf8_first((Text){message + at, length - at});
        bool is_printable = c.code >= ' ' && (c.code < 0x7f || c.code >= 0xa0);
        if (!is_printable)
            message[at] = '?';
        at += is_printable ? c.length : 1;
    }
    err->status = status;
    memcpy(err->message, message, strlen(message) + 1);
}

void error_advise(gander_error *err, const char *advice)
{
    if (err)
        error_set(err, err->status, "%s; %s", err->message, advice);
}

gander_status error_at(gander_error *err, gander_status status, const char *place)
{
    if (err && status != GANDER_OK && status != GANDER_ERROR_CANCELLED)
        error_set(err, status, "%s: %s", place, err->message);
    return status;
}

gander_status options_read(void *own, size_t own_size, const void *given, gander_error *err)
{
    enum { LARGEST_PLAUSIBLE = 4096 };
    memset(own, 0, own_size);
    if (!given)
        return GANDER_OK;
    size_t size;
    memcpy(&size, given, sizeof size);
    if (size < sizeof size || size > LARGEST_PLAUSIBLE)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "an options struct has size %zu; set its `size` field to its sizeof", size);
    for (size_t i = own_size; i < size; i++)
        if (((const uint8_t *)given)[i])
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "an option is newer than this library (" GANDER_VERSION "); upgrade it");
    memcpy(own, given, size < own_size ? size : own_size);
    return GANDER_OK;
}

void options_write(void *given, const void *own, size_t own_size)
{
    size_t size = *(size_t *)given;
    memcpy(given, own, size < own_size ? size : own_size);
    *(size_t *)given = size;
}

gander_status progress_report(const gander_progress *progress, const char *task, uint64_t done,
                              uint64_t total, gander_error *err)
{
    if (progress && progress->report && !progress->report(progress->user, task, done, total))
        return FAIL_CANCELLED(err);
    return GANDER_OK;
}
