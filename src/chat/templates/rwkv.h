/* The chat format of RWKV World and G1. It has no tokens of its own: a turn is "User: ..." and a
 * blank line, so a message must hold no blank line and a reply must be stopped by its text. */
#ifndef CHAT_TEMPLATES_RWKV_H
#define CHAT_TEMPLATES_RWKV_H

#include "base/json.h"

enum { N_RWKV_STOPS = 3 };

extern const char rwkv_template[]; /* For the models that come with none. */
extern const char *const rwkv_stops[N_RWKV_STOPS];

/* Trims each message, and in all but the assistant's makes every run of line breaks one. */
gander_status rwkv_tidy_messages(json_object *messages, gander_error *err);

#endif
