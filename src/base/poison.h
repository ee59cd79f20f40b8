/* AddressSanitizer sees memory that we divide up ourselves as one object, unless it is told more.
 */
#ifndef BASE_POISON_H
#define BASE_POISON_H

#ifdef SANITIZES_ADDRESSES
#include <sanitizer/asan_interface.h>
enum { POISON_GAP = 1 }; /* The least bytes to leave between two objects. */
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
enum { POISON_GAP = 0 };
#endif

#endif
