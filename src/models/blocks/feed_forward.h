/* Gated feed-forwards: one for all tokens, or a few of many experts for each. */
#ifndef MODELS_BLOCKS_FEED_FORWARD_H
#define MODELS_BLOCKS_FEED_FORWARD_H

#include "models/architecture.h"

extern const Block dense_block, experts_block;

/* Reads the sizes, into a network whose routing the architecture has filled in otherwise. */
gander_status experts_configure(Network *network, const char *count_key, gander_error *err);

/* All of Qwen3's routing, which is by a softmax, and which of its layers stay dense. */
gander_status experts_configure_qwen(Network *network, gander_error *err);

/* GGUF has no key for dense layers that lie among those with experts, so their tensors tell. */
bool layer_has_dense_weights(const Network *network, size_t layer);

#endif
