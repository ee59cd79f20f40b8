/* What the later prompts of a conversation will share with this one. A recurrent state cannot be
 * cut short as a KV cache can, so the prefix cache needs a snapshot at each point where a later
 * prompt parts from this one. Those points are the prompt's branches. Only the template knows what
 * it will rewrite, so they are found by rendering variations of the conversation and comparing
 * tokens. */
#ifndef CHAT_TURNS_BRANCHES_H
#define CHAT_TURNS_BRANCHES_H

#include "chat/conversation/variation.h"

enum { MAX_BRANCHES = MAX_BREAKPOINTS + 5 };

typedef struct RenderedPrompt {
    const Rendering *rendering;
    const gander_prompt *prompt;
} RenderedPrompt;

/* Its counts include all the tokens of each image. */
typedef struct BranchList {
    size_t counts[MAX_BRANCHES]; /* How many tokens come before each branch, in ascending order. */
    size_t count;
    size_t before_user; /* The tokens before the first message that is not a system message. */
} BranchList;

gander_status branches_find(const TemplateTraits *traits, const Conversation *conversation,
                            RenderedPrompt known, BranchList *out, gander_error *err);

/* Submits copies of `request` that prefill the conversation with `reply` as history. */
gander_status branches_prepare_next(const TemplateTraits *traits, const Conversation *conversation,
                                    Message reply, gander_request request,
                                    gander_scheduler *scheduler, gander_error *err);

/* How many of the first `count` tokens stay the same whatever text follows them. */
size_t before_merges(const TemplateTraits *traits, const int32_t *tokens, size_t count);

#endif
