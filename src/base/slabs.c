#include "base/slabs.h"

#include "base/memory.h"
#include "base/poison.h"
#include "base/thread.h"

#include <string.h>

enum { SLAB_BYTES = 16 << 20 }; /* Enough that only a small end misses the last huge page. */

typedef struct FreeBlock {
    struct FreeBlock *next;
} FreeBlock;

struct Slab {
    Slab *next; /* Among those with room. */
    uint8_t *memory;
    size_t block_size, capacity, n_taken;
    FreeBlock *returned; /* If there is none, the first n_taken blocks are the taken ones. */
};

static Mutex lock = MUTEX_INITIALIZER;
static Slab *slabs_with_room;

static Slab *slab_create(size_t block_size)
{
    Slab *slab = mem_alloc(1, sizeof *slab);
    if (!slab)
        return NULL;
    *slab = (Slab){.block_size = block_size, .capacity = divide_up(SLAB_BYTES, block_size)};
    if (!(slab->memory = pages_alloc(slab->capacity * block_size))) {
        free(slab);
        return NULL;
    }
    ASAN_POISON_MEMORY_REGION(slab->memory, slab->capacity * block_size);
    return slab;
}

static void *take_block(size_t size, Slab **out)
{
    Slab **link = &slabs_with_room;
    while (*link && (*link)->block_size != size)
        link = &(*link)->next;
    if (!*link && !(*link = slab_create(size)))
        return NULL;
    Slab *slab = *out = *link;
    void *block = slab->memory + slab->n_taken * size;
    if (slab->returned) {
        block = slab->returned;
        ASAN_UNPOISON_MEMORY_REGION(block, sizeof *slab->returned);
        slab->returned = slab->returned->next;
    }
    if (++slab->n_taken == slab->capacity)
        *link = slab->next;
    return block;
}

void *slab_take(size_t size, Slab **slab)
{
    mutex_lock(&lock);
    void *block = take_block(round_up(size + POISON_GAP, CACHE_LINE), slab);
    mutex_unlock(&lock);
    if (!block)
        return NULL;
    ASAN_UNPOISON_MEMORY_REGION(block, size);
    return memset(block, 0, size);
}

/* Returns whether the slab is now empty, and so off the list. */
static bool return_block(Slab *slab, FreeBlock *block)
{
    block->next = slab->returned;
    slab->returned = block;
    ASAN_POISON_MEMORY_REGION(block, slab->block_size);
    if (slab->n_taken-- == slab->capacity) {
        slab->next = slabs_with_room;
        slabs_with_room = slab;
    }
    if (slab->n_taken > 0)
        return false;
    Slab **link = &slabs_with_room;
    while (*link != slab)
        link = &(*link)->next;
    *link = slab->next;
    return true;
}

void slab_give_back(Slab *slab, void *block)
{
    mutex_lock(&lock);
    bool is_empty = return_block(slab, block);
    mutex_unlock(&lock);
    if (!is_empty)
        return;
    ASAN_UNPOISON_MEMORY_REGION(slab->memory, slab->capacity * slab->block_size);
    pages_free(slab->memory, slab->capacity * slab->block_size);
    free(slab);
}
