/* RWKV-7's time mix, which ARWKV borrows. */
#ifndef MODELS_RWKV7_H
#define MODELS_RWKV7_H

#include "models/architecture.h"

extern const Block rwkv7_time_mix;

/* After the frame, and once HAS_GATE is decided. */
gander_status rwkv7_configure_time_mix(Network *network, gander_error *err);

#endif
