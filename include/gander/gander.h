/* gander: inference for recurrent, hybrid and latent-attention language models.
 * Start with gander/base.h for the conventions, and examples/complete.c for a whole program. */
#ifndef GANDER_GANDER_H
#define GANDER_GANDER_H

#include "gander/base.h"
#include "gander/chat.h"
#include "gander/device.h"
#include "gander/embedding.h"
#include "gander/export.h"
#include "gander/generate.h"
#include "gander/gradient.h"
#include "gander/grammar.h"
#include "gander/hooks.h"
#include "gander/hub.h"
#include "gander/image.h"
#include "gander/model.h"
#include "gander/runner.h"
#include "gander/sampler.h"
#include "gander/scheduler.h"
#include "gander/state.h"
#include "gander/template.h"
#include "gander/tensor.h"
#include "gander/tokenizer.h"
#include "gander/turn.h"
#include "gander/weights.h"

#endif
