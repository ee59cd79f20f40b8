/* A conversation, or a variation on it, put to the template in the way that this one needs. */
#ifndef CHAT_CONVERSATION_VARIATION_H
#define CHAT_CONVERSATION_VARIATION_H

#include "chat/conversation/conversation.h"
#include "chat/templates/traits.h"

typedef struct Variation {
    const TemplateTraits *traits;
    const Conversation *conversation;
    size_t n_messages;   /* The first of the conversation's... */
    const Message *more; /* ...and then these. */
    size_t n_more;
    const Position *end; /* Unless NULL, the rendering is cut off where this comes to stand. */
} Variation;

/* The caller frees `out`, even after a failure. */
gander_status variation_render(const Variation *variation, Rendering *out, gander_error *err);

#endif
