/* What a test can set and see of the emulated Xeon. */
#ifndef EMULATED_XEON_H
#define EMULATED_XEON_H

#include "tiles.h"

extern bool linux_denies_amx;
extern size_t amx_requests;

#endif
