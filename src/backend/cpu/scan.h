/* One head of a recurrence, for a step, a journal's replay, or a hook. */
#ifndef BACKEND_CPU_SCAN_H
#define BACKEND_CPU_SCAN_H

#include "backend/cpu/kernels.h"

/* `rows` has where the op's inputs begin, for all heads, and then its result. The caller adds the
 * state, and scratch of scan_scratch() bytes. */
Scan scan_of_head(const Plan *plan, const Op *op, const Strided rows[MAX_OPERANDS + 1],
                  size_t n_tokens, size_t head);
size_t scan_scratch(const Plan *plan, const Op *op);

static inline void scan_run(const Kernels *k, const Op *op, const Scan *scan)
{
    (op->kind == OP_WKV6 ? k->wkv6 : op->kind == OP_WKV7 ? k->wkv7 : k->delta_rule)(scan);
}

#endif
