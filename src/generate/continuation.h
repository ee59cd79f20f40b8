/* A reply in the making: from each token's logits to its piece. It feeds no state, so that one
 * sequence, a batch and a draft all choose their tokens alike. */
#ifndef GENERATE_CONTINUATION_H
#define GENERATE_CONTINUATION_H

#include "gander/generate.h"
#include "generate/constraint.h"
#include "generate/stops.h"
#include "runtime/state.h"

typedef struct Continuation {
    const gander_model *model;
    gander_generate_options options; /* Without its sampling and stops. */
    gander_sampler *sampler;
    Draw *draw; /* The sampler's, from when a step is given it until the token is chosen. */
    Constraint *constraint;  /* NULL without a grammar. */
    gander_decoder *decoder; /* NULL without a tokenizer. */
    Stops stops;
    gander_piece piece; /* The latest. */
    gander_candidate top[GANDER_MAX_TOP];
    size_t n_generated;
    Arena arena;
} Continuation;

/* The caller calls continuation_free(), even after a failure. */
gander_status continuation_init(Continuation *c, const gander_model *model,
                                const gander_generate_options *options, gander_error *err);
void continuation_free(Continuation *c);

/* For the step that feeds the latest token, so that a GPU draws the next without handing over the
 * logits. NULL where the host needs them. */
Draw *continuation_draw(Continuation *c);

/* Makes c->piece from `logits`, which follow all but the last `ahead` tokens of `state`. NULL is
 * the state's own. */
gander_status continuation_choose(Continuation *c, const gander_state *state, size_t ahead,
                                  const float *logits, gander_error *err);

/* Fills in the log-probabilities of piece->token, and of the `n_top` likeliest tokens in `top`. */
void score_piece(gander_piece *piece, const float *logits, size_t n_logits, gander_candidate *top,
                 size_t n_top);

#endif
