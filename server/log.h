/* The server's log, on standard error. It never holds text from a prompt or a reply. */
#ifndef SERVER_LOG_H
#define SERVER_LOG_H

#include "base/error.h"

/* Writes one line, after the time. Any thread may call it, and it does not wait for a reader that
 * has stopped: such lines are dropped, and counted. */
void log_line(const char *format, ...) PRINTF_LIKE(1);

#endif
