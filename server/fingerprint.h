/* State files name their model's fingerprint, and taking that may read every weight. So the first
 * requests that need it wait for another thread to take it, while the event loop goes on. */
#ifndef SERVER_FINGERPRINT_H
#define SERVER_FINGERPRINT_H

#include "http/exchange.h"

/* Calls `resume` once the fingerprint is taken, unless the client has left by then. */
void await_fingerprint(Exchange *x, void (*resume)(Exchange *x, const void *user),
                       const void *user);

#endif
