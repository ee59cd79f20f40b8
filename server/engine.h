/* The thread that steps a model's scheduler. It posts each event to its request's mailbox. */
#ifndef SERVER_ENGINE_H
#define SERVER_ENGINE_H

#include "bell.h"
#include "gander/scheduler.h"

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

/* The events of one HTTP request's choices. */
typedef struct Mailbox {
    Bell *bell;
    bool streams; /* If not, events gather until a choice ends, or until there are many. */

    Mutex lock; /* For the rest. */
    QueuedEvent *first, *last;
    size_t n_waiting;
    bool has_token, is_gathering;
} Mailbox;

/* A request in the scheduler. It must last until its GANDER_EVENT_END has been received. */
struct Ticket {
    Mailbox *mailbox;
    void *user;

    uint64_t id;
    QueuedEvent end; /* The last event needs no allocation, so it is never lost. */
    gander_error error;
};

Engine *engine_start(gander_scheduler *scheduler); /* Or NULL. */
void engine_stop(Engine *engine);                  /* Once every ticket has ended. */

/* It supplies the request's listener. */
gander_status engine_submit(Engine *engine, gander_request request, Ticket *ticket,
                            gander_error *err);

/* Passes each waiting event to `receive`, with its ticket's `user`. If a stream had a token among
 * them, this returns true, and more tokens do not ring the bell until the next call. */
bool mailbox_deliver(Mailbox *mailbox, void (*receive)(void *user, const gander_event *event));

#endif
