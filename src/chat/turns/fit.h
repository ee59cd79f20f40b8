/* Makes the prompt of a conversation, with the model's context in mind. */
#ifndef CHAT_TURNS_FIT_H
#define CHAT_TURNS_FIT_H

#include "chat/conversation/variation.h"

/* If the conversation `truncates`, its oldest messages are dropped until the prompt and a reply fit
 * its `context`. A prompt that is far too long gives GANDER_ERROR_CONTEXT, without all of it being
 * tokenized. Unless its bytes are NULL, the prompt ends inside a thought that begins with
 * `thought`. The caller frees `rendering` and *out, even after a failure. */
gander_status fit_prompt(const TemplateTraits *traits, Conversation *c, Text thought,
                         Rendering *rendering, gander_prompt **out, gander_error *err);

#endif
