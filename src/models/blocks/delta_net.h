/* Gated DeltaNet: each head keeps a matrix that decays, and whose value at a key is moved towards a
 * new one. (Yang, Kautz and Hatamizadeh, 2024, arXiv:2412.06464.) */
#ifndef MODELS_BLOCKS_DELTA_NET_H
#define MODELS_BLOCKS_DELTA_NET_H

#include "models/architecture.h"

extern const Block delta_net_block;

gander_status delta_net_configure(Network *network, gander_error *err);
gander_status delta_net_complete(Network *network, gander_error *err);

#endif
