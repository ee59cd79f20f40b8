/* libevent reads a request's whole body before a route sees it. So that many large ones cannot pass
 * the budget together, this stops reading from some until the others have been dealt with. All of
 * it runs on the event loop. */
#ifndef SERVER_HTTP_INTAKE_H
#define SERVER_HTTP_INTAKE_H

#include "budget.h"

struct bufferevent;
struct event_base;

bool intake_open(struct event_base *base, Budget *budget); /* For the process's one server. */
void intake_close(void);

void intake_watch(struct bufferevent *connection);

/* Says that a request has arrived whole. Returns the bytes that it has added to the budget's
 * bodies, which the caller subtracts again once it has dropped the body. */
uint64_t intake_finish(struct bufferevent *connection);

#endif
