#include "base/memory.h"

#include "base/poison.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { ARENA_BLOCK = 32 << 10 };

typedef struct ArenaBlock {
    struct ArenaBlock *older;
    alignas(max_align_t) unsigned char bytes[];
} ArenaBlock;

/* Leaves headroom, so that callers can round the total up. */
static bool total_size(size_t count, size_t size, size_t *total)
{
    return !__builtin_mul_overflow(count, size, total) && *total <= PTRDIFF_MAX / 2;
}

void *mem_alloc(size_t count, size_t size)
{
    size_t total;
    return total_size(count, size, &total) ? calloc(total ? total : 1, 1) : NULL;
}

void *mem_alloc_aligned(size_t count, size_t size)
{
    size_t total;
    if (!total_size(count, size, &total))
        return NULL;
    total = round_up(max_size(total, 1), CACHE_LINE);
    void *memory = aligned_alloc(CACHE_LINE, total);
    return memory ? memset(memory, 0, total) : NULL;
}

bool mem_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size)
{
    if (wanted <= *capacity)
        return true;
    size_t count = max_size(wanted, max_size(2 * *capacity, 16)), total;
    if (!total_size(count, item_size, &total))
        return false;
    void *array;
    memcpy(&array, items, sizeof array);
    array = realloc(array, total);
    if (!array)
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = count;
    return true;
}

char *mem_printf(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : malloc((size_t)length + 1);
    va_start(arguments, format);
    if (text)
        vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

void *arena_alloc(Arena *arena, size_t count, size_t size)
{
    size_t total;
    if (!total_size(count, size, &total))
        return NULL;
    total = round_up(total + POISON_GAP, alignof(max_align_t));
    if (!arena->newest || total > arena->capacity - arena->used) {
        size_t capacity = max_size(total, ARENA_BLOCK);
        ArenaBlock *block = calloc(1, sizeof *block + capacity);
        if (!block)
            return NULL;
        ASAN_POISON_MEMORY_REGION(block->bytes, capacity);
        block->older = arena->newest;
        *arena = (Arena){.newest = block, .capacity = capacity};
    }
    void *memory = arena->newest->bytes + arena->used;
    arena->used += total;
    ASAN_UNPOISON_MEMORY_REGION(memory, count * size);
    return memory;
}

char *arena_string(Arena *arena, const char *text, size_t length)
{
    char *copy = arena_alloc(arena, length + 1, 1);
    return copy && length ? memcpy(copy, text, length) : copy;
}

const char *arena_take(Arena *arena, char *string)
{
    const char *copy = string ? arena_string(arena, string, strlen(string)) : NULL;
    free(string);
    return copy;
}

void arena_free(Arena *arena)
{
    while (arena->newest) {
        ArenaBlock *older = arena->newest->older;
        free(arena->newest);
        arena->newest = older;
    }
    *arena = (Arena){0};
}
