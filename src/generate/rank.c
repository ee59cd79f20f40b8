#include "generate/rank.h"

#include "base/error.h"

enum { RADIX_BITS = 10 };

static size_t digit_of(const Candidates *c, size_t i, int shift)
{
    return rank_of(c->scores[i], c->ids[i]) >> shift & ((1 << RADIX_BITS) - 1);
}

Rank cut_at_total(Candidates *c, double target)
{
    for (int shift = 64; c->count > 1;) {
        shift = shift > RADIX_BITS ? shift - RADIX_BITS : 0;
        double totals[1 << RADIX_BITS] = {0}, above = 0, passed = 0;
        for (size_t i = 0; i < c->count; i++)
            totals[digit_of(c, i, shift)] += c->weights[i];
        size_t found = 0, count = 0;
        for (size_t digit = COUNT_OF(totals); digit-- > 0 && passed < target;)
            if (totals[digit] > 0) {
                found = digit;
                above = passed;
                passed += totals[digit];
            }
        target -= above;
        for (size_t i = 0; i < c->count; i++)
            if (digit_of(c, i, shift) == found) {
                c->ids[count] = c->ids[i];
                c->scores[count] = c->scores[i];
                c->weights[count++] = c->weights[i];
            }
        c->count = count;
    }
    return rank_of(c->scores[0], c->ids[0]);
}

Rank cut_at_count(Candidates *c, size_t count)
{
    for (size_t i = 0; i < c->count; i++)
        c->weights[i] = 1;
    return cut_at_total(c, (double)count);
}
