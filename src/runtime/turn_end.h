/* How a chat template ends the assistant's turn. A fine-tune learns to write that, even when its
 * files still name the EOS of the base model. */
#ifndef RUNTIME_TURN_END_H
#define RUNTIME_TURN_END_H

#include "gander/tokenizer.h"
#include "jinja/jinja.h"

typedef struct TurnEnd {
    int32_t token; /* -1 where the turn ends in plain text, or in nothing that can be told. */
    char text[64]; /* The token's spelling, or that plain text, or empty. */
} TurnEnd;

/* Renders a short conversation, and looks at what lies between a reply and the next question. It
 * fails only for lack of memory. */
gander_status turn_end_find(const Jinja *chat_template, const gander_tokenizer *tokenizer,
                            TurnEnd *out, gander_error *err);

#endif
