/* The grammar of a whole constrained reply: any thought, and then JSON or tool calls. */
#ifndef CHAT_TURNS_REPLY_GRAMMAR_H
#define CHAT_TURNS_REPLY_GRAMMAR_H

#include "base/json.h"
#include "chat/tools/call_format.h"
#include "gander/grammar.h"
#include "gander/template.h"

typedef struct ReplyRules {
    const gander_prompt *prompt; /* It may have opened a thought, or left a tag unfinished. */
    bool may_think;              /* The reply may open a thought of its own. */
    json_object *schema;         /* The reply may be a value of this schema; or NULL. */
    /* The reply may be calls of these, each {"name": ..., "parameters": SCHEMA}; or NULL. */
    json_object *functions;
    CallFormat format;
    bool single_call;
} ReplyRules;

gander_status reply_grammar(const ReplyRules *rules, gander_grammar **out, gander_error *err);

#endif
