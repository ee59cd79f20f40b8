#include "plan/ops.h"

static Value record(Plan *p, Op op, size_t width)
{
    op.out[0] = plan_add_value(p, width);
    plan_add_op(p, &op);
    return op.out[0];
}

/* The result is as wide as the op's first input. */
static Value record_elementwise(Plan *p, Op op)
{
    return record(p, op, plan_width(p, op.inputs[0]));
}

/* Gives the sequence a recurrent tensor, and returns its place in the slot. */
static SlotRange add_slot_tensor(Plan *p, const char *name, gander_tensor tensor)
{
    tensor.name = plan_name(p, "%s.%zu", name, p->layer);
    size_t offset = p->slot_floats, floats = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        floats *= tensor.shape[i];
    p->slot_floats += round_up(floats, SLOT_ALIGNMENT);
    p->out_of_memory |= !RESERVE(p->slot_tensors, p->slot_tensor_capacity, p->n_slot_tensors + 1);
    if (!p->out_of_memory)
        p->slot_tensors[p->n_slot_tensors++] = (SlotTensor){tensor, offset};
    return (SlotRange){offset, floats};
}

Value op_embed(Plan *p, const Weight *table)
{
    return record(p, (Op){OP_EMBED, .embed = {table}}, table->columns);
}

Value op_matmul(Plan *p, const Weight *matrix, Value x)
{
    return record(p, (Op){OP_MATMUL, .matmul = {x, .matrix = matrix}}, matrix->rows);
}

Value op_bias(Plan *p, Value x, const Weight *bias)
{
    return bias ? record_elementwise(p, (Op){OP_BIAS, .by_vector = {x, bias}}) : x;
}

Value op_scale(Plan *p, Value x, const Weight *factors)
{
    return factors ? record_elementwise(p, (Op){OP_SCALE, .by_vector = {x, factors}}) : x;
}

Value op_activate(Plan *p, Activation activation, Value x)
{
    if (activation == ACT_NONE)
        return x;
    return record_elementwise(p, (Op){OP_ACTIVATE, .activate = {x, activation}});
}

Value op_add(Plan *p, Value a, Value b)
{
    return record_elementwise(p, (Op){OP_ADD, .binary = {a, b}});
}

Value op_multiply(Plan *p, Value a, Value b)
{
    return record_elementwise(p, (Op){OP_MULTIPLY, .binary = {a, b}});
}

Value op_lerp(Plan *p, Value from, Value to, Value fraction)
{
    return record_elementwise(p, (Op){OP_LERP, .lerp = {from, to, fraction}});
}

Value op_tile_heads(Plan *p, Value x, size_t heads, size_t key_heads)
{
    return record_elementwise(p, (Op){OP_TILE_HEADS, .tile_heads = {x, heads, key_heads}});
}

static Value record_norm(Plan *p, OpKind kind, Value x, Norm norm, size_t heads, float epsilon)
{
    return record_elementwise(p, (Op){kind, .norm = {x, norm.gain, norm.bias, heads, epsilon}});
}

Value op_rms_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon)
{
    return record_norm(p, OP_RMS_NORM, x, norm, heads, epsilon);
}

Value op_layer_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon)
{
    return record_norm(p, OP_LAYER_NORM, x, norm, heads, epsilon);
}

void op_shift_mix(Plan *p, const char *name, Value x, const Weight *const *mixes, size_t n,
                  Value *mixed)
{
    size_t width = plan_width(p, x);
    Op op = {OP_SHIFT_MIX, .shift_mix = {x}};
    op.slot = add_slot_tensor(p, name, (gander_tensor){.rank = 1, .shape = {width}});
    for (size_t i = 0; i < n; i++) {
        op.shift_mix.mixes[i] = mixes[i];
        op.out[i] = mixed[i] = plan_add_value(p, width);
    }
    plan_add_op(p, &op);
}

Value op_angles(Plan *p, const Weight *frequencies, float amplitude)
{
    return record(p, (Op){OP_ANGLES, .angles = {frequencies, amplitude}}, 2 * frequencies->columns);
}

Value op_rope(Plan *p, Value x, Value angles, size_t heads)
{
    return record_elementwise(p, (Op){OP_ROPE, .rope = {x, angles, heads}});
}

/* Gives an attention its cache, and records the write. That is an op of its own so that the last
 * layer can cache every token, but attend only for those whose logits are wanted. */
static void write_cache(Plan *p, AttentionOp *attention, Value k, Value v, size_t heads)
{
    bool latent = attention->to_latent;
    attention->cache = p->n_caches;
    p->out_of_memory |= !RESERVE(p->caches, p->cache_capacity, p->n_caches + 1);
    Cache cache = {
        heads,         plan_width(p, k) / heads, plan_width(p, v) / heads, latent, p->layer,
        p->cache_group};
    p->n_cache_groups = max_size(p->n_cache_groups, cache.group + 1);
    cache.names[0] = plan_name(p, "%s.%zu", latent ? "latent" : "keys", p->layer);
    cache.names[1] = plan_name(p, "%s.%zu", latent ? "rotated_keys" : "values", p->layer);
    if (!p->out_of_memory)
        p->caches[p->n_caches++] = cache;
    attention->cache_write =
        record(p, (Op){OP_CACHE_WRITE, .cache_write = {k, v, attention->cache}}, 0);
}

Value op_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads, float scale)
{
    Op op = {OP_ATTENTION, .attention = {q, .heads = heads, .scale = scale}};
    write_cache(p, &op.attention, k, v, kv_heads);
    record(p, op, heads * (plan_width(p, v) / kv_heads));
    return tap_attention(p);
}

Value op_latent_attention(Plan *p, const LatentInputs *x, float scale)
{
    const Weight *to_value = x->latent_to_value;
    Op op = {OP_LATENT_ATTENTION,
             .attention = {x->q, .rotated_queries = x->rotated_q, x->query_to_latent, to_value,
                           .heads = to_value->count, scale}};
    write_cache(p, &op.attention, x->latent, x->rotated_k, 1);
    record(p, op, to_value->count * to_value->rows);
    return tap_attention(p);
}

void note_cache_rotation(Plan *p, const Weight *frequencies)
{
    if (!p->out_of_memory)
        p->caches[p->n_caches - 1].frequencies = frequencies;
}

Value op_convolve(Plan *p, const char *name, Value x, const Weight *taps, const Weight *bias,
                  Activation activation)
{
    gander_tensor window = {.rank = 2, .shape = {taps->rows - 1, taps->columns}};
    Op op = {OP_CONVOLVE, .convolve = {x, taps, bias, activation}};
    op.slot = add_slot_tensor(p, name, window);
    return record_elementwise(p, op);
}

void op_rwkv7_keys(Plan *p, Recurrence *x, const Weight *k_k, const Weight *k_a, size_t heads)
{
    Op op = {OP_RWKV7_KEYS, .rwkv7_keys = {x->k, x->rate, k_k, k_a, heads}};
    op.out[OUT_ERASE_KEY] = x->erase_key = plan_add_value(p, plan_width(p, x->k));
    x->k = record_elementwise(p, op);
}

static Value record_recurrence(Plan *p, RecurrenceRule rule, const Recurrence *x, size_t heads,
                               size_t key_heads)
{
    size_t key_size = plan_width(p, x->k) / key_heads, value_size = plan_width(p, x->v) / heads;
    Op op = {OP_RECURRENCE, .recurrence = {x->r, x->log_decay, x->k, x->v, x->rate, x->erase_key,
                                           rule, heads, key_heads, key_size, value_size}};
    op.slot = add_slot_tensor(p, "state",
                              (gander_tensor){.rank = 3, .shape = {heads, key_size, value_size}});
    size_t probe = tap_recurrence_in(p, &op);
    record(p, op, heads * value_size);
    return tap_recurrence_out(p, probe);
}

Value op_wkv6(Plan *p, const Recurrence *x, size_t heads)
{
    return record_recurrence(p, RULE_WKV6, x, heads, heads);
}

Value op_wkv7(Plan *p, const Recurrence *x, size_t heads)
{
    return record_recurrence(p, RULE_WKV7, x, heads, heads);
}

Value op_delta_rule(Plan *p, const Recurrence *x, size_t heads, size_t key_heads)
{
    return record_recurrence(p, RULE_GATED_DELTA, x, heads, key_heads);
}

Value op_wkv_bonus(Plan *p, const Recurrence *x, const Weight *bonus, size_t heads)
{
    return record_elementwise(p, (Op){OP_WKV_BONUS, .wkv_bonus = {x->r, x->k, x->v, bonus, heads}});
}

Value op_route(Plan *p, Value logits, const Weight *bias, Routing routing, Value *shares)
{
    Op op = {OP_ROUTE, .route = {logits, bias, routing}};
    op.out[OUT_SHARES] = plan_add_value(p, routing.chosen);
    record(p, op, routing.chosen);
    return tap_router(p, shares);
}

Value op_experts(Plan *p, const Weight *matrices, Value x, Value chosen)
{
    Op op = {OP_EXPERTS, .matmul = {x, .chosen = chosen, .matrix = matrices}};
    return record(p, op, plan_width(p, chosen) * matrices->rows);
}

Value op_combine(Plan *p, Value parts, Value shares)
{
    size_t width = plan_width(p, parts) / max_size(plan_width(p, shares), 1);
    return record(p, (Op){OP_COMBINE, .combine = {parts, shares}}, width);
}
