#include "engine.h"

#include <event2/event.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_WAITING = 256 };

struct Engine {
    gander_scheduler *scheduler;
    struct event *arrival;
    pthread_t thread;
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* For the rest. */
    Note *first, **last;
    size_t n_waiting;
};

/* The piece's alternatives and text follow the note, in one allocation. */
static Note *copy_piece(const gander_piece *piece)
{
    size_t top_bytes = piece->n_top * sizeof *piece->top;
    Note *note = calloc(1, sizeof *note + top_bytes + piece->length + 1);
    if (!note)
        return NULL;
    gander_candidate *top = (gander_candidate *)(note + 1);
    char *text = (char *)top + top_bytes;
    if (top_bytes)
        memcpy(top, piece->top, top_bytes);
    if (piece->length)
        memcpy(text, piece->text, piece->length);
    note->piece = *piece;
    note->piece.top = top;
    note->piece.text = text;
    return note;
}

static Note *copy_event(Ticket *ticket, const gander_event *event)
{
    bool is_end = event->kind == GANDER_EVENT_END;
    Note *note =
        is_end ? &ticket->end : copy_piece(event->piece ? event->piece : &(gander_piece){0});
    if (!note)
        return NULL;
    note->ticket = ticket;
    note->usage = *event->usage;
    note->event = (gander_event){event->kind, &note->usage, &note->piece, .state = event->state};
    if (event->error) {
        ticket->error = *event->error;
        note->event.error = &ticket->error;
    }
    return note;
}

static bool post(void *user, const gander_event *event)
{
    Ticket *ticket = user;
    Engine *engine = ticket->engine;
    bool is_urgent = ticket->is_urgent || event->kind == GANDER_EVENT_END;
    Note *note = copy_event(ticket, event);
    if (!note)
        return false;
    pthread_mutex_lock(&engine->lock);
    *engine->last = note;
    engine->last = &note->next;
    is_urgent |= ++engine->n_waiting == MOST_WAITING;
    pthread_mutex_unlock(&engine->lock);
    if (is_urgent)
        event_active(engine->arrival, 0, 0);
    return true;
}

static void deliver(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    Engine *engine = user;
    pthread_mutex_lock(&engine->lock);
    Note *note = engine->first;
    engine->first = NULL;
    engine->last = &engine->first;
    engine->n_waiting = 0;
    pthread_mutex_unlock(&engine->lock);
    while (note) {
        Note *next = note->next;
        bool is_set_aside = note == &note->ticket->end;
        note->ticket->receive(note->ticket->user, &note->event);
        if (!is_set_aside)
            free(note);
        note = next;
    }
}

static void *keep_stepping(void *user)
{
    Engine *engine = user;
    while (!atomic_load(&engine->is_stopping))
        if (!gander_scheduler_step(engine->scheduler))
            gander_scheduler_wait(engine->scheduler);
    return NULL;
}

Engine *engine_start(gander_scheduler *scheduler, struct event_base *base)
{
    Engine *engine = malloc(sizeof *engine);
    if (!engine)
        return NULL;
    *engine = (Engine){scheduler, event_new(base, -1, 0, deliver, engine),
                       .lock = PTHREAD_MUTEX_INITIALIZER, .last = &engine->first};
    if (engine->arrival && pthread_create(&engine->thread, NULL, keep_stepping, engine) == 0)
        return engine;
    if (engine->arrival)
        event_free(engine->arrival);
    free(engine);
    return NULL;
}

void engine_stop(Engine *engine)
{
    if (!engine)
        return;
    atomic_store(&engine->is_stopping, true);
    gander_scheduler_wake(engine->scheduler);
    pthread_join(engine->thread, NULL);
    event_free(engine->arrival);
    free(engine);
}

gander_status engine_submit(Engine *engine, gander_request request, Ticket *ticket,
                            gander_error *err)
{
    ticket->engine = engine;
    request.listener = post;
    request.user = ticket;
    return gander_scheduler_submit(engine->scheduler, &request, &ticket->id, err);
}
