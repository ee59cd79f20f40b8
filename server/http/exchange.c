#include "exchange.h"

#include "base/program.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <stdlib.h>

enum { LONGEST_SILENCE_MS = 10000 };

static evutil_socket_t socket_of(const Exchange *x)
{
    return bufferevent_getfd(evhttp_connection_get_bufferevent(x->connection));
}

static void exchange_free(Exchange *x)
{
    if (x->readable)
        event_free(x->readable);
    if (x->silence)
        event_free(x->silence);
    if (x->flush)
        event_free(x->flush);
    if (x->unsent)
        evbuffer_free(x->unsent);
    server_release(x->server);
    free(x);
}

static void on_written(struct evhttp_request *request, void *user)
{
    (void)request;
    Exchange *x = user;
    evhttp_connection_set_closecb(x->connection, NULL, NULL);
    exchange_free(x);
}

static void on_closed(struct evhttp_connection *connection, void *user)
{
    (void)connection;
    Exchange *x = user;
    if (x->watcher.on_leave) {
        x->server->metrics.abandoned++;
        x->watcher.on_leave(x->watcher.user);
    }
    /* A connection that fails disowns a request that is not yet answered in full. */
    if (!evhttp_request_get_connection(x->request))
        evhttp_request_free(x->request);
    exchange_free(x);
}

/* libevent does not look at a socket while its request waits for an answer. */
static bool close_if_client_left(Exchange *x)
{
    bool has_left = socket_peer_has_left(socket_of(x));
    if (has_left)
        evhttp_connection_free(x->connection);
    return has_left;
}

static void on_readable(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    close_if_client_left(user); /* If it sent its next request instead, on_silence() looks again. */
}

static void on_silence(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    Exchange *x = user;
    if (!close_if_client_left(x))
        x->watcher.on_silence(x->watcher.user);
}

/* libevent turns reading on whenever it writes. It would then buffer all that the client sends, and
 * time out a client that only listens. It turns reading on again for the next request. */
static void stop_reading(Exchange *x)
{
    bufferevent_disable(evhttp_connection_get_bufferevent(x->connection), EV_READ);
}

/* One chunk is under way at a time, since each new one restarts libevent's timeout. */
static void write_next_chunk(struct evhttp_connection *connection, void *user)
{
    (void)connection;
    Exchange *x = user;
    x->is_writing = evbuffer_get_length(x->unsent) > 0;
    if (x->is_writing)
        evhttp_send_reply_chunk_with_cb(x->request, x->unsent, write_next_chunk, x);
    stop_reading(x);
}

static void on_flush(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    write_next_chunk(NULL, user);
}

Exchange *exchange_open(Server *server, struct evhttp_request *request)
{
    Exchange *x = calloc(1, sizeof *x);
    if (x) {
        server_hold(server);
        x->server = server;
        x->request = request;
        x->connection = evhttp_request_get_connection(request);
        x->readable = event_new(server->base, socket_of(x), EV_READ, on_readable, x);
        x->silence = event_new(server->base, -1, EV_PERSIST, on_silence, x);
        x->flush = event_new(server->base, -1, 0, on_flush, x);
        x->unsent = evbuffer_new();
        if (x->readable && x->silence && x->flush && x->unsent) {
            evhttp_request_set_on_complete_cb(request, on_written, x);
            evhttp_connection_set_closecb(x->connection, on_closed, x);
            return x;
        }
        exchange_free(x);
    }
    evhttp_send_error(request, HTTP_INTERNAL, NULL);
    return NULL;
}

const char *exchange_header(const Exchange *x, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(x->request), name);
}

void exchange_set_header(Exchange *x, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(x->request), name, value);
}

static void restart_silence(Exchange *x)
{
    long ms = (long)x->server->options.timeout * 1000 / 4;
    ms = ms < LONGEST_SILENCE_MS ? ms : LONGEST_SILENCE_MS;
    event_add(x->silence, &(struct timeval){ms / 1000, ms % 1000 * 1000});
}

void exchange_watch(Exchange *x, Watcher watcher)
{
    x->watcher = watcher;
    event_add(x->readable, NULL);
    restart_silence(x);
}

static void stop_watching(Exchange *x)
{
    x->watcher = (Watcher){0};
    event_del(x->readable);
    event_del(x->silence);
    event_del(x->flush);
}

static void begin_response(Exchange *x, int status, const char *type)
{
    x->server->metrics.responses[status]++;
    if (type)
        exchange_set_header(x, "Content-Type", type);
    exchange_set_header(x, "X-Content-Type-Options", "nosniff");
    exchange_set_header(x, "Cache-Control", "no-store");
    if (x->server->is_draining)
        exchange_set_header(x, "Connection", "close");
}

void exchange_stream(Exchange *x, TextBuffer *events)
{
    if (!x->is_streaming) {
        x->is_streaming = true;
        begin_response(x, HTTP_OK, "text/event-stream");
        exchange_set_header(x, "X-Accel-Buffering", "no"); /* For nginx. */
        evhttp_send_reply_start(x->request, HTTP_OK, NULL);
    }
    if (events->failed || evbuffer_add(x->unsent, text_buffer_view(events).bytes, events->length))
        socket_shut_down(socket_of(x)); /* A stream with a hole must not seem whole. */
    events->length = 0;
    restart_silence(x);
    if (!x->is_writing) /* The write is deferred, so that events that come together share it. */
        event_active(x->flush, 0, 0);
}

void exchange_end_stream(Exchange *x)
{
    stop_watching(x);
    evhttp_send_reply_chunk(x->request, x->unsent);
    struct bufferevent *socket = evhttp_connection_get_bufferevent(x->connection);
    bool has_backlog = evbuffer_get_length(bufferevent_get_output(socket)) > 0;
    evhttp_send_reply_end(x->request); /* With no backlog, this may free the exchange. */
    if (has_backlog)
        stop_reading(x);
}

static void free_body(const void *bytes, size_t length, void *user)
{
    (void)length, (void)user;
    free((void *)bytes);
}

void exchange_send(Exchange *x, int status, const char *type, TextBuffer *body)
{
    stop_watching(x);
    bool is_wanted = body->length && evhttp_request_get_command(x->request) != EVHTTP_REQ_HEAD;
    if (body->failed || (is_wanted && evbuffer_add_reference(x->unsent, body->bytes, body->length,
                                                             free_body, NULL)))
        status = HTTP_INTERNAL;
    else if (is_wanted)
        *body = (TextBuffer){0};
    text_buffer_free(body);
    begin_response(x, status, type);
    evhttp_send_reply(x->request, status, NULL, x->unsent);
    stop_reading(x);
}

void exchange_refuse(Exchange *x, const Problem *problem)
{
    TextBuffer body = {0};
    problem_write(problem, x->api, &body);
    if (problem_kind(problem) == PROBLEM_BUSY)
        exchange_set_header(x, "Retry-After", "1");
    if (problem_kind(problem) == PROBLEM_KEY)
        exchange_set_header(x, "WWW-Authenticate", "Bearer");
    exchange_send(x, problem_status(problem, x->api), JSON_TYPE, &body);
}

void exchange_answer(Exchange *x, TextBuffer *json)
{
    if (json->failed)
        refuse_for_memory(&x->problem);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        exchange_send(x, HTTP_OK, JSON_TYPE, json);
    text_buffer_free(json);
}
