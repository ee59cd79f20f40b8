/* How requests to /v1/responses use the stored responses. */
#ifndef SERVER_APIS_STORED_H
#define SERVER_APIS_STORED_H

#include "http/exchange.h"

/* An item of the response resp_HEX has the id KIND_HEX_INDEX. */
#define RESPONSE_PREFIX "resp_"

/* Makes the request's "input" the whole conversation: the items of any "previous_response_id", and
 * then its own, with each reference replaced by its item. */
void stored_expand_input(Exchange *x);

/* Stores the response to the exchange's request. `output` is as in ResponseTexts. */
void stored_add(Exchange *x, Id id, Text response, Text output);

#endif
