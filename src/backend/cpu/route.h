/* One row of OP_ROUTE, in three parts, since hooks can come between them. */
#ifndef BACKEND_CPU_ROUTE_H
#define BACKEND_CPU_ROUTE_H

#include "backend/cpu/kernels.h"

void route_score(const Kernels *kernels, const RouteOp *op, const float *logits, size_t n_experts,
                 float *scores);

/* `scratch` holds two rows of scores. */
void route_choose(const Kernels *kernels, const RouteOp *op, const float *scores, size_t n_experts,
                  float *chosen, float *scratch);
void route_share(const Kernels *kernels, const RouteOp *op, const float *scores,
                 const float *chosen, float *shares);

#endif
