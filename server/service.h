/* What the routes share. All of it belongs to the thread of the event loop. */
#ifndef SERVER_SERVICE_H
#define SERVER_SERVICE_H

#include "engine.h"
#include "metrics.h"
#include "server.h"
#include "tenant.h"

enum { N_STOP_SIGNALS = 3 };

struct Server {
    ServerOptions options;
    const gander_model_info *info;
    const gander_tokenizer *tokenizer; /* Or NULL. */
    gander_runner *runner;
    gander_scheduler *scheduler;
    Engine *engine;
    Tenant *tenants;
    size_t n_tenants;
    Metrics metrics;

    struct event_base *base;
    struct evhttp *http;
    struct event *signals[N_STOP_SIGNALS];
    uint16_t port;
    bool is_local, is_draining;
    bool has_fingerprint; /* The model's fingerprint is known. See fingerprint.h. */
    size_t started;       /* In seconds since 1970. */
    size_t holds;
};

/* Each exchange and generation holds the server. After server_drain() it takes no new work, and it
 * stops when the last hold is released. */
void server_drain(Server *server);
void server_hold(Server *server);
void server_release(Server *server);

/* listener.c: makes `http` and binds it. */
gander_status server_listen(Server *server, gander_error *err);

#endif
