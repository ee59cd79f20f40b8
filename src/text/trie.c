#include "text/trie.h"

gander_status trie_insert(Trie *trie, Text key, int32_t value, gander_error *err)
{
    int32_t node = 0;
    for (size_t i = 0; i < key.length; i++) {
        int32_t child = pair_map_get(&trie->edges, node, (uint8_t)key.bytes[i]);
        if (child < 0) {
            TRY(id_list_append(&trie->values, -1, err));
            child = (int32_t)trie->values.count;
            if (!pair_map_put(&trie->edges, node, (uint8_t)key.bytes[i], child))
                return FAIL_MEMORY(err);
        }
        node = child;
    }
    if (node > 0)
        trie->values.ids[node - 1] = value;
    return GANDER_OK;
}

TrieMatch trie_longest(const Trie *trie, Text text)
{
    TrieMatch longest = {-1, 0};
    int32_t node = 0;
    for (size_t i = 0; i < text.length; i++) {
        node = pair_map_get(&trie->edges, node, (uint8_t)text.bytes[i]);
        if (node < 0)
            break;
        if (trie->values.ids[node - 1] >= 0) /* A key's prefixes need not be keys. */
            longest = (TrieMatch){trie->values.ids[node - 1], i + 1};
    }
    return longest;
}

void trie_free(Trie *trie)
{
    pair_map_free(&trie->edges);
    free(trie->values.ids);
    *trie = (Trie){0};
}
