/* Whether, how hard and how long the model is to think, in every API's spelling. */
#ifndef CHAT_CONVERSATION_THINKING_H
#define CHAT_CONVERSATION_THINKING_H

#include "base/json_field.h"
#include "chat/conversation/conversation.h"

/* Reads the fields at the top of a request. A switch, such as "enable_thinking", overrides what an
 * effort or a budget implies. */
void thinking_read(Conversation *c, Field request);

/* Reads OpenAI's effort, which also turns thinking on or off. */
void thinking_read_effort(Conversation *c, Field effort);

/* Reads the effort in Anthropic's "output_config" of `owner`, which does neither. */
void thinking_read_config(Conversation *c, Field owner);

/* Forgets the thoughts of all but the last `thinking_turns`. A turn begins at a user's message. */
void thinking_drop_old(Conversation *c);

#endif
