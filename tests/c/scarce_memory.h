/* Makes one chosen allocation fail. Include it once in a test program. */
#ifndef TESTS_SCARCE_MEMORY_H
#define TESTS_SCARCE_MEMORY_H

#include "gander/base.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

/* The allocator is replaced for the whole program, so that json-c feels a shortage too.
 * The real one is a sanitizer's if there is one, and otherwise glibc's. */
#define BEFORE_SANITIZERS __attribute__((no_sanitize("address", "undefined", "thread")))

static long allocations_until_failure; /* On the main thread; 0 for never. */

/* These are only counted: a sanitizer allocates as each thread starts, and aborts if it cannot. */
static _Atomic long allocations_on_other_threads;

BEFORE_SANITIZERS static bool allocation_fails(void)
{
    if (!allocations_until_failure)
        return false;
    static _Thread_local bool is_main; /* Asking takes longer than allocating. */
    if (!is_main && !(is_main = gettid() == getpid())) {
        allocations_on_other_threads++;
        return false;
    }
    bool fails = --allocations_until_failure == 0;
    if (fails)
        errno = ENOMEM;
    return fails;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the lists bring their own. */
#define REPLACE(name, parameters, arguments)                                           \
    void *__libc_##name parameters;                                                    \
    void *__interceptor_##name parameters __attribute__((weak));                       \
    GANDER_API BEFORE_SANITIZERS void *name parameters                                 \
    {                                                                                  \
        if (allocation_fails())                                                        \
            return NULL;                                                               \
        return (__interceptor_##name ? __interceptor_##name : __libc_##name)arguments; \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
REPLACE(malloc, (size_t size), (size))
REPLACE(calloc, (size_t count, size_t size), (count, size))
REPLACE(realloc, (void *memory, size_t size), (memory, size))
REPLACE(memalign, (size_t alignment, size_t size), (alignment, size))

GANDER_API BEFORE_SANITIZERS void *aligned_alloc(size_t alignment, size_t size)
{
    return memalign(alignment, size);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

#endif
