/* From the other APIs' requests to JSON that gander_turn_create() takes, which the caller frees. */
#ifndef SERVER_APIS_TRANSLATE_H
#define SERVER_APIS_TRANSLATE_H

#include "http/fields.h"

TextBuffer translate_messages(Problem *p, json_object *body);
TextBuffer translate_responses(Problem *p, json_object *body);

#endif
