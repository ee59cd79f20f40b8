#include "exchange.h"

#include "base/machine.h"
#include "base/program.h"
#include "intake.h"
#include "log.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LONGEST_SILENCE = 10,
    STACK_BYTES = 4 << 20,
    SPARE_THREADS = 64,     /* Beyond those whose requests fit in the queue. */
    LARGE_CHARGE = 1 << 20, /* Smaller ones are not worth telling the schedulers of at once. */
};

/* What the route's function has sent. */
typedef struct Outbox {
    int status; /* Or 0 before it has. */
    const char *type;
    bool is_stream, has_ended, has_hole;
    bool has_returned;
} Outbox;

struct Link {
    Mutex lock; /* For these three. */
    Outbox outbox;
    struct evbuffer *unsent;
    size_t n_writing; /* The bytes that libevent has taken from there, and not yet written. */

    struct evbuffer *input;
    uint64_t counted_input; /* In the budget's bodies. */
    char *path, *query;
    char client[48];
    const char *method;
    bool wants_body;
    double start;
    Handler *handler;
    Answered *answered; /* In place of a connection. */
    void *user;
    struct event *flush; /* The one event that other threads activate. */

    /* The rest belongs to the event loop. */
    struct evhttp_request *request;
    struct evhttp_connection *connection; /* NULL once the response is written, or cannot be. */
    struct event *readable, *patrol;
    struct evbuffer *chunk;
    Thread thread;
    bool has_thread, has_begun, has_ended;
};

/* A request that holds a model waits only briefly. The room may belong to one that waits for that
 * model to be unloaded, or to a client that has stalled. A running reply does not wait at all. */
static bool set_charge(Exchange *x, ChargeKind kind, uint64_t bytes)
{
    enum { BRIEF_SECONDS = 3 };
    double seconds = kind == CHARGE_REPLY                ? 0
                     : kind == CHARGE_INPUT && !x->model ? INFINITY
                                                         : BRIEF_SECONDS;
    return budget_charge(&x->server->budget, &x->charges, kind, bytes, seconds, &x->has_left);
}

static void drop_output_charges(Exchange *x)
{
    set_charge(x, CHARGE_REPLY, 0);
    set_charge(x, CHARGE_DOWNLOAD, 0);
}

/* ---- The end of an exchange ---- */

static void log_exchange(const Exchange *x)
{
    const Link *l = x->link;
    bool has_left = atomic_load(&x->has_left);
    if (x->server->options.logs_only_failures && !has_left && !has_problem(&x->problem))
        return;
    char status[8] = "-", cause[sizeof x->problem.error.message + 64] = "";
    if (l->has_begun)
        snprintf(status, sizeof status, "%d", l->outbox.status);
    if (has_left)
        snprintf(cause, sizeof cause, " client_left");
    else if (has_problem(&x->problem))
        problem_summarize(&x->problem, cause, sizeof cause);
    log_line("%s %s %s %s %.3fs%s%s%s%s", l->client, l->method, x->logged_path, status,
             seconds_now() - l->start, x->model ? " model=" : "", x->model ? x->model->name : "",
             x->logged_details, cause);
}

static void exchange_free(Exchange *x)
{
    Link *l = x->link;
    struct event *events[] = {l->readable, l->patrol, l->flush};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    struct evbuffer *buffers[] = {l->input, l->unsent, l->chunk};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        if (buffers[i])
            evbuffer_free(buffers[i]);
    drop_output_charges(x);
    budget_count_bodies(&x->server->budget, -(int64_t)l->counted_input);
    server_release(x->server);
    free(l->path);
    free(l->query);
    free(l);
    free(x);
}

static void stop_watching(Link *l)
{
    event_del(l->readable);
    event_del(l->patrol);
}

/* libevent may be in the middle of a call of ours, so freeing is left to the next flush. */
static void lose_connection(Link *l)
{
    stop_watching(l);
    l->connection = NULL;
    event_active(l->flush, 0, 0);
}

static void on_written(struct evhttp_request *request, void *user)
{
    (void)request;
    Link *l = ((Exchange *)user)->link;
    evhttp_connection_set_closecb(l->connection, NULL, NULL);
    lose_connection(l);
}

static void on_closed(struct evhttp_connection *connection, void *user)
{
    (void)connection;
    Exchange *x = user;
    Link *l = x->link;
    x->server->metrics.abandoned += !l->has_ended;
    atomic_store(&x->has_left, true);
    bell_ring(&x->bell);
    /* A connection that fails disowns a request that is not yet answered in full. */
    if (!evhttp_request_get_connection(l->request))
        evhttp_request_free(l->request);
    lose_connection(l);
}

/* ---- The connection ---- */

static evutil_socket_t socket_of(const Link *l)
{
    return bufferevent_getfd(evhttp_connection_get_bufferevent(l->connection));
}

/* libevent does not look at a socket while its request waits for an answer. If the client has sent
 * its next request instead of leaving, the socket stays readable, and only the patrol looks again.
 */
static void close_if_client_left(evutil_socket_t fd, short what, void *link)
{
    (void)fd, (void)what;
    Link *l = link;
    if (socket_peer_has_left(socket_of(l)))
        evhttp_connection_free(l->connection);
}

/* libevent turns reading on whenever it writes. It would then buffer all that the client sends, and
 * time out a client that only listens. It turns reading on again for the next request. */
static void stop_reading(const Link *l)
{
    if (l->connection)
        bufferevent_disable(evhttp_connection_get_bufferevent(l->connection), EV_READ);
}

static void begin_response(Exchange *x, Outbox sent)
{
    enum { UNAUTHORIZED = 401, ANTHROPIC_OVERLOADED = 529 };
    x->link->has_begun = true;
    x->server->metrics.responses[sent.status]++;
    if (sent.type)
        exchange_set_header(x, "Content-Type", sent.type);
    exchange_set_header(x, "X-Content-Type-Options", "nosniff");
    exchange_set_header(x, "Cache-Control", "no-store");
    if (atomic_load(&x->server->is_draining))
        exchange_set_header(x, "Connection", "close");
    if (sent.status == HTTP_SERVUNAVAIL || sent.status == ANTHROPIC_OVERLOADED)
        exchange_set_header(x, "Retry-After", "1");
    if (sent.status == UNAUTHORIZED)
        exchange_set_header(x, "WWW-Authenticate", "Bearer");
    if (sent.is_stream) {
        exchange_set_header(x, "X-Accel-Buffering", "no"); /* For nginx. */
        evhttp_send_reply_start(x->link->request, HTTP_OK, NULL);
    }
}

static void on_chunk_written(struct evhttp_connection *connection, void *user)
{
    (void)connection;
    Exchange *x = user;
    Link *l = x->link;
    mutex_lock(&l->lock);
    size_t n_unsent = evbuffer_get_length(l->unsent);
    bool was_full = l->n_writing + n_unsent >= FULL_BACKLOG;
    l->n_writing = 0;
    mutex_unlock(&l->lock);
    stop_reading(l);
    if (was_full)
        bell_ring(&x->bell);
    if (n_unsent)
        event_active(l->flush, 0, 0);
}

static void write_response(Exchange *x, Outbox sent)
{
    Link *l = x->link;
    if (!l->has_begun)
        begin_response(x, sent);
    if (sent.has_hole) /* Such a stream must not seem whole. */
        socket_shut_down(socket_of(l));
    l->has_ended = sent.has_ended;
    if (sent.has_ended)
        stop_watching(l);
    if (!sent.is_stream) {
        evhttp_send_reply(l->request, sent.status, NULL, l->chunk);
    } else if (sent.has_ended) {
        evhttp_send_reply_chunk(l->request, l->chunk);
        evhttp_send_reply_end(l->request);
    } else if (evbuffer_get_length(l->chunk)) {
        evhttp_send_reply_chunk_with_cb(l->request, l->chunk, on_chunk_written, x);
    }
    stop_reading(l);
}

static void hand_over(const Link *l, int status)
{
    size_t length = evbuffer_get_length(l->chunk);
    const char *bytes = (const char *)evbuffer_pullup(l->chunk, -1);
    l->answered(l->user, bytes ? status : HTTP_INTERNAL,
                bytes ? (Text){bytes, length} : text_of(""));
}

static void on_flush(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    Exchange *x = user;
    Link *l = x->link;
    mutex_lock(&l->lock);
    Outbox sent = l->outbox;
    /* One chunk is under way at a time, since each new one restarts libevent's timeout. */
    if (!l->n_writing || sent.has_ended) {
        l->n_writing += evbuffer_get_length(l->unsent);
        evbuffer_add_buffer(l->chunk, l->unsent);
    }
    mutex_unlock(&l->lock);
    if (sent.has_returned && l->has_thread) {
        thread_join(l->thread);
        l->has_thread = false;
        x->server->n_threads--;
    }
    if (l->connection && sent.status && !l->has_ended)
        write_response(x, sent);
    if (!l->connection && sent.has_returned) {
        if (l->answered)
            hand_over(l, sent.status);
        else
            log_exchange(x);
        exchange_free(x);
    }
}

static const char *method_name(enum evhttp_cmd_type method)
{
    return method == EVHTTP_REQ_GET       ? "GET"
           : method == EVHTTP_REQ_POST    ? "POST"
           : method == EVHTTP_REQ_HEAD    ? "HEAD"
           : method == EVHTTP_REQ_DELETE  ? "DELETE"
           : method == EVHTTP_REQ_OPTIONS ? "OPTIONS"
                                          : "OTHER";
}

static Exchange *exchange_create(Server *server)
{
    Exchange *x = malloc(sizeof *x);
    Link *l = malloc(sizeof *l);
    if (!x || !l) {
        free(x);
        free(l);
        return NULL;
    }
    server_hold(server);
    *l = (Link){MUTEX_INITIALIZER, .start = seconds_now()};
    *x = (Exchange){server, .logged_path = "(unknown)", .bell = BELL_INITIALIZER, .link = l};
    return x;
}

static bool create_buffers(Exchange *x)
{
    Link *l = x->link;
    l->flush = event_new(x->server->base, -1, 0, on_flush, x);
    l->input = evbuffer_new();
    l->unsent = evbuffer_new();
    l->chunk = evbuffer_new();
    return l->flush && l->input && l->unsent && l->chunk;
}

/* The request is freed as soon as its client leaves, so this takes all that a route may read. */
static bool take_request(Exchange *x, struct evhttp_request *request)
{
    Link *l = x->link;
    struct event_base *base = x->server->base;
    l->request = request;
    l->connection = evhttp_request_get_connection(request);
    l->counted_input = intake_finish(evhttp_connection_get_bufferevent(l->connection));
    l->method = method_name(evhttp_request_get_command(request));
    l->wants_body = evhttp_request_get_command(request) != EVHTTP_REQ_HEAD;
    char *address;
    evhttp_connection_get_peer(l->connection, &address, &(ev_uint16_t){0});
    snprintf(l->client, sizeof l->client, "%s", address);
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request);
    const char *path = evhttp_uri_get_path(uri), *query = evhttp_uri_get_query(uri);
    x->path = l->path = strdup(path ? path : "");
    x->query = l->query = query ? strdup(query) : NULL;
    l->readable = event_new(base, socket_of(l), EV_READ, close_if_client_left, l);
    l->patrol = event_new(base, -1, EV_PERSIST, close_if_client_left, l);
    return l->path && (l->query || !query) && l->readable && l->patrol && create_buffers(x) &&
           evbuffer_add_buffer(l->input, evhttp_request_get_input_buffer(request)) == 0;
}

Exchange *exchange_open(Server *server, struct evhttp_request *request)
{
    Exchange *x = exchange_create(server);
    if (x && take_request(x, request)) {
        evhttp_request_set_on_complete_cb(request, on_written, x);
        evhttp_connection_set_closecb(x->link->connection, on_closed, x);
        return x;
    }
    if (x)
        exchange_free(x);
    log_line("a request was refused, as the server is out of memory");
    evhttp_send_error(request, HTTP_INTERNAL, NULL);
    return NULL;
}

Exchange *exchange_open_direct(Server *server, Text body, Answered *answered, void *user)
{
    Exchange *x = exchange_create(server);
    if (!x)
        return NULL;
    Link *l = x->link;
    l->answered = answered;
    l->user = user;
    l->wants_body = true;
    if (create_buffers(x) && evbuffer_add(l->input, body.bytes, body.length) == 0)
        return x;
    exchange_free(x);
    return NULL;
}

const char *exchange_header(const Exchange *x, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(x->link->request), name);
}

const char *query_value(Exchange *x, Arena *arena, const char *key)
{
    struct evkeyvalq all;
    if (!x->query)
        return NULL;
    if (evhttp_parse_query_str(x->query, &all)) {
        refuse(&x->problem, PROBLEM_INVALID, "the query must have the form ?key=value&key=value");
        return NULL;
    }
    const char *value = evhttp_find_header(&all, key);
    if (value && !(value = arena_string(arena, value, strlen(value))))
        refuse_for_memory(&x->problem);
    evhttp_clear_headers(&all);
    return value;
}

void exchange_set_header(Exchange *x, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(x->link->request), name, value);
}

double exchange_silence_seconds(const Exchange *x)
{
    double quarter = x->server->options.timeout / 4.0;
    return quarter < LONGEST_SILENCE ? quarter : LONGEST_SILENCE;
}

/* ---- The route's function ---- */

static void *handle(void *user)
{
    Exchange *x = user;
    Link *l = x->link;
    l->handler(x);
    if (x->model)
        models_release(&x->server->models, x->model);
    exchange_drop_body(x);
    if (x->charges.bytes[CHARGE_INPUT] >= LARGE_CHARGE)
        return_free_memory();
    set_charge(x, CHARGE_INPUT, 0);
    mutex_lock(&l->lock);
    l->outbox.has_returned = true;
    mutex_unlock(&l->lock);
    event_active(l->flush, 0, 0);
    return NULL;
}

static void refuse_for_threads(Exchange *x)
{
    refuse(&x->problem, PROBLEM_BUSY, "the queue is full, with %zu requests; try again later",
           x->server->n_threads);
    exchange_refuse(x, &x->problem);
}

void exchange_run(Exchange *x, Handler *handler, bool has_own_thread)
{
    Link *l = x->link;
    Server *server = x->server;
    const gander_scheduler_options *o = &server->options.scheduler;
    l->handler = handler;
    if (has_own_thread && server->n_threads < o->max_running + o->max_waiting + SPARE_THREADS)
        l->has_thread = thread_start_with_stack(&l->thread, handle, x, STACK_BYTES);
    if (!l->has_thread) {
        l->handler = has_own_thread ? refuse_for_threads : handler;
        handle(x);
        return;
    }
    server->n_threads++;
    if (!l->connection)
        return;
    long ms = (long)(1000 * exchange_silence_seconds(x));
    event_add(l->readable, NULL);
    event_add(l->patrol, &(struct timeval){ms / 1000, ms % 1000 * 1000});
}

bool exchange_read_body(Exchange *x)
{
    size_t length = evbuffer_get_length(x->link->input);
    x->body = (Text){length ? (const char *)evbuffer_pullup(x->link->input, -1) : "", length};
    if (!x->body.bytes)
        refuse_for_memory(&x->problem);
    return x->body.bytes;
}

void exchange_drop_body(Exchange *x)
{
    x->body = (Text){""};
    evbuffer_drain(x->link->input, evbuffer_get_length(x->link->input));
    budget_count_bodies(&x->server->budget, -(int64_t)x->link->counted_input);
    x->link->counted_input = 0;
}

bool exchange_use_model(Exchange *x, Model *model)
{
    if (model && !has_problem(&x->problem) &&
        models_acquire(&x->server->models, model, &x->has_left, &x->problem))
        x->model = model;
    return x->model;
}

bool exchange_charge(Exchange *x, ChargeKind kind, uint64_t bytes, Problem *p)
{
    uint64_t before = charges_sum(&x->charges);
    uint64_t most = budget_largest_charge(&x->server->budget, kind);
    if (bytes > most && kind == CHARGE_INPUT)
        refuse(p, PROBLEM_TOO_LARGE,
               "the request would take more than %zu bytes of memory; send less, or raise --memory",
               (size_t)most);
    else if (bytes > most)
        refuse(p, PROBLEM_TOO_LARGE,
               "the response would take more than %zu bytes of memory; ask for fewer tokens, "
               "choices or log-probabilities, or raise --memory",
               (size_t)most);
    if (bytes > most)
        return false;
    if (!set_charge(x, kind, bytes)) {
        refuse(p, PROBLEM_BUSY, "other requests fill the server's memory; try again later");
        return false;
    }
    if (charges_sum(&x->charges) / LARGE_CHARGE > before / LARGE_CHARGE)
        models_divide_budget(&x->server->models);
    return true;
}

void exchange_stream(Exchange *x, TextBuffer *events)
{
    Link *l = x->link;
    x->is_streaming = true;
    mutex_lock(&l->lock);
    l->outbox.status = HTTP_OK;
    l->outbox.type = "text/event-stream";
    l->outbox.is_stream = true;
    l->outbox.has_hole |=
        events->failed || evbuffer_add(l->unsent, text_buffer_view(events).bytes, events->length);
    mutex_unlock(&l->lock);
    events->length = 0;
    event_active(l->flush, 0, 0);
}

size_t exchange_backlog(Exchange *x)
{
    Link *l = x->link;
    mutex_lock(&l->lock);
    size_t backlog = l->n_writing + evbuffer_get_length(l->unsent);
    mutex_unlock(&l->lock);
    return backlog;
}

void exchange_end_stream(Exchange *x)
{
    Link *l = x->link;
    mutex_lock(&l->lock);
    l->outbox.has_ended = true;
    mutex_unlock(&l->lock);
    event_active(l->flush, 0, 0);
}

static void free_body(const void *bytes, size_t length, void *user)
{
    (void)length, (void)user;
    free((void *)bytes);
}

void exchange_send(Exchange *x, int status, const char *type, TextBuffer *body)
{
    Link *l = x->link;
    bool is_wanted = body->length && l->wants_body;
    mutex_lock(&l->lock);
    if (body->failed || (is_wanted && evbuffer_add_reference(l->unsent, body->bytes, body->length,
                                                             free_body, NULL)))
        status = HTTP_INTERNAL;
    else if (is_wanted)
        *body = (TextBuffer){0};
    l->outbox = (Outbox){status, type, .has_ended = true};
    mutex_unlock(&l->lock);
    text_buffer_free(body);
    event_active(l->flush, 0, 0);
}

void exchange_refuse(Exchange *x, const Problem *problem)
{
    TextBuffer body = {0};
    problem_write(problem, x->api, &body);
    if (problem != &x->problem)
        x->problem = *problem; /* For the log. */
    drop_output_charges(x);
    exchange_send(x, problem_status(problem, x->api), JSON_TYPE, &body);
}

void exchange_answer(Exchange *x, TextBuffer *json)
{
    if (json->failed)
        refuse_for_memory(&x->problem);
    if (!has_problem(&x->problem) && json->length > x->charges.bytes[CHARGE_REPLY])
        exchange_charge(x, CHARGE_DOWNLOAD, json->length, &x->problem);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        exchange_send(x, HTTP_OK, JSON_TYPE, json);
    text_buffer_free(json);
}
