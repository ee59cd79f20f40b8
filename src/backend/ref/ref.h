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

/* One row of one op. */
typedef struct Call {
    const RefProgram *program;
    const Op *op;
    const float *in[MAX_OPERANDS];
    const float *vector[MAX_OPERANDS]; /* The weights that are vectors. */
    float *out[MAX_OPERANDS];
    size_t width; /* Of out[0]. */
    const Span *span;
    size_t position;
} Call;

double ref_activate(Activation activation, double x);
double ref_dot(const float *a, const float *b, size_t n);

/* Decoded; it lasts until the next call. */
const float *ref_weight_row(const Call *c, const Weight *stack, size_t entry, size_t row);

static inline size_t ref_entry_offset(const Cache *cache, size_t index)
{
    return cache->offset +
           index * cache->heads * (cache->key_size + cache->value_size) * sizeof(float);
}

void ref_angles(const Call *c);
void ref_rope(const Call *c);
void ref_cache_write(const Call *c);
void ref_attend(const Call *c, size_t head);
void ref_attend_to_latent(const Call *c, size_t head);

void ref_convolve(const Call *c);
void ref_rwkv7_keys(const Call *c);
void ref_wkv_bonus(const Call *c);
void ref_recur(const Call *c, size_t head);

void ref_route(const Call *c);
void ref_experts(const Call *c);
void ref_combine(const Call *c);

#endif
