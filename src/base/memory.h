/* Allocation that checks its arithmetic. Every function returns NULL or false when it fails. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include "base/error.h"

#include <stdlib.h>

enum { CACHE_LINE = 64 };

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t divide_up(size_t n, size_t unit)
{
    return (n + unit - 1) / unit;
}

static inline size_t round_up(size_t n, size_t unit)
{
    return divide_up(n, unit) * unit;
}

/* Zeroed, and not NULL for a count of 0. Released with free(). */
void *mem_alloc(size_t count, size_t size);

/* The same, aligned to a cache line. */
void *mem_alloc_aligned(size_t count, size_t size);

/* Makes room for `wanted` items in the array that `items` points to, doubling so that appending
 * is linear. New room is not zeroed. After a failure the array is as it was. */
bool mem_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size);
/* NOLINTBEGIN(bugprone-sizeof-expression): the items may be pointers. */
#define RESERVE(items, capacity, wanted) \
    mem_reserve((void *)&(items), &(capacity), wanted, sizeof *(items))
/* NOLINTEND(bugprone-sizeof-expression) */

/* A formatted string, released with free(). */
char *mem_printf(const char *format, ...) PRINTF_LIKE(1);

/* Gives freed memory back to the system. After many small blocks, free() alone does not. */
void mem_trim(void);

/* Zeroed pages straight from the system, huge ones where it gives them. They take no memory until
 * touched. For weights and activations. */
void *pages_alloc(size_t size);
void pages_free(void *pages, size_t size);

/* Many allocations with one lifetime. A zeroed Arena is empty. */
typedef struct Arena {
    struct ArenaBlock *newest;
    size_t used, capacity; /* Of the newest block. */
} Arena;

void *arena_alloc(Arena *arena, size_t count, size_t size);        /* Zeroed. */
char *arena_string(Arena *arena, const char *text, size_t length); /* A copy that ends in NUL. */
void arena_free(Arena *arena);

/* Moves a string from the heap into the arena. A NULL string gives NULL. */
const char *arena_take(Arena *arena, char *string);

/* As qsort(), for an order that depends on `context`. */
void sort_with(void *items, size_t count, size_t size,
               int (*compare)(const void *a, const void *b, void *context), void *context);

/* Where the first `count` items end. An array that has never grown is NULL, and C allows neither
 * adding 0 to that nor comparing it with <, so a loop over one runs while `item != END_OF(...)`. */
#define END_OF(items, count) ((count) ? (items) + (count) : (items))

#endif
