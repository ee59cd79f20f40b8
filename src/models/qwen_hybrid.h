/* The settings that Qwen4 shares with Qwen3.5, from which it descends. */
#ifndef MODELS_QWEN_HYBRID_H
#define MODELS_QWEN_HYBRID_H

#include "models/blocks/feed_forward.h"

/* Lists whether each layer is a DeltaNet. The list has room for a draft head's layer. */
gander_status qwen_choose_mixers(Network *n, Setting *recurrent_layers, gander_error *err);

/* Routed experts beside a gated shared one. Their shares always sum to 1, unless the family
 * `reads_norm_topk`. */
gander_status qwen_configure_experts(Network *n, Experts *w, bool reads_norm_topk,
                                     gander_error *err);

#endif
