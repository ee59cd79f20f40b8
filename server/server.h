/* The HTTP server, as `gander serve` sees it. It uses the library through its public headers. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "gander/gander.h"

typedef struct Server Server;

typedef struct Names {
    const char *const *items;
    size_t count;
} Names;

/* What it points to must outlive the server. No number may be zero, but for the port. */
typedef struct ServerOptions {
    const char *host;
    uint16_t port;
    Names api_keys; /* Each has its own cache, uploads and replies. With none, all may call. */
    Names origins, hosts; /* Allowed besides the server's own; "*" is any. */
    uint64_t max_body;
    unsigned timeout; /* The seconds for which a client may neither send nor read. */

    const char *model_name;
    const gander_model *model;
    const gander_template *chat_template; /* Or NULL... */
    const char *why_no_chat;              /* ...and then the reason. */
    gander_thinking thinking;
    size_t max_tokens;     /* For a request that sets no limit. */
    uint64_t state_memory; /* For uploaded states, in equal shares among the keys. */
    gander_scheduler_options scheduler;
} ServerOptions;

/* Binds the port, and takes over SIGINT, SIGTERM and SIGHUP. Even after a failure, the caller frees
 * *out. */
gander_status server_create(const ServerOptions *options, Server **out, gander_error *err);
uint16_t server_port(const Server *server);
bool server_is_local(const Server *server); /* Whether only this machine can reach it. */

/* Serves until one of those signals, and then until the running replies are sent. A second signal
 * ends the process. */
void server_run(Server *server);

/* Finishes writing the cache's folder. */
void server_free(Server *server);

#endif
