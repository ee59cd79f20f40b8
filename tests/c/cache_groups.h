/* Lets a test deal any model's caches into several groups, as a model would that had layers with
 * different lifetimes. Include it once, in a program that is linked with --wrap=op_cache. */
#ifndef TESTS_CACHE_GROUPS_H
#define TESTS_CACHE_GROUPS_H

#include "plan/ops.h"

/* It must stay the same while a model is open, since a runner records the plan again. */
static size_t n_cache_groups = 1;

typedef Cached RecordCache(Plan *p, Value k, Value v, size_t kv_heads, size_t window);
RecordCache real_cache __asm__("__real_op_cache");
RecordCache grouped_cache __asm__("__wrap_op_cache");

Cached grouped_cache(Plan *p, Value k, Value v, size_t kv_heads, size_t window)
{
    p->cache_group = p->n_caches % n_cache_groups;
    return real_cache(p, k, v, kv_heads, window);
}

#endif
