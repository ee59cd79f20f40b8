/* Memory straight from the system. */
#include "base/memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

void mem_trim(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

static size_t whole_pages(size_t size)
{
    return round_up(max_size(size, 1), (size_t)sysconf(_SC_PAGESIZE));
}

void *pages_alloc(size_t size)
{
    if (size > PTRDIFF_MAX / 2)
        return NULL;
    size = whole_pages(size);
    uint8_t *raw =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return NULL;
    size_t lead = -(uintptr_t)raw % HUGE_PAGE; /* Only aligned ranges get huge pages. */
    if (lead)
        munmap(raw, lead);
    munmap(raw + lead + size, HUGE_PAGE - lead);
    madvise(raw + lead, size, MADV_HUGEPAGE);
    return raw + lead;
}

void pages_free(void *pages, size_t size)
{
    if (pages)
        munmap(pages, whole_pages(size));
}
