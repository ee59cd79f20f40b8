/* gander_sample() in two halves, for a caller that may turn a token down. */
#ifndef GENERATE_SAMPLER_H
#define GENERATE_SAMPLER_H

#include "backend/backend.h"
#include "gander/sampler.h"
#include "gander/tokenizer.h"

/* As gander_sampler_create(), with the tokenizer that DRY's breakers need. It may be NULL. */
gander_status sampler_create(const gander_sampling *sampling, size_t n_logits,
                             const gander_tokenizer *tokenizer, gander_sampler **out,
                             gander_error *err);

/* Draws among the tokens that are `allowed`, or with NULL among all. The others are banned before
 * any cut. Each `attempt` at one token, from 0, is a draw of its own. */
gander_status sampler_propose(gander_sampler *sampler, const float *logits, const bool *allowed,
                              uint64_t attempt, int32_t *token, gander_error *err);

/* Counts the reply's next token, which need not be one that was proposed. */
void sampler_accept(gander_sampler *sampler, int32_t token);

/* Prepares the next draw for a GPU, in place of sampler_propose(). The sampler owns the result.
 * Returns NULL if there is a repetition penalty, DRY or XTC, which only the host applies. */
DeviceSampler *sampler_for_device(gander_sampler *sampler);

/* Fails if a logit is NaN or +INFINITY, since no token could then be drawn or scored. */
gander_status check_logits(const float *logits, size_t n_logits, gander_error *err);

#endif
