/* SplitMix64 (Steele et al., 2014), whose n-th number needs none of those before it. */
#ifndef BASE_RANDOM_H
#define BASE_RANDOM_H

#include <stdint.h>

/* Each bit of the result depends on every bit of x. */
static inline uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static inline uint64_t nth_random(uint64_t stream, uint64_t n)
{
    return scramble(stream + (n + 1) * 0x9e3779b97f4a7c15u);
}

#endif
