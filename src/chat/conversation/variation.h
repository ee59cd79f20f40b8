/* Renders a conversation with its chat template. To learn what later prompts will look like, gander
 * also renders variations: the first few messages, perhaps with made-up ones after them. */
#ifndef CHAT_CONVERSATION_VARIATION_H
#define CHAT_CONVERSATION_VARIATION_H

#include "chat/conversation/conversation.h"
#include "chat/templates/traits.h"

typedef struct Variation {
    const TemplateTraits *traits;
    const Conversation *conversation;
    size_t n_messages;   /* How many of the conversation's messages it has. */
    const Message *more; /* The messages that follow those. */
    size_t n_more;
    const Place *end; /* Unless this is NULL, the rendered text is cut off at that place. */
} Variation;

/* The caller frees `out`, even after a failure. */
gander_status variation_render(const Variation *variation, Rendering *out, gander_error *err);

#endif
