/* The server's life: starting, draining and stopping. */
#include "service.h"

#include "base/program.h"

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

static gander_status create_tenants(Server *s, gander_error *err)
{
    size_t count = s->options.api_keys.count ? s->options.api_keys.count : 1;
    if (!(s->tenants = calloc(count, sizeof *s->tenants)))
        return FAIL(err, GANDER_ERROR_MEMORY, "out of memory for the API keys");
    gander_status status = GANDER_OK;
    for (; !status && s->n_tenants < count; s->n_tenants++)
        status = tenant_init(&s->tenants[s->n_tenants], &s->options, s->n_tenants, err);
    return status;
}

/* Cache files from before there were salts do not say whose they are. A lone key is taken to be
 * the one that made them, and among several, none gets them. */
static gander_status create_scheduler(Server *s, gander_error *err)
{
    gander_scheduler_options options = s->options.scheduler;
    CacheSalt heir = tenant_salt(s->tenants, text_of(""));
    options.inheriting_salt = s->n_tenants == 1 ? heir.text : NULL;
    return gander_scheduler_create(s->runner, &options, &s->scheduler, err);
}

gander_status server_create(const ServerOptions *options, Server **out, gander_error *err)
{
    Server *s = *out = calloc(1, sizeof *s);
    event_set_log_callback(ignore_log);
    if (!s || evthread_use_pthreads() || !(s->base = event_base_new()))
        return FAIL(err, GANDER_ERROR_MEMORY, "cannot make the server's event loop");
    s->options = *options;
    s->info = gander_model_describe(options->model);
    s->tokenizer = gander_model_tokenizer(options->model, NULL);
    s->started = (size_t)time(NULL);
    if (server_listen(s, err) || create_tenants(s, err) ||
        gander_runner_create(options->model, &s->runner, err) || create_scheduler(s, err))
        return err->status;
    if (!(s->engine = engine_start(s->scheduler, s->base)) || !catch_stop_signals(s))
        return FAIL(err, GANDER_ERROR_MEMORY, "cannot start the server's thread");
    return GANDER_OK;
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

void server_free(Server *server)
{
    if (!server)
        return;
    forget_signals(server);
    if (server->http)
        evhttp_free(server->http);
    engine_stop(server->engine);
    gander_scheduler_free(server->scheduler);
    for (size_t i = 0; i < server->n_tenants; i++)
        tenant_free(&server->tenants[i]);
    free(server->tenants);
    gander_runner_free(server->runner);
    if (server->base)
        event_base_free(server->base);
    libevent_global_shutdown();
    free(server);
}
