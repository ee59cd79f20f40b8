/* The grammar of a whole constrained reply: any thought, and then an answer or tool calls. */
#ifndef CHAT_TURNS_REPLY_GRAMMAR_H
#define CHAT_TURNS_REPLY_GRAMMAR_H

#include "chat/tools/call_syntax.h"
#include "gander/grammar.h"
#include "gander/template.h"
#include "generate/sections.h"

typedef struct ReplyRules {
    const gander_prompt *prompt; /* It may have opened a thought, or left a tag unfinished. */
    bool may_think;              /* The reply may open a thought of its own. */
    bool may_be_json;            /* The reply may be a JSON value. */
    json_object *schema;         /* Of that value. NULL stands for any object. */
    ToolList tools;              /* The reply may be calls of these. */
    CallFormat format;
    bool single_call;
    Text regex, gbnf; /* Unless its bytes are NULL, the reply may be a text that matches one. */
    bool skips_space; /* White space at the start of the reply belongs to the format. */
    ThoughtTags thought_tags;
} ReplyRules;

gander_status reply_grammar(const ReplyRules *rules, gander_grammar **out, gander_error *err);

/* For a reply that is free until it opens a call: the grammar from `*trigger` on, in which only
 * strict tools are held to their schemas. It is complete once the call is, and takes any text after
 * that. A schema that is refused allows any object. *out is NULL if no tool is strict. */
gander_status strict_call_grammar(const ReplyRules *rules, const char **trigger,
                                  gander_grammar **out, gander_error *err);

#endif
