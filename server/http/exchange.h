/* One HTTP request and its response. It lasts until its route's function has returned, and the
 * response is written or the client is gone.
 *
 * That function usually runs on a thread of its own, and never touches the connection. What it
 * sends waits in the exchange until the event loop takes it. */
#ifndef SERVER_HTTP_EXCHANGE_H
#define SERVER_HTTP_EXCHANGE_H

#include "service.h"

#define JSON_TYPE "application/json"

struct evhttp_request;
typedef struct Exchange Exchange;
typedef struct Link Link; /* The side of the connection, which is exchange.c's own. */
typedef void Handler(Exchange *x);

struct Exchange {
    Server *server;
    Api api;
    Tenant *tenant; /* Once its key is checked. */
    Model *model;   /* Once exchange_use_model() has succeeded. */
    Problem problem;
    const char *path, *query; /* The second may be NULL. */
    const struct Route *route;
    const char *name; /* The end of the path, for a route that takes one. */
    Text body;
    Field json; /* The parsed body. Its errors become the problem. */

    const char *logged_path; /* The route's, since a client could put anything in its own. */
    char logged_details[160];

    atomic_bool has_left; /* The client has left or stalled. What is sent now is dropped. */
    Bell bell;            /* It rings for that, and when a full backlog has been written. */
    bool is_streaming;
    Charges charges; /* See exchange_charge(). */
    Link *link;
};

/* ---- On the event loop ---- */

/* If memory is short, it answers the request itself and returns NULL. */
Exchange *exchange_open(Server *server, struct evhttp_request *request);

/* For server_post(): an exchange with no connection and no headers, or NULL without memory. */
Exchange *exchange_open_direct(Server *server, Text body, Answered *answered, void *user);

/* These two are for the time before exchange_run() returns or starts its thread. */
const char *exchange_header(const Exchange *x, const char *name);
void exchange_set_header(Exchange *x, const char *name, const char *value);

/* Calls `handler`, which must answer, either at once or on a new thread. */
void exchange_run(Exchange *x, Handler *handler, bool has_own_thread);

/* ---- In a route's function ---- */

/* The value of a parameter in the query, which lasts as long as `arena`; or NULL. */
const char *query_value(Exchange *x, Arena *arena, const char *key);

bool exchange_read_body(Exchange *x); /* Sets `body`, or else the problem. */
void exchange_drop_body(Exchange *x);

/* Waits until the model is loaded, and keeps it so while the route's function runs. Otherwise it
 * sets the problem. NULL is for a name that was not found. */
bool exchange_use_model(Exchange *x, Model *model);

/* Says how much memory the request's input or output now takes, or else sets `p`. The input is
 * charged while the route's function runs, and the output until it is written. */
bool exchange_charge(Exchange *x, ChargeKind kind, uint64_t bytes, Problem *p);

/* What to charge for JSON: its parsed form, and the copies of its text on the way to tokens. */
static inline uint64_t parsed_bytes(Text json, JsonCounts counts)
{
    enum { COPIES = 12, VALUE_BYTES = 100, CONTAINER_BYTES = 800 };
    return COPIES * json.length + VALUE_BYTES * counts.values +
           CONTAINER_BYTES * (counts.objects + counts.lists);
}

/* Sends server-sent events, after status 200 if they are the first. It empties `events`. */
void exchange_stream(Exchange *x, TextBuffer *events);

/* The bytes of a stream that the client has yet to take. A writer that finds this many should wait
 * for the bell. */
enum { FULL_BACKLOG = 128 << 10 };
size_t exchange_backlog(Exchange *x);

/* The longest that a stream should send nothing. */
double exchange_silence_seconds(const Exchange *x);

/* Each of these ends the response. */
void exchange_end_stream(Exchange *x);
void exchange_refuse(Exchange *x, const Problem *problem);
void exchange_send(Exchange *x, int status, const char *type, TextBuffer *body); /* Frees it. */

/* Sends the exchange's problem if it has one, and otherwise `json`. It frees `json`. */
void exchange_answer(Exchange *x, TextBuffer *json);

#endif
