/* One head of a recurrence, for a step, a journal's replay, or a hook. */
#ifndef BACKEND_CPU_SCAN_H
#define BACKEND_CPU_SCAN_H

#include "backend/cpu/kernels.h"

/* Says where the rows of one of a recurrence's inputs begin. */
typedef Strided Locate(const void *context, Value x);

static inline Strided locate_column(Locate *locate, const void *context, Value x, size_t column)
{
    Strided rows = x ? locate(context, x) : (Strided){0};
    return (Strided){x ? rows.data + column : NULL, rows.stride};
}

/* `out` takes the results of all heads. The caller adds the state, and scratch of scan_scratch()
 * bytes. It is inline so that `locate` is too. */
static inline Scan scan_of_head(const RecurrenceOp *op, Locate *locate, const void *context,
                                Strided out, size_t n_tokens, size_t head)
{
    size_t key = head * op->key_heads / op->heads * op->key_size, value = head * op->value_size;
    return (Scan){
        .keys = op->key_size,
        .values = op->value_size,
        .n_tokens = n_tokens,
        .r = locate_column(locate, context, op->r, key),
        .log_decay = locate_column(locate, context, op->log_decay,
                                   op->rule & RULE_DECAY_PER_HEAD ? head : key),
        .k = locate_column(locate, context, op->k, key),
        .v = locate_column(locate, context, op->v, value),
        .rate = locate_column(locate, context, op->rate, op->rule & RULE_ERASE_KEY ? key : head),
        .erase_key = locate_column(locate, context, op->erase_key, key),
        .out = {out.data + value, out.stride},
    };
}

size_t scan_scratch(const Plan *plan, const Op *op);

static inline void scan_run(const Kernels *k, RecurrenceRule rule, const Scan *scan)
{
    (rule == RULE_WKV6     ? k->wkv6
     : rule == RULE_WKV7   ? k->wkv7
     : rule == RULE_KDA    ? k->kda
     : rule == RULE_MAMBA2 ? k->mamba2
                           : k->delta_rule)(scan);
}

#endif
