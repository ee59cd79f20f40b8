/* The reference backend: scalar C with double accumulators, one row at a time, on weights as the
 * file has them. It ignores the precision option, and is always exact. */
#ifndef BACKEND_REF_REF_H
#define BACKEND_REF_REF_H

#include "backend/backend.h"

double ref_activate(Activation activation, double x);
double ref_dot(const float *a, const float *b, size_t n);

/* The next four take plain rows, so that a replay and the mock GPU can use them too. The first two
 * compute one head of `n` numbers. */
void ref_rwkv7_keys(float *write_key, float *erase_key, const float *k, const float *rate,
                    const float *k_k, const float *k_a, size_t n);
void ref_wkv_bonus(float *out, const float *r, const float *k, const float *v, const float *bonus,
                   size_t n);

/* One token's operands, for all heads. */
typedef struct RecurrenceRow {
    const float *r, *log_decay, *k, *v, *rate, *erase_key;
    float *out;
} RecurrenceRow;

/* `states` are those of all heads, and `sums` has room for two keys. */
void ref_recur(const RecurrenceOp *op, const RecurrenceRow *x, float *states, size_t head,
               double *sums);

/* `sums` has room for three times `n_experts`. */
void ref_route(const Routing *routing, const float *logits, const float *bias, size_t n_experts,
               float *chosen, float *shares, double *sums);

#endif
