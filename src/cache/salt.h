/* Requests share cached states only if their salts are equal. */
#ifndef CACHE_SALT_H
#define CACHE_SALT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <xxhash.h>

/* A hash of a request's `cache_salt`; all zeros for none. */
typedef struct Salt {
    uint64_t high, low;
} Salt;

static inline Salt salt_of(const char *text)
{
    if (!text || !*text)
        return (Salt){0};
    XXH128_hash_t hash = XXH3_128bits(text, strlen(text));
    return (Salt){hash.high64, hash.low64};
}

static inline bool salts_equal(Salt a, Salt b)
{
    return a.high == b.high && a.low == b.low;
}

#endif
