/* Blocks that are smaller than a huge page, but lie in huge pages. A reader that jumps about in
 * many of them then seldom waits for an address to be translated. Any thread may call these. */
#ifndef BASE_SLABS_H
#define BASE_SLABS_H

#include <stddef.h>

typedef struct Slab Slab;

/* Returns a zeroed block, aligned to a cache line, and the slab that it must go back to; or NULL.
 * `size` is at least that of a pointer. A slab is made only when those for this size are full, and
 * is freed with its last block. */
void *slab_take(size_t size, Slab **slab);
void slab_give_back(Slab *slab, void *block);

#endif
