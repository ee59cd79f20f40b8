/* Grouped-query attention with RoPE, and optionally norms on each head and a gate. */
#ifndef MODELS_BLOCKS_ATTENTION_H
#define MODELS_BLOCKS_ATTENTION_H

#include "models/architecture.h"

extern const Block attention_block;

/* The defaults, where the settings are silent. A head size of 0 divides the width among the heads.
 * The architecture's `complete` is rope_complete(), or calls it. */
gander_status attention_configure(Network *network, size_t head_size, float rotated_share,
                                  gander_error *err);

#endif
