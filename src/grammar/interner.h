/* Numbers the distinct runs of bytes that it is shown, from 0. */
#ifndef GRAMMAR_INTERNER_H
#define GRAMMAR_INTERNER_H

#include "base/buffer.h"

/* A zeroed Interner is empty. */
typedef struct Interner {
    Text *keys; /* By number. Their bytes never move, and are aligned for any type. */
    size_t count, capacity;
    uint32_t *slots; /* A hash table of numbers plus one. */
    size_t n_slots;
    Arena arena;
} Interner;

/* A new key gets the number `count`. False when out of memory. */
bool intern(Interner *interner, const void *key, size_t size, uint32_t *number);
void interner_free(Interner *interner);

/* FNV-1a. */
#define EMPTY_HASH 0xcbf29ce484222325u
static inline uint64_t hash_byte(uint64_t hash, uint8_t byte)
{
    return (hash ^ byte) * 0x100000001b3u;
}

#endif
