/* The reference backend: scalar C with double accumulators, one row at a time, on weights as the
 * file has them. It ignores the precision option, and is always exact. */
#ifndef BACKEND_REF_REF_H
#define BACKEND_REF_REF_H

#include "backend/backend.h"

typedef struct RefProgram {
    Program base;
    float *weight_row; /* Room for the widest row, decoded. */
    double *sums;      /* Room for the widest value. */
} RefProgram;

static inline float *ref_row(const RefProgram *program, Value x, size_t row)
{
    return (float *)program_buffer(&program->base, x) + row * plan_width(program->base.plan, x);
}

/* Computes one row of an op. Rows come in order. */
void ref_compute(const RefProgram *program, const Op *op, size_t row);

double ref_activate(Activation activation, double x);

#endif
