/* Gated feed-forwards: one for all tokens, or a few of many experts for each. */
#ifndef MODELS_BLOCKS_FEED_FORWARD_H
#define MODELS_BLOCKS_FEED_FORWARD_H

#include "models/architecture.h"

extern const Block dense_block, experts_block;

/* Reads the sizes, into a network whose routing the architecture has filled in otherwise. */
gander_status experts_configure(Network *network, const char *count_key, gander_error *err);

#endif
