/* The server's life: starting, draining and stopping. */
#include "service.h"

#include "base/machine.h"
#include "base/program.h"
#include "http/exchange.h"
#include "http/intake.h"

#include <event2/event.h>
#include <event2/http.h>
#include <event2/thread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

static const int stop_signals[N_STOP_SIGNALS] = {SIGINT, SIGTERM, SIGHUP};

static void forget_signals(Server *server)
{
    for (size_t i = 0; i < N_STOP_SIGNALS; i++) {
        if (!server->signals[i])
            continue;
        event_free(server->signals[i]);
        server->signals[i] = NULL;
        signal(stop_signals[i], SIG_DFL);
    }
}

static void drain(evutil_socket_t signal_number, short what, void *user)
{
    (void)signal_number, (void)what;
    Server *server = user;
    forget_signals(server);
    server_drain(server);
}

static bool catch_stop_signals(Server *server)
{
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < N_STOP_SIGNALS; i++) {
        if (signal_is_ignored(stop_signals[i]))
            continue; /* nohup */
        server->signals[i] = evsignal_new(server->base, stop_signals[i], drain, server);
        if (!server->signals[i] || event_add(server->signals[i], NULL))
            return false;
    }
    return true;
}

/* Every failure is reported where it happens, in the program's own words. */
static void ignore_log(int severity, const char *message)
{
    (void)severity, (void)message;
}

enum { DEFAULT_BODY = 32 << 20 };

static gander_status create_tenants(Server *s, gander_error *err)
{
    size_t count = s->options.api_keys.count ? s->options.api_keys.count : 1;
    if (!(s->tenants = calloc(count, sizeof *s->tenants)))
        return FAIL(err, GANDER_ERROR_MEMORY, "out of memory for the API keys");
    for (; s->n_tenants < count; s->n_tenants++)
        tenant_init(&s->tenants[s->n_tenants], &s->options, s->n_tenants, &s->models);
    /* Cache files from before there were salts do not say whose they are. A lone key is taken to be
     * the one that made them, and among several, none gets them. */
    s->first_salt = tenant_salt(s->tenants, text_of(""));
    s->options.scheduler.inheriting_salt = count == 1 ? s->first_salt.text : NULL;
    return GANDER_OK;
}

static void forget_images(Server *s, const Model *model)
{
    for (size_t i = 0; i < s->n_tenants; i++)
        store_forget_images(&s->tenants[i].store, model);
    decoded_images_forget(&s->decoded, model);
}

/* By default, a body has room for any model's recurrent state. */
static void choose_max_body(Server *s)
{
    uint64_t largest = 0;
    mutex_lock(&s->models.lock);
    for (size_t i = 0; i < s->models.count; i++)
        largest = max_size(largest, s->models.items[i].listing.state_bytes);
    mutex_unlock(&s->models.lock);
    if (!s->options.max_body)
        s->options.max_body = DEFAULT_BODY + largest;
}

gander_status server_create(const ServerOptions *options, Server **out, gander_error *err)
{
    Server *s = *out = malloc(sizeof *s);
    if (!s)
        return FAIL_MEMORY(err);
    /* The default follows each model that is loaded. This stands in until the first. */
    uint64_t memory = options->scheduler.memory ? options->scheduler.memory : usable_memory() / 4;
    *s = (Server){*options, .budget = {MUTEX_INITIALIZER, CONDITION_INITIALIZER, memory},
                  .metrics = {.lock = MUTEX_INITIALIZER}, .decoding = MUTEX_INITIALIZER,
                  .started = (size_t)time(NULL)};
    decoded_images_init(&s->decoded, &s->budget);
    event_set_log_callback(ignore_log);
    if (evthread_use_pthreads() || !(s->base = event_base_new()))
        return FAIL(err, GANDER_ERROR_MEMORY, "cannot make the server's event loop");
    TRY(create_tenants(s, err));
    TRY(models_open(&s->models, s, forget_images, err));
    choose_max_body(s);
    if (!options->host)
        return GANDER_OK;
    TRY(server_listen(s, err));
    return catch_stop_signals(s) ? GANDER_OK : FAIL_MEMORY(err);
}

uint16_t server_port(const Server *server)
{
    return server->port;
}

bool server_is_local(const Server *server)
{
    return server->is_local;
}

void server_run(Server *server)
{
    event_base_dispatch(server->base);
}

void server_cancel(ServerCall *call)
{
    atomic_store(&call->has_left, true);
    bell_ring(&call->bell);
}

static void wake(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what, (void)user;
}

void server_poll(Server *server, bool waits)
{
    if (waits)
        event_base_once(server->base, -1, EV_TIMEOUT, wake, NULL, &(struct timeval){0, 100000});
    event_base_loop(server->base, waits ? EVLOOP_ONCE : EVLOOP_NONBLOCK);
}

void server_free(Server *server)
{
    if (!server)
        return;
    forget_signals(server);
    intake_close();
    if (server->http)
        evhttp_free(server->http);
    for (size_t i = 0; i < server->n_tenants; i++)
        tenant_free(&server->tenants[i]);
    decoded_images_forget(&server->decoded, NULL);
    models_close(&server->models);
    free(server->tenants);
    if (server->base)
        event_base_free(server->base);
    libevent_global_shutdown();
    free(server);
}
