/* Sizes and magnitudes of published models, at which kernels take paths that small cases do not. */
#include "large_cases.h"

#include "rig.h"

#include <math.h>

static Value wide_matmul(Rig *rig, Shape s)
{
    Value x = rig_input(rig, s.size, 0, 1);
    return op_matmul(&rig->plan, rig_matrix(rig, s.other, s.size, s.variant), x);
}

/* A squared ReLU passes the range of F16. */
static Value hot_matmul(Rig *rig, Shape s)
{
    Value x = op_activate(&rig->plan, ACT_RELU_SQUARED, rig_input(rig, s.size, 0, 2000));
    return op_matmul(&rig->plan, rig_matrix(rig, s.other, s.size, s.variant), x);
}

static Value grouped_heads(Rig *rig, Shape s)
{
    size_t kv_heads = s.other;
    Value q = rig_input(rig, s.heads * s.size, 0, 3), k = rig_input(rig, kv_heads * s.size, 0, 3);
    Value v = rig_input(rig, kv_heads * s.size, 0, 1);
    return op_attention(&rig->plan, q, k, v, s.heads, kv_heads, 1 / sqrtf((float)s.size));
}

/* A latent of `size`, `other` rotated dimensions, and at `fast` a cache of type `variant`. */
static Value latent_heads(Rig *rig, Shape s)
{
    enum { HEAD_SIZE = 16 };
    if (rig->device.precision == GANDER_PRECISION_FAST)
        rig->device.cache_type = s.variant;
    LatentInputs x = {rig_input(rig, s.heads * HEAD_SIZE, 0, 1)};
    x.rotated_q = rig_input(rig, s.heads * s.other, 0, 3);
    x.latent = rig_input(rig, s.size, 0, 1);
    x.rotated_k = rig_input(rig, s.other, 0, 1);
    x.query_to_latent = rig_stack(rig, s.heads, s.size, HEAD_SIZE, TYPE_F16);
    x.latent_to_value = rig_stack(rig, s.heads, HEAD_SIZE, s.size, TYPE_F16);
    return op_latent_attention(&rig->plan, &x, 1 / sqrtf((float)(s.size + s.other)));
}

void check_large_cases(Check *c)
{
    static const Case cases[] = {
        {"large: wide matmul", wide_matmul, {1, 8203, 5, TYPE_F16}, 6},
        {"large: wide matmul", wide_matmul, {1, 25088, 3, TYPE_Q4_K}, 6, 2e-4},
        {"large: tall matmul", wide_matmul, {1, 32, 1100, TYPE_Q8_0}, 6, 2e-4},
        {"large: long matmul", wide_matmul, {1, 200, 132, TYPE_BF16}, 75},
        {"large: hot matmul", hot_matmul, {1, 96, 40, TYPE_F16}, 12},
        {"large: heads of 128", grouped_heads, {4, 128, 2}, 40},
        {"large: heads of 256", grouped_heads, {2, 256, 1}, 40},
        {"large: heads of 512", grouped_heads, {2, 512, 1}, 35},
        {"large: many heads", grouped_heads, {16, 8, 2}, 70},
        {"large: latent of 512", latent_heads, {3, 512, 64, TYPE_F16}, 40},
        {"large: 8-bit latent", latent_heads, {2, 152, 8, TYPE_Q8_0}, 40, 5e-4},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        c->check_case(c, &cases[i]);
}
