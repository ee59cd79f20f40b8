/* Grouped-query attention with RoPE, and optionally norms on each head and a gate. */
#ifndef MODELS_BLOCKS_ATTENTION_H
#define MODELS_BLOCKS_ATTENTION_H

#include "models/architecture.h"

extern const Block attention_block;

/* `rotated_share` is as for rope_configure(). The architecture's `complete` is rope_complete(), or
 * calls it. */
gander_status attention_configure(Network *network, float rotated_share, gander_error *err);

#endif
