/* The thread that steps the scheduler. It hands each event over to the thread of the event loop. */
#ifndef SERVER_ENGINE_H
#define SERVER_ENGINE_H

#include "gander/scheduler.h"

struct event_base;
typedef struct Engine Engine;
typedef struct Ticket Ticket;

/* A copy of an event, on its way. */
typedef struct QueuedEvent {
    struct QueuedEvent *next;
    Ticket *ticket;
    gander_event event;
    gander_usage usage;
    gander_piece piece;
} QueuedEvent;

/* A request in the scheduler. It must last until `receive` has had GANDER_EVENT_END. */
struct Ticket {
    void (*receive)(void *user, const gander_event *event);
    void *user;
    bool streams; /* If not, its events may be held until GANDER_EVENT_END. */

    Engine *engine;
    uint64_t id;
    QueuedEvent end; /* The last event needs no allocation, so it is never lost. */
    gander_error error;
};

Engine *engine_start(gander_scheduler *scheduler, struct event_base *base); /* Or NULL. */
void engine_stop(Engine *engine); /* Once every ticket has ended. */

/* It supplies the request's listener. */
gander_status engine_submit(Engine *engine, gander_request request, Ticket *ticket,
                            gander_error *err);

#endif
