/* Who may use the server. Each check records a refusal in the exchange's problem. */
#ifndef SERVER_HTTP_GUARD_H
#define SERVER_HTTP_GUARD_H

#include "exchange.h"

/* Any web page can have a browser call this machine: under its own origin, or under a name that it
 * points here. An allowed origin gets the headers that let it read the response. */
void guard_host(Exchange *x);
void guard_origin(Exchange *x);

void guard_key(Exchange *x); /* It sets the exchange's tenant. */

/* Answers a browser that asks what an allowed origin may send. */
void answer_preflight(Exchange *x);

#endif
