/* Requests about one repository: tried again where that may help, and explained where not. */
#ifndef HUB_CLIENT_H
#define HUB_CLIENT_H

#include "hub/http.h"
#include "hub/name.h"

typedef struct Client {
    const HubName *name;
    const gander_progress *progress;
    HubSettings settings;
    Http *http;
    bool hurried;    /* Try once, and briefly: there is a cached model, or little hope. */
    bool anonymous;  /* The hub has refused the token, and answers without it. */
    bool gave_up;    /* The last request was refused, or got no reply. */
    bool unanswered; /* The last request failed in a way that asking differently may get around. */
} Client;

/* Sends nothing yet. `client` must not move until it is closed. */
gander_status client_open(Client *client, const HubName *name, const gander_progress *progress,
                          gander_error *err);
void client_close(Client *client);

/* Succeeds once the whole body has arrived. */
gander_status client_send(Client *client, Request request, Reply *reply, gander_error *err);

/* The address of a question about a revision, and that of a file's content in a revision. */
gander_status client_api_url(const Client *client, const char *question, const char *revision,
                             const char *query, Path out, gander_error *err);
gander_status client_file_url(const Client *client, const char *revision, const char *path,
                              Path out, gander_error *err);

#endif
