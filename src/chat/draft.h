/* A conversation, or a variation on it, put to the template in the way that this one needs. */
#ifndef CHAT_DRAFT_H
#define CHAT_DRAFT_H

#include "chat/conversation.h"
#include "chat/dialect.h"

typedef struct Draft {
    const Dialect *dialect;
    const Conversation *conversation;
    size_t n_messages;   /* The first of the conversation's... */
    const Message *more; /* ...and then these. */
    size_t n_more;
    const Spot *end; /* Unless NULL, the rendering is cut off where this comes to stand. */
} Draft;

/* The caller frees `out`, even after a failure. */
gander_status draft_render(const Draft *draft, Rendering *out, gander_error *err);

#endif
