/* The listening socket, and what libevent must be told about each connection. */
#include "routes.h"

#include "base/machine.h"
#include "base/program.h"
#include "intake.h"
#include "log.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdio.h>
#include <string.h>

enum { MAX_HEADERS = 64 << 10, MAX_UNSENT = 64 << 10, BACKLOG = 1024, LOGGING_SECONDS = 10 };

static bool holds_at(struct evbuffer *buffer, size_t offset, const char *text)
{
    char found[16];
    struct evbuffer_ptr at;
    size_t length = strlen(text);
    return evbuffer_ptr_set(buffer, &at, offset, EVBUFFER_PTR_SET) == 0 &&
           evbuffer_copyout_from(buffer, &at, found, length) == (ev_ssize_t)length &&
           caseless_starts_with(found, text);
}

/* libevent itself answers a body that is too large, with a page of HTML, and version 2.1 has no
 * hook for that. So the page is replaced as it enters the connection's output. */
static void replace_refusal(struct evbuffer *output, const struct evbuffer_cb_info *change,
                            void *user)
{
    static const char ending[] = "</html>\n";
    const Server *server = user;
    size_t length = evbuffer_get_length(output);
    if (!change->n_added || length < sizeof ending)
        return;
    evbuffer_unfreeze(output, true); /* Only the socket may otherwise read its front. */
    if (holds_at(output, 0, "HTTP/1.1 413 ") && holds_at(output, length - strlen(ending), ending)) {
        Problem problem = {0};
        TextBuffer body = {0};
        refuse(&problem, PROBLEM_TOO_LARGE,
               "the body is larger than %zu bytes; send less, or raise --max-body",
               (size_t)server->options.max_body);
        problem_write_for_all(&problem, &body);
        log_line("a request got 413, as its body is larger than --max-body");
        evbuffer_drain(output, length);
        evbuffer_add_printf(output,
                            "HTTP/1.1 413 Content Too Large\r\nContent-Type: application/json\r\n"
                            "Content-Length: %zu\r\nConnection: close\r\n\r\n%.*s",
                            body.length, SPAN(text_buffer_view(&body)));
        text_buffer_free(&body);
    }
    evbuffer_freeze(output, true);
}

static struct bufferevent *make_connection(struct event_base *base, void *server)
{
    struct bufferevent *connection = bufferevent_socket_new(base, -1, 0);
    if (connection) {
        evbuffer_add_cb(bufferevent_get_output(connection), replace_refusal, server);
        intake_watch(connection);
    }
    return connection;
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener)
{
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* With no descriptor left, accepting would fail again at once, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *user)
{
    (void)user;
    static double last_logged = -LOGGING_SECONDS;
    if (seconds_now() > last_logged + LOGGING_SECONDS) {
        log_line("cannot accept a connection: %s", strerror(errno));
        last_logged = seconds_now();
    }
    const struct timeval pause = {.tv_usec = 100000};
    if (!event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting,
                         listener, &pause))
        evconnlistener_disable(listener);
}

static gander_status bind_port(Server *server, struct evconnlistener **out, gander_error *err)
{
    const ServerOptions *o = &server->options;
    char port[8];
    snprintf(port, sizeof port, "%u", o->port);
    struct evutil_addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int code = evutil_getaddrinfo(o->host, port, &hints, &found);
    if (code)
        return FAIL(err, GANDER_ERROR_NETWORK, "cannot listen on %s: %s; check --host", o->host,
                    evutil_gai_strerror(code));
    unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE;
    for (const struct evutil_addrinfo *a = found; a && !*out && code != EADDRINUSE;
         a = a->ai_next) {
        *out = evconnlistener_new_bind(server->base, NULL, NULL, flags, BACKLOG, a->ai_addr,
                                       (int)a->ai_addrlen);
        code = errno;
    }
    evutil_freeaddrinfo(found);
    if (!*out)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "cannot listen on port %s of %s: %s; choose another --%s", port, o->host,
                    strerror(code), code == EADDRNOTAVAIL ? "host" : "port");
    return GANDER_OK;
}

gander_status server_listen(Server *server, gander_error *err)
{
    struct evconnlistener *listener = NULL;
    if (bind_port(server, &listener, err))
        return err->status;
    struct evhttp *http = server->http = evhttp_new(server->base);
    if (!http || !intake_open(server->base, &server->budget) ||
        !evhttp_bind_listener(http, listener)) {
        evconnlistener_free(listener);
        return FAIL_MEMORY(err);
    }
    evconnlistener_set_error_cb(listener, pause_accepting);

    /* Connections inherit these socket options. Each write is sent without delay, and a client that
     * stops reading is noticed before the kernel has queued megabytes for it. */
    int fd = evconnlistener_get_fd(listener);
    socket_send_promptly(fd, MAX_UNSENT);
    server->is_local = socket_address(fd, &server->port) == ADDRESS_LOOPBACK;

    evhttp_set_allowed_methods(http, UINT16_MAX);
    evhttp_set_default_content_type(http, NULL);
    evhttp_set_timeout(http, (int)server->options.timeout);
    evhttp_set_max_headers_size(http, MAX_HEADERS);
    evhttp_set_max_body_size(http, (ev_ssize_t)server->options.max_body);
    /* A client that is still sending would otherwise get a reset in place of the refusal. */
    evhttp_set_flags(http, EVHTTP_SERVER_LINGERING_CLOSE);
    evhttp_set_bevcb(http, make_connection, server);
    evhttp_set_gencb(http, route_request, server);
    return GANDER_OK;
}
