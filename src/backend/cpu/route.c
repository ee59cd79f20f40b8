#include "backend/cpu/route.h"

#include <math.h>
#include <string.h>

/* Finds the greatest value, and removes it from the running. */
static size_t take_best(const Kernels *kernels, float *values, size_t n, float *value)
{
    size_t best = kernels->argmax(values, n);
    *value = values[best];
    values[best] = -INFINITY;
    return best;
}

static void drop_worse_groups(const Kernels *kernels, const RouteOp *op, float *ranked,
                              size_t n_experts, float *merits)
{
    const Routing *routing = &op->routing;
    size_t size = n_experts / routing->groups;
    for (size_t group = 0; group < routing->groups; group++) {
        float *members = ranked + group * size, first;
        size_t best = take_best(kernels, members, size, &first);
        merits[group] =
            first + (op->bias && size > 1 ? members[kernels->argmax(members, size)] : 0);
        members[best] = first;
    }
    float merit;
    for (size_t i = 0; i < routing->chosen_groups; i++)
        take_best(kernels, merits, routing->groups, &merit);
    for (size_t group = 0; group < routing->groups; group++)
        for (size_t i = 0; i < size && merits[group] != -INFINITY; i++)
            ranked[group * size + i] = -INFINITY;
}

void route_score(const Kernels *kernels, const RouteOp *op, const float *logits, size_t n_experts,
                 float *scores)
{
    if (op->routing.sigmoid)
        kernels->activate(scores, logits, ACT_SIGMOID, n_experts);
    else
        kernels->softmax(scores, logits, n_experts);
}

void route_choose(const Kernels *kernels, const RouteOp *op, const float *scores, size_t n_experts,
                  float *chosen, float *scratch)
{
    float *ranked = scratch, rank;
    if (op->bias)
        kernels->add(ranked, scores, op->bias->data, n_experts);
    else
        memcpy(ranked, scores, n_experts * sizeof *ranked);
    if (op->routing.chosen_groups < op->routing.groups)
        drop_worse_groups(kernels, op, ranked, n_experts, ranked + n_experts);
    for (size_t i = 0; i < op->routing.chosen; i++)
        chosen[i] = (float)take_best(kernels, ranked, n_experts, &rank);
}

void route_share(const Kernels *kernels, const RouteOp *op, const float *scores,
                 const float *chosen, float *shares)
{
    const Routing *routing = &op->routing;
    float total = 1e-20f;
    for (size_t i = 0; i < routing->chosen; i++)
        total += shares[i] = scores[(size_t)chosen[i]];
    kernels->scale(shares, shares, routing->scale / (routing->normalize ? total : 1),
                   routing->chosen);
}
