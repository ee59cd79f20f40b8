/* Every top-level field that clients are known to send, and which routes obey it. */
#ifndef SERVER_APIS_FIELDS_H
#define SERVER_APIS_FIELDS_H

#include "http/exchange.h"

typedef enum Routes {
    ON_CHAT = 1 << 0,
    ON_COMPLETIONS = 1 << 1,
    ON_RESPONSES = 1 << 2,
    ON_MESSAGES = 1 << 3,
} Routes;

/* Refuses a field that would change the reply, but that `route` does not obey. It logs the name of
 * an unknown field, and the type of a tool that is left out, the first time that it comes. */
void fields_check(Exchange *x, Routes route);

/* For a route that shares few fields with those above. `known` ends with NULL. */
void fields_log_unknown(Exchange *x, const char *const *known);

#endif
