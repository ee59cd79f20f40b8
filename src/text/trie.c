#include "text/trie.h"

typedef struct PairSlot {
    int32_t first, second;
    int32_t value_plus_one; /* So that a zeroed slot is free. */
} PairSlot;

/* The pair's slot, or the free one where it belongs. The capacity is a power of two. */
static PairSlot *find_slot(const PairMap *map, int32_t first, int32_t second)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = ((uint64_t)first * golden_ratio + (uint64_t)second) * golden_ratio;
    for (size_t at = hash >> 32;; at++) {
        PairSlot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->value_plus_one || (slot->first == first && slot->second == second))
            return slot;
    }
}

static bool grow(PairMap *map)
{
    PairMap larger = {.count = map->count, .capacity = max_size(2 * map->capacity, 64)};
    larger.slots = mem_alloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].value_plus_one)
            *find_slot(&larger, map->slots[i].first, map->slots[i].second) = map->slots[i];
    free(map->slots);
    *map = larger;
    return true;
}

bool pair_map_put(PairMap *map, int32_t first, int32_t second, int32_t value)
{
    if (4 * map->count >= 3 * map->capacity && !grow(map))
        return false;
    PairSlot *slot = find_slot(map, first, second);
    map->count += !slot->value_plus_one;
    *slot = (PairSlot){first, second, value + 1};
    return true;
}

int32_t pair_map_get(const PairMap *map, int32_t first, int32_t second)
{
    return map->count ? find_slot(map, first, second)->value_plus_one - 1 : -1;
}

void pair_map_free(PairMap *map)
{
    free(map->slots);
    *map = (PairMap){0};
}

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

size_t trie_prefixes(const Trie *trie, Text text, TrieMatch *out)
{
    size_t count = 0;
    int32_t node = 0;
    for (size_t i = 0; i < text.length; i++) {
        node = pair_map_get(&trie->edges, node, (uint8_t)text.bytes[i]);
        if (node < 0)
            break;
        if (trie->values.ids[node - 1] >= 0)
            out[count++] = (TrieMatch){trie->values.ids[node - 1], i + 1};
    }
    return count;
}

void trie_free(Trie *trie)
{
    pair_map_free(&trie->edges);
    free(trie->values.ids);
    *trie = (Trie){0};
}
