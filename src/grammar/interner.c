#include "grammar/interner.h"

/* The key's slot, or the free one where it belongs. */
static uint32_t *find_slot(const Interner *interner, Text key)
{
    uint64_t hash = EMPTY_HASH;
    for (size_t i = 0; i < key.length; i++)
        hash = hash_byte(hash, (uint8_t)key.bytes[i]);
    for (size_t at = hash ^ hash >> 32;; at++) {
        uint32_t *slot = &interner->slots[at & (interner->n_slots - 1)];
        if (!*slot || text_equals(interner->keys[*slot - 1], key))
            return slot;
    }
}

static bool grow(Interner *interner)
{
    size_t n_slots = max_size(2 * interner->n_slots, 16);
    uint32_t *slots = mem_alloc(n_slots, sizeof *slots);
    if (!slots)
        return false;
    free(interner->slots);
    interner->slots = slots;
    interner->n_slots = n_slots;
    for (uint32_t i = 0; i < interner->count; i++)
        *find_slot(interner, interner->keys[i]) = i + 1;
    return true;
}

bool intern(Interner *interner, const void *key, size_t size, uint32_t *number)
{
    if (2 * interner->count >= interner->n_slots && !grow(interner))
        return false;
    uint32_t *slot = find_slot(interner, (Text){key, size});
    if (!*slot) {
        const char *copy = arena_string(&interner->arena, key, size);
        if (!copy || !RESERVE(interner->keys, interner->capacity, interner->count + 1))
            return false;
        interner->keys[interner->count++] = (Text){copy, size};
        *slot = (uint32_t)interner->count;
    }
    *number = *slot - 1;
    return true;
}

void interner_free(Interner *interner)
{
    free(interner->keys);
    free(interner->slots);
    arena_free(&interner->arena);
    *interner = (Interner){0};
}
