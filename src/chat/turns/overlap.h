/* How many first tokens a variation on a conversation shares with its prompt. */
#ifndef CHAT_TURNS_OVERLAP_H
#define CHAT_TURNS_OVERLAP_H

#include "chat/conversation/variation.h"

typedef struct RenderedPrompt {
    const Rendering *rendering;
    const gander_prompt *prompt;
} RenderedPrompt;

/* The count is 0 if the template refuses the variation. */
gander_status count_shared(const Variation *variation, RenderedPrompt known, size_t *count,
                           gander_error *err);

/* Of the first `count` tokens, those that text after them cannot change. */
size_t before_merges(const TemplateTraits *traits, const int32_t *tokens, size_t count);

#endif
