/* Checkpoints that no architecture can run, whichever one they state. */
#ifndef MODELS_SCREEN_H
#define MODELS_SCREEN_H

#include "format/checkpoint.h"

/* Refuses a model's companion, such as a draft head, and weights in a quantisation that gander
 * cannot decode. The checkpoint may be a config.json alone. */
gander_status screen_checkpoint(const Checkpoint *checkpoint, gander_error *err);

#endif
