/* A hash table from a pair of numbers to a number, none of them negative. It holds both the edges
 * of a trie and the merges of BPE. */
#ifndef TEXT_PAIR_MAP_H
#define TEXT_PAIR_MAP_H

#include "base/memory.h"

/* A zeroed PairMap is empty. */
typedef struct PairMap {
    struct PairSlot *slots;
    size_t count, capacity;
} PairMap;

/* Replaces any earlier value. False when out of memory. */
bool pair_map_put(PairMap *map, int32_t first, int32_t second, int32_t value);

/* -1 when absent. */
int32_t pair_map_get(const PairMap *map, int32_t first, int32_t second);
void pair_map_free(PairMap *map);

#endif
