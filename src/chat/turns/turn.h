#ifndef CHAT_TURNS_TURN_H
#define CHAT_TURNS_TURN_H

#include "gander/turn.h"

/* How many first tokens two turns' prompts share, not counting one that later text could change.
 * The turns must have the same images. */
size_t turns_shared_tokens(const gander_turn *one, const gander_turn *other);

#endif
