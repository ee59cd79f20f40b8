/* Finds the longest of many keys that a text begins with. */
#ifndef TEXT_TRIE_H
#define TEXT_TRIE_H

#include "text/pair_map.h"
#include "text/stage.h"

/* A zeroed Trie is empty. */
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
void trie_free(Trie *trie);

#endif
