/* Scoring a model's predictions, alone or against a reference's. */
#ifndef CLI_SCORE_H
#define CLI_SCORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A running mean, by Welford's method. */
typedef struct Mean {
    size_t count;
    double value, squared_deviations;
} Mean;

/* Means over the scored tokens. Losses and divergence are in nats. */
typedef struct Scores {
    Mean loss, reference_loss, divergence, agreement;
} Scores;

typedef struct Softmax {
    size_t likeliest;
    double log_total; /* A logit less this is a log-probability. */
} Softmax;

Softmax softmax_of(const float *logits, size_t n);
double standard_error(const Mean *mean); /* Of two samples or more. */

/* Adds one prediction of `next`. `reference` may be NULL. False if a logit is not finite. */
bool score_token(Scores *scores, const float *logits, const float *reference, size_t vocabulary,
                 int32_t next);

#endif
