#include "engine.h"

#include "base/thread.h"

#include <event2/event.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Waking the loop, and then a client, takes a core from the model. So after a delivery to a stream,
 * tokens gather for 40 ms. Only a reply's first token and its end do not wait. */
enum { GATHERING_MICROSECONDS = 40000, MOST_WAITING = 256 };

struct Engine {
    gander_scheduler *scheduler;
    struct event *arrival, *pause;
    Thread thread;
    atomic_bool is_stopping;

    Mutex lock; /* For the rest. */
    QueuedEvent *first, **last;
    size_t n_waiting;
    bool has_streamed; /* One of the waiting events is for a stream. */
    bool is_gathering; /* The pause after a delivery is running. */
};

/* The piece's alternatives and text follow the event, in one allocation. */
static QueuedEvent *copy_piece(const gander_piece *piece)
{
    size_t top_bytes = piece->n_top * sizeof *piece->top;
    QueuedEvent *queued = calloc(1, sizeof *queued + top_bytes + piece->length + 1);
    if (!queued)
        return NULL;
    gander_candidate *top = (gander_candidate *)(queued + 1);
    char *text = (char *)top + top_bytes;
    if (top_bytes)
        memcpy(top, piece->top, top_bytes);
    if (piece->length)
        memcpy(text, piece->text, piece->length);
    queued->piece = *piece;
    queued->piece.top = top;
    queued->piece.text = text;
    return queued;
}

static QueuedEvent *copy_event(Ticket *ticket, const gander_event *event)
{
    bool is_end = event->kind == GANDER_EVENT_END;
    QueuedEvent *queued =
        is_end ? &ticket->end : copy_piece(event->piece ? event->piece : &(gander_piece){0});
    if (!queued)
        return NULL;
    queued->ticket = ticket;
    queued->usage = *event->usage;
    queued->event =
        (gander_event){event->kind, &queued->usage, &queued->piece, .state = event->state};
    if (event->error) {
        ticket->error = *event->error;
        queued->event.error = &ticket->error;
    }
    return queued;
}

static bool post(void *user, const gander_event *event)
{
    Ticket *ticket = user;
    Engine *engine = ticket->engine;
    bool is_first = event->kind == GANDER_EVENT_TOKEN && event->usage->reply_tokens <= 1;
    QueuedEvent *queued = copy_event(ticket, event);
    if (!queued)
        return false;
    mutex_lock(&engine->lock);
    *engine->last = queued;
    engine->last = &queued->next;
    engine->has_streamed |= ticket->streams;
    bool is_urgent = ++engine->n_waiting == MOST_WAITING || event->kind == GANDER_EVENT_END ||
                     (ticket->streams && (is_first || !engine->is_gathering));
    mutex_unlock(&engine->lock);
    if (is_urgent)
        event_active(engine->arrival, 0, 0);
    return true;
}

static void deliver(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    Engine *engine = user;
    mutex_lock(&engine->lock);
    QueuedEvent *queued = engine->first;
    engine->first = NULL;
    engine->last = &engine->first;
    engine->n_waiting = 0;
    const struct timeval pause = {.tv_usec = GATHERING_MICROSECONDS};
    engine->is_gathering = engine->has_streamed && event_add(engine->pause, &pause) == 0;
    engine->has_streamed = false;
    mutex_unlock(&engine->lock);
    while (queued) {
        QueuedEvent *next = queued->next;
        bool is_in_ticket = queued == &queued->ticket->end;
        queued->ticket->receive(queued->ticket->user, &queued->event);
        if (!is_in_ticket)
            free(queued);
        queued = next;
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

static void engine_free(Engine *engine)
{
    if (engine->arrival)
        event_free(engine->arrival);
    if (engine->pause)
        event_free(engine->pause);
    free(engine);
}

Engine *engine_start(gander_scheduler *scheduler, struct event_base *base)
{
    Engine *engine = malloc(sizeof *engine);
    if (!engine)
        return NULL;
    *engine = (Engine){
        .scheduler = scheduler,
        .arrival = event_new(base, -1, 0, deliver, engine),
        .pause = evtimer_new(base, deliver, engine),
        .lock = MUTEX_INITIALIZER,
        .last = &engine->first,
    };
    if (engine->arrival && engine->pause && thread_start(&engine->thread, keep_stepping, engine))
        return engine;
    engine_free(engine);
    return NULL;
}

void engine_stop(Engine *engine)
{
    if (!engine)
        return;
    atomic_store(&engine->is_stopping, true);
    gander_scheduler_wake(engine->scheduler);
    thread_join(engine->thread);
    engine_free(engine);
}

gander_status engine_submit(Engine *engine, gander_request request, Ticket *ticket,
                            gander_error *err)
{
    ticket->engine = engine;
    request.listener = post;
    request.user = ticket;
    return gander_scheduler_submit(engine->scheduler, &request, &ticket->id, err);
}
