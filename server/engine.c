#include "engine.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_WAITING = 256 };

struct Engine {
    gander_scheduler *scheduler;
    Thread thread;
    atomic_bool is_stopping;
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
    Mailbox *m = ticket->mailbox;
    QueuedEvent *queued = copy_event(ticket, event);
    if (!queued)
        return false;
    mutex_lock(&m->lock);
    *(m->last ? &m->last->next : &m->first) = queued;
    m->last = queued;
    m->has_token |= event->kind == GANDER_EVENT_TOKEN;
    /* This rings under the lock, since the bell may be gone as soon as the last event is taken. */
    if (++m->n_waiting == MOST_WAITING || event->kind == GANDER_EVENT_END ||
        (m->streams && !m->is_gathering))
        bell_ring(m->bell);
    mutex_unlock(&m->lock);
    return true;
}

bool mailbox_deliver(Mailbox *m, void (*receive)(void *user, const gander_event *event))
{
    mutex_lock(&m->lock);
    QueuedEvent *queued = m->first;
    bool is_gathering = m->is_gathering = m->streams && m->has_token;
    m->first = m->last = NULL;
    m->n_waiting = 0;
    m->has_token = false;
    mutex_unlock(&m->lock);
    while (queued) {
        QueuedEvent *next = queued->next;
        receive(queued->ticket->user, &queued->event);
        if (queued != &queued->ticket->end)
            free(queued);
        queued = next;
    }
    return is_gathering;
}

/* A step uses every core, so the models take turns, in the order in which they ask. */
static struct {
    Mutex lock;
    Condition has_passed;
    uint64_t n_asked, n_passed;
} turns = {MUTEX_INITIALIZER, CONDITION_INITIALIZER};

static bool step_in_turn(gander_scheduler *scheduler)
{
    mutex_lock(&turns.lock);
    for (uint64_t own = turns.n_asked++; own != turns.n_passed;)
        condition_wait(&turns.has_passed, &turns.lock);
    mutex_unlock(&turns.lock);
    bool has_worked = gander_scheduler_step(scheduler);
    mutex_lock(&turns.lock);
    turns.n_passed++;
    condition_broadcast(&turns.has_passed);
    mutex_unlock(&turns.lock);
    return has_worked;
}

static void *keep_stepping(void *user)
{
    Engine *engine = user;
    while (!atomic_load(&engine->is_stopping))
        if (!step_in_turn(engine->scheduler))
            gander_scheduler_wait(engine->scheduler);
    return NULL;
}

Engine *engine_start(gander_scheduler *scheduler)
{
    Engine *engine = malloc(sizeof *engine);
    if (!engine)
        return NULL;
    *engine = (Engine){scheduler};
    if (thread_start(&engine->thread, keep_stepping, engine))
        return engine;
    free(engine);
    return NULL;
}

void engine_stop(Engine *engine)
{
    if (!engine)
        return;
    atomic_store(&engine->is_stopping, true);
    gander_scheduler_wake(engine->scheduler);
    thread_join(engine->thread);
    free(engine);
}

gander_status engine_submit(Engine *engine, gander_request request, Ticket *ticket,
                            gander_error *err)
{
    request.listener = post;
    request.user = ticket;
    return gander_scheduler_submit(engine->scheduler, &request, &ticket->id, err);
}
