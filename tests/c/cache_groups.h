/* Lets a test deal any model's caches into several groups, as a model would that had layers with
 * different lifetimes. Include it once, in a program that is linked with --wrap=op_attention. */
#ifndef TESTS_CACHE_GROUPS_H
#define TESTS_CACHE_GROUPS_H

#include "plan/ops.h"

/* It must stay the same while a model is open, since a runner records the plan again. */
static size_t n_cache_groups = 1;

typedef Value RecordAttention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads,
                              float scale);
RecordAttention real_attention __asm__("__real_op_attention");
RecordAttention grouped_attention __asm__("__wrap_op_attention");

Value grouped_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads,
                        float scale)
{
    p->cache_group = p->n_caches % n_cache_groups;
    return real_attention(p, q, k, v, heads, kv_heads, scale);
}

#endif
