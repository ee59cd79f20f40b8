/* What a request demands of the form of its answer: JSON, a regular expression, or a grammar. */
#ifndef CHAT_CONVERSATION_CONSTRAINT_H
#define CHAT_CONVERSATION_CONSTRAINT_H

#include "chat/conversation/builder.h"

/* Reads an object such as OpenAI's "response_format", if there is one, in place of any before it.
 */
void constraint_read_format(ConversationBuilder *b, Field format);

/* Reads "response_format", and the fields of Anthropic, llama-server, vLLM and SGLang. It refuses a
 * second constraint. */
void constraint_read(ConversationBuilder *b, Field request);

static inline bool has_constraint(const Conversation *c)
{
    return c->wants_json || c->regex.bytes || c->gbnf.bytes;
}

#endif
