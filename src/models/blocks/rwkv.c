#include "models/blocks/rwkv.h"

#include "models/settings.h"

Value low_rank(Plan *p, LowRank w, Value x, Activation inner, Activation outer)
{
    Value narrow = op_activate(p, inner, op_matmul(p, w.down, x));
    return op_activate(p, outer, op_bias(p, op_matmul(p, w.up, narrow), w.bias));
}

Value squared_relu_network(Plan *p, const Weight *up, const Weight *down, Value x)
{
    Value pre = tap(p, "mlp.hook_pre", op_matmul(p, up, x));
    Value post = tap(p, "mlp.hook_post", op_activate(p, ACT_RELU_SQUARED, pre));
    return op_matmul(p, down, post);
}

void tap_recurrence(Plan *p, Recurrence *in, size_t heads)
{
    in->r = tap_heads(p, "linear_attn.hook_r", in->r, heads);
    in->k = tap_heads(p, "linear_attn.hook_k", in->k, heads);
    in->v = tap_heads(p, "linear_attn.hook_v", in->v, heads);
    in->log_decay = tap_heads(p, "linear_attn.hook_log_decay", in->log_decay, heads);
}

/* Shapes are more reliable than settings here, and a bare file has only those. */
gander_status rwkv_configure_heads(Network *n, const Tensor *by_head, gander_error *err)
{
    size_t *size = &n->dims[DIM_HEAD_SIZE], divisor = 8;
    *size = 64;
    TRY(setting_count(n, NULL, find_setting(n, NULL, "head_size") ? "head_size" : "head_dim", size,
                      err));
    if (by_head && by_head->rank == 2)
        *size = by_head->shape[1];
    TRY(setting_count(n, "wkv.head_size", NULL, size, err));
    TRY(setting_count(n, NULL, "head_size_divisor", &divisor, err));
    n->group_epsilon = 1e-5f * (float)divisor * (float)divisor;
    n->context = 0;
    note_size(n, "context_length", 1 << 20);
    note_size(n, "attention.head_count", 0);
    return GANDER_OK;
}

gander_status rwkv_complete(Network *n, gander_error *err)
{
    if (n->dims[DIM_WIDTH] % n->dims[DIM_HEAD_SIZE])
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "a width of %zu does not divide into heads of %zu; " CORRECT_SETTINGS,
                    n->dims[DIM_WIDTH], n->dims[DIM_HEAD_SIZE]);
    n->dims[DIM_HEADS] = n->dims[DIM_WIDTH] / n->dims[DIM_HEAD_SIZE];
    return GANDER_OK;
}
