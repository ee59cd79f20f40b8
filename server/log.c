#include "log.h"

#include "base/program.h"
#include "base/thread.h"

#include <ctype.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

enum { LONGEST_LINE = 2048 };

static Mutex lock = MUTEX_INITIALIZER;
static size_t n_dropped;

void log_line(const char *format, ...)
{
    char stamp[32], line[LONGEST_LINE];
    struct tm parts;
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &parts));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *c = line; *c; c++) /* A name must not forge a line, or drive a terminal. */
        *c = iscntrl((unsigned char)*c) ? '?' : *c;

    mutex_lock(&lock);
    if (n_dropped && stream_has_room(stderr)) {
        fprintf(stderr, "%s %zu lines were dropped, as the log was not read\n", stamp, n_dropped);
        n_dropped = 0;
    }
    if (stream_has_room(stderr))
        fprintf(stderr, "%s %s\n", stamp, line);
    else
        n_dropped++;
    mutex_unlock(&lock);
}
