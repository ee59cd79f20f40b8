/* Where later prompts will part from this one. Only the template knows what it rewrites, so it is
 * tried on conversations that differ. */
#ifndef CHAT_BRANCHES_H
#define CHAT_BRANCHES_H

#include "chat/draft.h"

enum { MOST_BRANCHES = MOST_MARKS + 4 };

typedef struct BranchList {
    size_t counts[MOST_BRANCHES]; /* Of first tokens, ascending. */
    size_t count;
    size_t before_user; /* The tokens before the first message that is not the system's. */
} BranchList;

gander_status branches_find(const Dialect *dialect, const Conversation *conversation,
                            const gander_prompt *prompt, BranchList *out, gander_error *err);

/* The draft in which `pair`, a reply and the message after it, follow the conversation. */
Draft draft_going_on(const Dialect *dialect, const Conversation *conversation,
                     const Message pair[2], const Spot *end);

/* Where the content of the reply (0), or of the message after it (1), begins in such a draft. */
Spot spot_in_pair(const Conversation *conversation, size_t which);

/* How many first tokens of `prompt` the draft shares, whatever follows it; 0 if it is refused. */
gander_status count_lasting(const Draft *draft, const gander_prompt *prompt, size_t *count,
                            gander_error *err);

/* Of the first `count` tokens, those that text after them cannot change. */
size_t before_merges(const Dialect *dialect, const int32_t *tokens, size_t count);

#endif
