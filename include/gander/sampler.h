/* Chooses the next token from logits. */
#ifndef GANDER_SAMPLER_H
#define GANDER_SAMPLER_H

#include "gander/base.h"

typedef struct gander_sampler gander_sampler;

typedef struct gander_logit_bias {
    int32_t token;
    float bias; /* -INFINITY bans the token. */
} gander_logit_bias;

/* With this for its seed, each sampler picks a new random one. */
#define GANDER_SEED_FRESH UINT64_MAX

/* A random seed, for a caller that wants to know it. It is below 2^53, so JSON holds it exactly. */
GANDER_API uint64_t gander_fresh_seed(void);

/* Settings apply in this order: bias, penalties, DRY, temperature, top-k, top-p, min-p, XTC. All
 * zeros is greedy decoding; gander_model_sampling() gives a model's own settings, with
 * GANDER_SEED_FRESH and the usual values that are named below. */
typedef struct gander_sampling {
    size_t size;
    float temperature; /* 0 takes the likeliest token. */
    int32_t top_k;     /* 0 is off. */
    float top_p;       /* 0 and 1 are off. */
    float min_p;       /* 0 is off. */
    /* Each generated token loses presence_penalty, and frequency_penalty times its count. After
     * every token the counts are multiplied by penalty_decay, for which 0 and 1 are off. */
    float presence_penalty, frequency_penalty, penalty_decay;
    uint64_t seed; /* The nth draw depends on the seed and n alone. */
    const gander_logit_bias *biases;
    size_t n_biases;
    /* Divides the positive logit, or multiplies the negative one, of each token that is in the
     * prompt or the reply so far. It comes before the other penalties. 0 and 1 are off. */
    float repetition_penalty;
    char padding[4];
    /* DRY. If the text ends in a run of n tokens that it has had before, and n is at least
     * dry_allowed_length (usually 2), the token that followed the earlier run loses
     * dry_multiplier * dry_base^(n - dry_allowed_length). It is off if the multiplier is 0, or the
     * base (usually 1.75) is under 1. */
    float dry_multiplier, dry_base;
    int32_t dry_allowed_length;
    int32_t
        dry_last_n; /* How many tokens DRY sees: 0 for none, -1 (usually) for the most, 16384. */
    /* Texts that no run crosses. A token that holds one is never penalised. NULL stands for a line
     * break, ':', '"' and '*'. They need a tokenizer, so gander_sampler_create() ignores them. */
    const char *const *dry_breakers;
    size_t n_dry_breakers;
    /* XTC. With this probability, the tokens that are at least as likely as the threshold (usually
     * 0.1) at temperature 1 are all left out, but for the least likely of them. */
    float xtc_probability, xtc_threshold;
} gander_sampling;

/* Makes a sampler for one reply, over `n_logits` tokens. It copies what it needs of `sampling`. */
GANDER_API gander_status gander_sampler_create(const gander_sampling *sampling, size_t n_logits,
                                               gander_sampler **out, gander_error *err);
GANDER_API void gander_sampler_free(gander_sampler *sampler);

/* Makes the repetition penalty and DRY count the prompt's tokens too. It ignores ids that are out
 * of range. */
GANDER_API void gander_sampler_add_prompt(gander_sampler *sampler, const int32_t *tokens,
                                          size_t n_tokens);

/* Draws a token and counts it for the penalties. It never allocates. Where tokens tie, the lowest
 * id wins. It fails, counting nothing, if every token is banned, or with GANDER_ERROR_NOT_FINITE if
 * a logit is NaN or +INFINITY. */
GANDER_API gander_status gander_sample(gander_sampler *sampler, const float *logits, int32_t *token,
                                       gander_error *err);

/* The natural logarithm of the probability that the raw logits give to `token`. NaN if there
 * is no such token, or gander_sample() would refuse the logits. */
GANDER_API float gander_logprob(const float *logits, size_t n_logits, int32_t token);

#endif
