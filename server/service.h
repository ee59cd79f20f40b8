/* What the routes share.
 *
 * One thread runs the event loop, which only moves bytes and answers the routes that take no time.
 * Every other request gets a thread, which does its work from start to end and may wait. Each
 * loaded model has a thread that steps its scheduler. */
#ifndef SERVER_SERVICE_H
#define SERVER_SERVICE_H

#include "decoded_images.h"
#include "metrics.h"
#include "models.h"
#include "tenant.h"

enum { N_STOP_SIGNALS = 3 };

struct Server {
    /* These never change, or have locks of their own. */
    ServerOptions options;
    Models models;
    Budget budget;
    Tenant *tenants;
    size_t n_tenants;
    CacheSalt first_salt; /* The first tenant's own. */
    Metrics metrics;
    DecodedImages decoded;
    Mutex decoding; /* Held while an image is decoded. */
    atomic_size_t n_decoded;
    size_t started; /* In seconds since 1970. */
    atomic_bool is_draining;
    atomic_size_t n_flowing; /* The streams that are getting tokens. */

    /* These belong to the event loop. */
    struct event_base *base;
    struct evhttp *http;
    struct event *signals[N_STOP_SIGNALS];
    uint16_t port;
    bool is_local;
    size_t holds, n_threads;
};

/* Each exchange holds the server. After server_drain() it takes no new work, and it stops when the
 * last hold is released. */
void server_drain(Server *server);
void server_hold(Server *server);
void server_release(Server *server);

/* listener.c: makes `http` and binds it. */
gander_status server_listen(Server *server, gander_error *err);

#endif
