/* The reference backend: scalar C with double accumulators, one row at a time, on weights as the
 * file has them. It ignores the precision option, and is always exact. */
#ifndef BACKEND_REF_REF_H
#define BACKEND_REF_REF_H

#include "backend/backend.h"

typedef struct RefProgram {
    Program base;
    float *weight_row; /* Room for the widest row, decoded. */
    double *sums;      /* Room for three of the widest value. */
} RefProgram;

static inline float *ref_row(const RefProgram *program, Value x, size_t row)
{
    return (float *)program_buffer(&program->base, x) + row * plan_width(program->base.plan, x);
}

/* Computes one row of an op. Rows come in order. */
void ref_compute(const RefProgram *program, const Op *op, size_t row);

double ref_activate(Activation activation, double x);
double ref_dot(const float *a, const float *b, size_t n);

/* A page of a cache holds each position's keys and then its values, as floats. */
static inline size_t ref_entry_offset(const Cache *cache, size_t index)
{
    return cache->offset + index * entry_floats(cache) * sizeof(float);
}

void ref_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                     const float *keys, const float *values);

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
