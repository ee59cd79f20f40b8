#include "service.h"

#include <event2/event.h>

static void stop_if_drained(Server *server)
{
    if (atomic_load(&server->is_draining) && !server->holds)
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
    atomic_store(&server->is_draining, true);
    stop_if_drained(server);
}
