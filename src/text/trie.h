/* Two lookup tables: a hash table of pairs, and a trie that is built on it. */
#ifndef TEXT_TRIE_H
#define TEXT_TRIE_H

#include "text/stage.h"

/* A hash table from a pair of numbers to a number, none of them negative. It holds the edges of a
 * trie, or the merges of BPE. A zeroed PairMap is empty. */
typedef struct PairMap {
    struct PairSlot *slots;
    size_t count, capacity;
} PairMap;

/* Replaces any earlier value. False when out of memory. */
bool pair_map_put(PairMap *map, int32_t first, int32_t second, int32_t value);

/* -1 when absent. */
int32_t pair_map_get(const PairMap *map, int32_t first, int32_t second);
void pair_map_free(PairMap *map);

/* Finds the longest of many keys that a text begins with. A zeroed Trie is empty. */
typedef struct Trie {
    PairMap edges; /* From a node and a byte to a child. The root is node 0. */
    IdList values; /* Of node 1 and up; -1 where no key ends. */
} Trie;

typedef struct TrieMatch {
    int32_t value;
    size_t length; /* 0 where no key matches. */
} TrieMatch;

/* Replaces any earlier value. An empty key is left out. */
gander_status trie_insert(Trie *trie, Text key, int32_t value, gander_error *err);
TrieMatch trie_longest(const Trie *trie, Text text);

/* Finds every key that a text begins with, shortest first, and returns their number. `out` has room
 * for as many as the longest key has bytes. */
size_t trie_prefixes(const Trie *trie, Text text, TrieMatch *out);
void trie_free(Trie *trie);

#endif
