/* Tokens rank by score, and then by lowest id. A radix search finds a cut in that order. */
#ifndef GENERATE_RANK_H
#define GENERATE_RANK_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A score in the high half and the inverted id in the low, so that a better token is greater. */
typedef uint64_t Rank;

/* Some of the tokens. */
typedef struct Candidates {
    int32_t *ids;
    float *scores, *weights;
    size_t count;
} Candidates;

static inline Rank rank_of(float score, int32_t id)
{
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    bits ^= -(bits >> 31) | 0x80000000u; /* Now they order as the floats do. */
    return (Rank)bits << 32 | ~(uint32_t)id;
}

/* Adds the weights from the best token down, and returns the rank at which they reach `target`. If
 * they never do, it is the rank of the last token with any weight. It overwrites the candidates. */
Rank cut_at_total(Candidates *c, double target);
Rank cut_at_count(Candidates *c, size_t count); /* The same, with a weight of 1 for each. */

#endif
