/* The definitions of routing and experts. */
#include "backend/ref/ref.h"

#include <math.h>

/* How many of `n` values come before value i: those that are greater, or equal and earlier. */
static size_t rank_of(const double *values, size_t n, size_t i)
{
    size_t rank = 0;
    for (size_t j = 0; j < n; j++)
        rank += values[j] > values[i] || (values[j] == values[i] && j < i);
    return rank;
}

/* A group's merit is the sum of its `counted` best scores. */
static void drop_worse_groups(const Routing *routing, size_t counted, double *ranked,
                              size_t n_experts, double *merits)
{
    size_t size = n_experts / routing->groups;
    for (size_t group = 0; group < routing->groups; group++) {
        const double *members = ranked + group * size;
        merits[group] = 0;
        for (size_t i = 0; i < size; i++)
            merits[group] += rank_of(members, size, i) < counted ? members[i] : 0;
    }
    for (size_t group = 0; group < routing->groups; group++)
        if (rank_of(merits, routing->groups, group) >= routing->chosen_groups)
            for (size_t i = 0; i < size; i++)
                ranked[group * size + i] = -INFINITY;
}

void ref_route(const Routing *routing, const float *logits, const float *bias, size_t n_experts,
               float *chosen, float *shares, double *sums)
{
    double *scores = sums, *ranked = scores + n_experts, total = 1e-20;
    for (size_t e = 0; e < n_experts; e++) {
        double odds = 0;
        for (size_t other = 0; other < n_experts; other++)
            odds += exp((double)logits[other] - logits[e]);
        scores[e] = routing->sigmoid ? ref_activate(ACT_SIGMOID, logits[e]) : 1 / odds;
        ranked[e] = fmax(scores[e] + (bias ? bias[e] : 0), -1e30); /* No NaN. */
    }
    drop_worse_groups(routing, bias ? 2 : 1, ranked, n_experts, ranked + n_experts);
    for (size_t e = 0; e < n_experts; e++) {
        size_t rank = rank_of(ranked, n_experts, e);
        if (rank < routing->chosen) {
            chosen[rank] = (float)e;
            total += scores[e];
        }
    }
    for (size_t i = 0; i < routing->chosen; i++)
        shares[i] =
            (float)(routing->scale * scores[(size_t)chosen[i]] / (routing->normalize ? total : 1));
}

void ref_experts(const Call *c)
{
    const MatmulOp *op = &c->op->matmul;
    const Weight *stack = op->matrix;
    bool shared_input = plan_width(c->program->base.plan, op->x) == stack->columns;
    for (size_t i = 0; i < c->width; i++) {
        size_t part = i / stack->rows;
        const float *row =
            ref_weight_row(c, stack, (size_t)ref_value(c, op->chosen)[part], i % stack->rows);
        const float *x = ref_value(c, op->x) + (shared_input ? 0 : part * stack->columns);
        c->out[i] = (float)ref_activate(op->activation, (float)ref_dot(row, x, stack->columns));
    }
}

void ref_combine(const Call *c)
{
    const CombineOp *op = &c->op->combine;
    const float *parts = ref_value(c, op->parts), *shares = ref_value(c, op->shares);
    size_t n_parts = plan_width(c->program->base.plan, op->shares);
    for (size_t i = 0; i < c->width; i++) {
        double sum = 0;
        for (size_t part = 0; part < n_parts; part++)
            sum += (double)shares[part] * parts[part * c->width + i];
        c->out[i] = (float)sum;
    }
}
