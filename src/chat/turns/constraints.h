/* What a request demands of the reply: "tool_choice", "parallel_tool_calls", "response_format". */
#ifndef CHAT_TURNS_CONSTRAINTS_H
#define CHAT_TURNS_CONSTRAINTS_H

#include "chat/conversation/conversation.h"
#include "chat/templates/traits.h"

typedef struct Constraints {
    bool may_call, must_call, single_call;
    json_object *function; /* The only one that may be called, or NULL. */
    bool wants_json;
    json_object *schema; /* Of that JSON; NULL for any object. */
} Constraints;

gander_status constraints_read(const Conversation *conversation, Constraints *out,
                               gander_error *err);

/* *out is NULL if any reply will do. */
gander_status constraints_grammar(const Constraints *constraints, const TemplateTraits *traits,
                                  const Conversation *conversation, const gander_prompt *prompt,
                                  gander_grammar **out, gander_error *err);

#endif
