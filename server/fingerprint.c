#include "fingerprint.h"

#include "base/thread.h"

#include <event2/event.h>
#include <stdlib.h>

/* Each has a thread. The library lets one take the fingerprint, and the others wait for that. */
typedef struct Wait {
    Server *server;
    Exchange *exchange; /* NULL once its client has left. */
    void (*resume)(Exchange *x, const void *user);
    const void *user;
    Thread thread;
    struct event *done;
    gander_error error;
} Wait;

static void *take_fingerprint(void *user)
{
    Wait *wait = user;
    uint64_t fingerprint;
    gander_model_fingerprint(wait->server->options.model, &fingerprint, &wait->error);
    event_active(wait->done, 0, 0);
    return NULL;
}

static void wait_free(Wait *wait)
{
    if (wait && wait->done)
        event_free(wait->done);
    free(wait);
}

static void on_done(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    Wait *wait = user;
    Exchange *x = wait->exchange;
    thread_join(wait->thread);
    wait->server->has_fingerprint |= !wait->error.status;
    if (x && wait->error.status)
        refuse_for(&x->problem, &wait->error);
    if (x)
        wait->resume(x, wait->user);
    server_release(wait->server);
    wait_free(wait);
}

static void stay_silent(void *user)
{
    (void)user;
}

static void on_leave(void *user)
{
    ((Wait *)user)->exchange = NULL;
}

void await_fingerprint(Exchange *x, void (*resume)(Exchange *x, const void *user), const void *user)
{
    if (x->server->has_fingerprint) {
        resume(x, user);
        return;
    }
    Wait *wait = malloc(sizeof *wait);
    if (wait)
        *wait = (Wait){x->server, x, resume, user,
                       .done = event_new(x->server->base, -1, 0, on_done, wait)};
    if (wait && wait->done && thread_start(&wait->thread, take_fingerprint, wait)) {
        server_hold(x->server);
        exchange_watch(x, (Watcher){stay_silent, on_leave, wait});
        return;
    }
    wait_free(wait);
    refuse_for_memory(&x->problem);
    exchange_refuse(x, &x->problem);
}
