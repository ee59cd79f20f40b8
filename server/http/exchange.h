/* One HTTP request and its response. It lasts until that is written, or the client is gone. */
#ifndef SERVER_HTTP_EXCHANGE_H
#define SERVER_HTTP_EXCHANGE_H

#include "service.h"

#define JSON_TYPE "application/json"

/* Callbacks for code that will answer the exchange later, and must know what happens meanwhile. */
typedef struct Watcher {
    void (*on_silence)(void *user); /* Nothing was sent for some seconds. */
    void (*on_leave)(void *user);   /* The client left or stalled, and the exchange is no more. */
    void *user;
} Watcher;

typedef struct Exchange {
    Server *server;
    struct evhttp_request *request;
    Api api;
    Tenant *tenant; /* Once its key is checked. */
    Problem problem;
    /* These three last while the route's function runs. */
    const char *name; /* The end of the path, for a route that takes one. */
    Text body;
    Field json; /* The parsed body. Its errors become the problem. */

    Watcher watcher;
    struct evhttp_connection *connection;
    struct event *readable, *silence, *flush;
    struct evbuffer *unsent;
    bool is_streaming, is_writing;
} Exchange;

/* If memory is short, it answers the request itself and returns NULL. */
Exchange *exchange_open(Server *server, struct evhttp_request *request);

const char *exchange_header(const Exchange *x, const char *name);
void exchange_set_header(Exchange *x, const char *name, const char *value);

void exchange_watch(Exchange *x, Watcher watcher);

/* Sends server-sent events, after status 200 if they are the first. It empties `events`. */
void exchange_stream(Exchange *x, TextBuffer *events);

/* Each of these is the caller's last use of the exchange. */
void exchange_end_stream(Exchange *x);
void exchange_refuse(Exchange *x, const Problem *problem);
void exchange_send(Exchange *x, int status, const char *type, TextBuffer *body); /* Frees it. */

/* Sends the exchange's problem if it has one, and otherwise `json`. It frees `json`. */
void exchange_answer(Exchange *x, TextBuffer *json);

#endif
