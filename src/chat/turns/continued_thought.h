/* Goes on with a thought that the last message leaves open. Templates close or drop a message's
 * thought, so the prompt is that of a new reply, with the thought's beginning written after it. */
#ifndef CHAT_TURNS_CONTINUED_THOUGHT_H
#define CHAT_TURNS_CONTINUED_THOUGHT_H

#include "chat/conversation/conversation.h"
#include "generate/sections.h"
#include "jinja/jinja.h"

/* If the message that is to be continued is only an open thought, takes it off the conversation and
 * returns the thought. Otherwise the bytes are NULL. */
Text take_open_thought(Conversation *conversation, ThoughtTags tags);

/* Makes the prompt of a new reply end inside a thought that begins with `thought`. */
gander_status append_open_thought(Rendering *rendering, ThoughtTags tags, Text thought,
                                  gander_error *err);

#endif
