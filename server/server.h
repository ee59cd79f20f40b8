/* The HTTP server, as `gander serve` sees it. It uses the library through its public headers. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "base/text.h"
#include "gander/gander.h"

typedef struct Server Server;

typedef struct Names {
    const char *const *items;
    size_t count;
} Names;

typedef struct ModelSource {
    const char *location; /* What to load. Clients are never told. */
    const char *name;     /* What clients call it, unless it has aliases. */
    Names aliases;
} ModelSource;

/* The names under which a model is listed. */
static inline Names source_names(const ModelSource *source)
{
    return source->aliases.count ? source->aliases : (Names){&source->name, 1};
}

/* The server frees the model and the template, unless they are borrowed. */
typedef struct OpenedModel {
    gander_model *model;
    gander_template *chat_template; /* Or NULL... */
    const char *why_no_chat;        /* ...and then the reason, which is a constant. */
    bool is_borrowed;
} OpenedModel;

/* Any thread may call it, but only one at a time. */
typedef gander_status OpenModel(const void *user, const char *location, bool describe_only,
                                OpenedModel *out, gander_error *err);

/* What it points to must outlive the server. */
typedef struct ServerOptions {
    const char *host; /* Or NULL, for a server that takes only server_post(). */
    uint16_t port;
    Names api_keys; /* Each has its own cache, uploads and replies. With none, all may call. */
    Names origins, hosts; /* Allowed besides the server's own; "*" is any. */
    uint64_t max_body;    /* Or 0 for the default. */
    unsigned timeout;     /* The seconds for which a client may neither send nor read. */
    bool logs_only_failures;

    /* A lone model is loaded at once and answers to any name. Several are loaded on demand. */
    const ModelSource *models;
    size_t n_models;
    OpenModel *open_model;
    const void *user;
    bool shifts_context;
    size_t most_loaded;
    unsigned idle_seconds; /* After which a model is unloaded, or 0 for never. */

    /* For a request that does not say. What `sampling` leaves out follows the model. */
    gander_sampling sampling;
    gander_thinking thinking;
    const char *system; /* Or NULL. */
    size_t max_tokens;

    uint64_t state_memory; /* For uploaded states, in equal shares among the keys. */
    gander_scheduler_options scheduler;
} ServerOptions;

/* Opens the models, binds the port, and takes over SIGINT, SIGTERM and SIGHUP. Even after a
 * failure, the caller frees *out. */
gander_status server_create(const ServerOptions *options, Server **out, gander_error *err);
uint16_t server_port(const Server *server);
bool server_is_local(const Server *server); /* Whether only this machine can reach it. */

/* Serves until one of those signals, and then until the running replies are sent. A second signal
 * ends the process. */
void server_run(Server *server);

/* In place of server_run(), a program can make requests itself, from one thread. They must not ask
 * for a stream. */
typedef struct Exchange ServerCall;
typedef void Answered(void *user, int status, Text body);

bool server_takes_post(const char *path); /* Whether it is a route that takes JSON. */

/* Begins a request to such a route. It lasts until server_poll() has called `answered`, which it
 * does even after a cancellation. Without memory, this returns NULL. */
ServerCall *server_post(Server *server, const char *path, Text body, Answered *answered,
                        void *user);
void server_cancel(ServerCall *call);
void server_poll(Server *server, bool waits); /* It waits for a tenth of a second at most. */

/* Finishes writing the cache's folder. */
void server_free(Server *server);

#endif
