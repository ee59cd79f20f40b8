/* What a request demands of the reply: "tool_choice", "parallel_tool_calls", "response_format". */
#ifndef CHAT_DEMANDS_H
#define CHAT_DEMANDS_H

#include "chat/conversation.h"
#include "chat/dialect.h"

typedef struct Demands {
    bool may_call, must_call, single_call;
    json_object *function; /* The only one that may be called, or NULL. */
    bool wants_json;
    json_object *schema; /* Of that JSON; NULL for any object. */
} Demands;

gander_status demands_read(const Conversation *conversation, Demands *out, gander_error *err);

/* *out is NULL if any reply will do. */
gander_status demands_grammar(const Demands *demands, const Dialect *dialect,
                              const Conversation *conversation, const gander_prompt *prompt,
                              gander_grammar **out, gander_error *err);

#endif
