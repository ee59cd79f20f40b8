/* Where later prompts will part from this one. Only the template knows what it rewrites, so it is
 * tried on conversations that differ. */
#ifndef CHAT_TURNS_BRANCHES_H
#define CHAT_TURNS_BRANCHES_H

#include "chat/turns/overlap.h"

enum { MOST_BRANCHES = MOST_MARKS + 4 };

typedef struct BranchList {
    size_t counts[MOST_BRANCHES]; /* Of first tokens, ascending. */
    size_t count;
    size_t before_user; /* The tokens before the first message that is not the system's. */
} BranchList;

gander_status branches_find(const TemplateTraits *traits, const Conversation *conversation,
                            RenderedPrompt known, BranchList *out, gander_error *err);

/* The variation in which `pair`, a reply and the message after it, follow the conversation. */
Variation variation_going_on(const TemplateTraits *traits, const Conversation *conversation,
                             const Message pair[2], const Position *end);

/* Where the content of the reply (0), or of the message after it (1), begins in such a variation.
 */
Position position_in_pair(const Conversation *conversation, size_t which);

#endif
