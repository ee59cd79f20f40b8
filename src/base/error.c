#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *gander_version(void)
{
    return GANDER_VERSION;
}

/* The bytes of the character at `c`; 0 for a control character, and for what is not UTF-8. */
static size_t printable_length(const unsigned char *c)
{
    static const uint32_t lowest[] = {0, ' ', 0xa0, 0x800, 0x10000};
    size_t length = *c < 0x7f ? 1 : *c < 0xc0 ? 0 : *c < 0xe0 ? 2 : *c < 0xf0 ? 3 : 4;
    uint32_t code = length > 1 ? *c & 0xff >> length : *c;
    for (size_t i = 1; i < length; i++) {
        if (c[i] >> 6 != 2)
            return 0;
        code = code << 6 | (c[i] & 0x3f);
    }
    bool is_surrogate = code >> 11 == 0xd800 >> 11;
    return code >= lowest[length] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

void error_set(gander_error *err, gander_status status, const char *format, ...)
{
    if (!err)
        return;
    char message[sizeof err->message]; /* The arguments may point into err->message. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (unsigned char *c = (unsigned char *)message; *c; c += printable_length(c))
        if (!printable_length(c))
            *c = '?';
    err->status = status;
    memcpy(err->message, message, strlen(message) + 1);
}

void error_advise(gander_error *err, const char *advice)
{
    if (err)
        error_set(err, err->status, "%s; %s", err->message, advice);
}

gander_status error_from_errno(gander_error *err, const char *verb, const char *path)
{
    int code = errno;
    gander_status status = GANDER_ERROR_IO;
    const char *advice = "";
    if (code == ENOENT) {
        status = GANDER_ERROR_NOT_FOUND;
        advice = "; check the path";
    } else if (code == ENOMEM) {
        status = GANDER_ERROR_MEMORY;
        advice = "; free some memory";
    } else if (code == ENOSPC || code == EDQUOT || code == EFBIG) {
        advice = "; free some space, or write elsewhere";
    } else if (code == EACCES || code == EROFS) {
        advice = "; check its permissions";
    }
    char buffer[128];
    return FAIL(err, status, "cannot %s %s: %s%s", verb, path,
                strerror_r(code, buffer, sizeof buffer), advice);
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
