#include "service.h"

#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>

gander_status server_fail(gander_error *err, gander_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    return err->status = status;
}

static void stop_if_drained(Server *server)
{
    if (server->is_draining && !server->holds)
        event_base_loopexit(server->base, NULL);
}

void server_hold(Server *server)
{
    server->holds++;
}

void server_release(Server *server)
{
    server->holds--;
    stop_if_drained(server);
}

void server_drain(Server *server)
{
    server->is_draining = true;
    stop_if_drained(server);
}
