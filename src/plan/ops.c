#include "plan/ops.h"

#include <stdio.h>

enum { LONGEST_NAME = 96 };

static Value record(Plan *p, Op op, size_t width)
{
    op.out[0] = plan_add_value(p, width);
    plan_add_op(p, &op);
    return op.out[0];
}

static Value record_elementwise(Plan *p, Op op)
{
    return record(p, op, plan_width(p, op.in[0]));
}

static const char *keep_name(Plan *p, const char *name, int length)
{
    const char *kept = arena_string(&p->names, name, (size_t)length);
    p->out_of_memory |= !kept;
    return kept;
}

/* Gives the sequence a recurrent tensor, and returns its offset in the slot. */
static size_t add_slot_tensor(Plan *p, const char *name, gander_tensor tensor)
{
    char full[LONGEST_NAME];
    tensor.name = keep_name(p, full, snprintf(full, sizeof full, "%s.%zu", name, p->layer));
    size_t offset = p->slot_floats, floats = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        floats *= tensor.shape[i];
    p->slot_floats += round_up(floats, CACHE_LINE / sizeof(float));
    p->out_of_memory |= !RESERVE(p->slot_tensors, p->slot_tensor_capacity, p->n_slot_tensors + 1);
    if (!p->out_of_memory)
        p->slot_tensors[p->n_slot_tensors++] = (SlotTensor){tensor, offset};
    return offset;
}

static Value add_point(Plan *p, const char *name, Value x, gander_tensor point)
{
    char full[LONGEST_NAME];
    int length = p->layer == NO_LAYER
                     ? snprintf(full, sizeof full, "%s", name)
                     : snprintf(full, sizeof full, "blocks.%zu.%s", p->layer, name);
    point.name = keep_name(p, full, length);
    p->out_of_memory |= !RESERVE(p->points, p->point_capacity, p->n_points + 1);
    if (p->out_of_memory)
        return x;
    size_t index = p->n_points++;
    p->points[index] = point;
    if (!p->hooked || !p->hooked[index])
        return x;
    return record_elementwise(p, (Op){OP_TAP, .in = {x}, .slot = index});
}

Value tap(Plan *p, const char *name, Value x)
{
    return add_point(p, name, x, (gander_tensor){.rank = 1, .shape = {plan_width(p, x)}});
}

Value tap_heads(Plan *p, const char *name, Value x, size_t heads)
{
    size_t size = plan_width(p, x) / heads;
    return add_point(p, name, x, (gander_tensor){.rank = 2, .shape = {heads, size}});
}

Value op_embed(Plan *p, const Weight *table)
{
    return record(p, (Op){OP_EMBED, .weight = {table}}, table->columns);
}

Value op_matmul(Plan *p, const Weight *matrix, Value x)
{
    return record(p, (Op){OP_MATMUL, .in = {x}, .weight = {matrix}}, matrix->rows);
}

Value op_bias(Plan *p, Value x, const Weight *bias)
{
    return bias ? record_elementwise(p, (Op){OP_BIAS, .in = {x}, .weight = {bias}}) : x;
}

Value op_activate(Plan *p, Activation activation, Value x)
{
    if (activation == ACT_NONE)
        return x;
    return record_elementwise(p, (Op){OP_ACTIVATE, .in = {x}, .activation = activation});
}

Value op_add(Plan *p, Value a, Value b)
{
    return record_elementwise(p, (Op){OP_ADD, .in = {a, b}});
}

Value op_multiply(Plan *p, Value a, Value b)
{
    return record_elementwise(p, (Op){OP_MULTIPLY, .in = {a, b}});
}

Value op_lerp(Plan *p, Value from, Value to, Value fraction)
{
    return record_elementwise(p, (Op){OP_LERP, .in = {from, to, fraction}});
}

static Value record_norm(Plan *p, OpKind kind, Value x, Norm norm, size_t heads, float epsilon)
{
    Op op = {kind, .in = {x}, .weight = {norm.gain, norm.bias}, .heads = heads, .scalar = epsilon};
    return record_elementwise(p, op);
}

Value op_rms_norm(Plan *p, Value x, Norm norm, float epsilon)
{
    return record_norm(p, OP_RMS_NORM, x, norm, 1, epsilon);
}

Value op_layer_norm(Plan *p, Value x, Norm norm, float epsilon)
{
    return record_norm(p, OP_LAYER_NORM, x, norm, 1, epsilon);
}

Value op_group_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon)
{
    return record_norm(p, OP_LAYER_NORM, x, norm, heads, epsilon);
}

void op_shift_mix(Plan *p, const char *name, Value x, const Weight *const *mixes, size_t n,
                  Value *mixed)
{
    size_t width = plan_width(p, x);
    Op op = {OP_SHIFT_MIX, .in = {x}};
    op.slot = add_slot_tensor(p, name, (gander_tensor){.rank = 1, .shape = {width}});
    for (size_t i = 0; i < n; i++) {
        op.weight[i] = mixes[i];
        op.out[i] = mixed[i] = plan_add_value(p, width);
    }
    plan_add_op(p, &op);
}

Value op_angles(Plan *p, const Weight *frequencies, float amplitude)
{
    Op op = {OP_ANGLES, .weight = {frequencies}, .scalar = amplitude};
    return record(p, op, 2 * frequencies->columns);
}

Value op_rope(Plan *p, Value x, Value angles, size_t heads)
{
    return record_elementwise(p, (Op){OP_ROPE, .in = {x, angles}, .heads = heads});
}

/* Two ops, so that the last layer can cache every token but attend only for those wanted. */
Value op_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads, float scale)
{
    Cache cache = {kv_heads, plan_width(p, k) / kv_heads, plan_width(p, v) / kv_heads};
    size_t slot = p->n_caches;
    p->out_of_memory |= !RESERVE(p->caches, p->cache_capacity, slot + 1);
    if (!p->out_of_memory)
        p->caches[p->n_caches++] = cache;
    Value written = record(p, (Op){OP_CACHE_WRITE, .in = {k, v}, .slot = slot}, 0);
    Op op = {OP_ATTENTION, .in = {q, written}, .heads = heads, .slot = slot, .scalar = scale};
    return record(p, op, heads * cache.value_size);
}

void op_rwkv7_keys(Plan *p, Wkv7Inputs *x, const Weight *k_k, const Weight *k_a, size_t heads)
{
    Op op = {OP_RWKV7_KEYS, .in = {x->k, x->a}, .weight = {k_k, k_a}, .heads = heads};
    op.out[1] = x->erase_key = plan_add_value(p, plan_width(p, x->k));
    x->k = record_elementwise(p, op);
}

Value op_wkv7(Plan *p, const Wkv7Inputs *x, size_t heads)
{
    size_t size = plan_width(p, x->r) / heads;
    Op op = {OP_WKV7, .in = {x->r, x->log_decay, x->k, x->v, x->erase_key, x->a}, .heads = heads};
    op.slot = add_slot_tensor(p, "state", (gander_tensor){.rank = 3, .shape = {heads, size, size}});
    return record_elementwise(p, op);
}

Value op_wkv_bonus(Plan *p, Value r, Value k, Value v, const Weight *r_k, size_t heads)
{
    Op op = {OP_WKV_BONUS, .in = {r, k, v}, .weight = {r_k}, .heads = heads};
    return record_elementwise(p, op);
}
