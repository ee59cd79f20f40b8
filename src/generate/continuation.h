/* Turns each step's logits into the next piece of a reply: its token, text and finish. It never
 * feeds a state, so the generator and the scheduler can both use it, and choose the same tokens. */
#ifndef GENERATE_CONTINUATION_H
#define GENERATE_CONTINUATION_H

#include "base/buffer.h"
#include "gander/generate.h"
#include "generate/sections.h"
#include "generate/stops.h"
#include "runtime/state.h"

typedef struct Constraint Constraint;

typedef struct Continuation {
    const gander_model *model;
    gander_generate_options options; /* Without its sampling, stops and format. */
    gander_sampler *sampler;
    DeviceSampler *device_sampler; /* What a step was given, until the token is chosen. */
    Constraint *constraint;        /* NULL without a grammar. */
    Constraint *call;              /* While the reply is within a call that has a grammar. */
    size_t n_triggered;            /* How much of such a call's trigger the reply ends in. */
    gander_decoder *decoder;       /* NULL without a tokenizer. */
    Stops stops;
    /* For each token, whether the reply goes on after it. NULL with no `stop_tokens` and no
     * `min_tokens`. */
    bool *goes_on;
    Sections sections;
    size_t n_thought;   /* How many tokens the thought has had. */
    IdList closing;     /* The tokens that end a thought whose budget is spent. */
    size_t n_closed;    /* How many of those have been written. */
    gander_piece piece; /* The latest. */
    gander_candidate top[GANDER_MAX_TOP];
    size_t n_generated;
    Arena arena;
} Continuation;

/* The caller calls continuation_free(), even after a failure. */
gander_status continuation_init(Continuation *c, const gander_model *model,
                                const gander_generate_options *options, gander_error *err);
void continuation_free(Continuation *c);

/* Returns a sampler for the step that feeds the latest token, so that a GPU can draw the next one
 * without copying the logits to the host. Returns NULL if the host needs the logits anyway. */
DeviceSampler *continuation_device_sampler(Continuation *c);

/* Fails unless the next token can be drawn from the logits of `state`, which is a caller's. */
gander_status continuation_check_state(const Continuation *c, const gander_state *state,
                                       gander_error *err);

/* Makes c->piece from `logits`, which follow all but the last `ahead` tokens of `state`. If
 * `logits` is NULL, the state's own are used. */
gander_status continuation_choose(Continuation *c, const gander_state *state, size_t ahead,
                                  const float *logits, gander_error *err);

/* Fills in the log-probabilities of piece->token, and of the `n_top` likeliest tokens in `top`. */
void score_piece(gander_piece *piece, const float *logits, size_t n_logits, gander_candidate *top,
                 size_t n_top);

#endif
