/* Recording ops, and the taps that look into them. */
#include "plan/ops.h"

#include <stdio.h>

/* ---- Taps ---- */

/* An axis of length 0 is the last, unless it is over keys. */
typedef struct Axes {
    size_t length[3];
} Axes;

static size_t add_point(Plan *p, const char *name, Axes axes, unsigned flags)
{
    if (p->hides_points)
        return NO_POINT;
    gander_point point = {
        .token = {.element = flags & INTEGERS ? GANDER_I32 : GANDER_F32},
        .layer = p->layer,
        .has_heads = flags & BY_HEADS,
        .heads_first = (flags & HEADS_FIRST) == HEADS_FIRST,
        .over_keys = flags & OVER_KEYS,
        .writable = !(flags & READ_ONLY),
        .on_request = flags & ON_REQUEST,
        .stepwise = flags & STEPWISE,
        .in_encoder = p->in_encoder,
        .over_source = (flags & OVER_SOURCE) == OVER_SOURCE,
    };
    point.token.name = p->layer == NO_LAYER ? plan_name(p, "%s", name)
                                            : plan_name(p, "%s.%zu.%s", p->stack, p->layer, name);
    for (size_t i = 0; i < COUNT_OF(axes.length) && axes.length[i]; i++)
        point.token.shape[point.token.rank++] = axes.length[i];
    point.token.rank += point.over_keys;
    p->out_of_memory |= !RESERVE(p->points, p->point_capacity, p->n_points + 1);
    if (p->out_of_memory)
        return NO_POINT;
    p->points[p->n_points] = point;
    return p->n_points++;
}

static Probe new_probe(ProbeKind kind, Op op)
{
    Probe probe = {kind, .op = op};
    for (size_t i = 0; i < MAX_PROBE_POINTS; i++)
        probe.points[i] = NO_POINT;
    return probe;
}

/* Once memory has run out, an op of zeros stands in, since nothing more is recorded. */
static Op last_op(const Plan *p)
{
    static const Op none;
    return p->out_of_memory ? none : p->ops[p->n_ops - 1];
}

static bool is_hooked(const Plan *p, const Probe *probe)
{
    for (size_t i = 0; p->hooked && i < MAX_PROBE_POINTS; i++)
        if (probe->points[i] != NO_POINT && p->hooked[probe->points[i]])
            return true;
    return false;
}

/* Replaces `values`, which end at NO_VALUE, with the tap's copies. */
static void record_tap(Plan *p, const Probe *probe, TapAccess access, Value values[MAX_OPERANDS])
{
    if (!is_hooked(p, probe))
        return;
    p->out_of_memory |= !RESERVE(p->probes, p->probe_capacity, p->n_probes + 1);
    if (p->out_of_memory)
        return;
    Op op = {OP_TAP, .tap = {.probe = p->n_probes, .access = access}};
    p->probes[p->n_probes++] = *probe;
    for (size_t i = 0; i < MAX_OPERANDS && values[i]; i++) {
        op.tap.values[i] = values[i];
        op.out[i] = values[i] = plan_add_value(p, plan_width(p, values[i]));
    }
    plan_add_op(p, &op);
}

static Value tap_value(Plan *p, const char *name, Value x, Axes axes, unsigned flags)
{
    Probe probe = new_probe(PROBE_VALUE, (Op){0});
    probe.points[0] = add_point(p, name, axes, flags);
    Value values[MAX_OPERANDS] = {x};
    record_tap(p, &probe, (TapAccess){0}, values);
    return values[0];
}

/* A port is a plan's named input or output. For an input, `x` is NO_VALUE. */
static Value record_port(Plan *p, const char *name, Value x, size_t width)
{
    Probe probe = new_probe(PROBE_PORT, (Op){0});
    probe.port = name;
    p->out_of_memory |= !RESERVE(p->probes, p->probe_capacity, p->n_probes + 1);
    if (p->out_of_memory)
        return NO_VALUE;
    Op op = {OP_TAP, .tap = {{x}, p->n_probes}, .out = {plan_add_value(p, width)}};
    p->probes[p->n_probes++] = probe;
    plan_add_op(p, &op);
    return op.out[0];
}

Value plan_input(Plan *p, const char *name, size_t width)
{
    return record_port(p, name, NO_VALUE, width);
}

void plan_output(Plan *p, const char *name, Value x)
{
    record_port(p, name, x, plan_width(p, x));
}

void plan_next_pass(Plan *p)
{
    p->pass++;
}

Value tap(Plan *p, const char *name, Value x)
{
    return tap_value(p, name, x, (Axes){{plan_width(p, x)}}, 0);
}

Value tap_on_request(Plan *p, const char *name, Value x)
{
    return tap_value(p, name, x, (Axes){{plan_width(p, x)}}, READ_ONLY | ON_REQUEST);
}

Value tap_gates(Plan *p, const char *name, Value x)
{
    return tap_value(p, name, x, (Axes){{plan_width(p, x)}}, BY_HEADS);
}

Value tap_parts(Plan *p, const char *name, Value x, size_t parts, unsigned flags)
{
    return tap_value(p, name, x, (Axes){{parts, plan_width(p, x) / max_size(parts, 1)}}, flags);
}

Value tap_heads(Plan *p, const char *name, Value x, size_t heads)
{
    return tap_parts(p, name, x, heads, BY_HEADS);
}

Value tap_norm(Plan *p, const char *name)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_NORM, op);
    char full[64];
    snprintf(full, sizeof full, "%s.hook_scale", name);
    probe.points[NORM_SCALE] = add_point(p, full, (Axes){{1}}, 0);
    snprintf(full, sizeof full, "%s.hook_normalized", name);
    probe.points[NORM_NORMALIZED] = add_point(p, full, (Axes){{plan_width(p, op.norm.x)}}, 0);
    Value values[MAX_OPERANDS] = {op.out[0], op.norm.x};
    record_tap(p, &probe, (TapAccess){0}, values);
    snprintf(full, sizeof full, "%s.hook_out", name);
    return tap(p, full, values[0]);
}

/* This, the next two and tap_recurrence_out() follow the op that they look into, and return that
 * op's result. */
static Value tap_attention(Plan *p)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_ATTENTION, op);
    bool of_source = !p->out_of_memory && p->caches[op.attention.cache].group == SOURCE_GROUP;
    bool crosses = of_source && !p->in_encoder;
    unsigned flags = HEADS_FIRST | (of_source ? OVER_SOURCE : OVER_KEYS) | ON_REQUEST;
    Axes heads = {{op.attention.heads}};
    probe.points[ATTENTION_SCORES] = add_point(
        p, crosses ? "cross_attn.hook_attn_scores" : "attn.hook_attn_scores", heads, flags);
    probe.points[ATTENTION_PATTERN] =
        add_point(p, crosses ? "cross_attn.hook_pattern" : "attn.hook_pattern", heads, flags);
    Value third =
        op.kind == OP_ATTENTION ? op.attention.chosen_blocks : op.attention.rotated_queries;
    Value values[MAX_OPERANDS] = {op.out[0], op.attention.queries, third};
    record_tap(p, &probe, (TapAccess){.reads_cache = true, .cache = op.attention.cache}, values);
    return values[0];
}

static Value tap_chosen_blocks(Plan *p)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_CHOSEN_BLOCKS, op);
    probe.points[0] =
        add_point(p, "attn.hook_chosen_blocks", (Axes){{plan_width(p, op.out[0])}}, INTEGERS);
    Value values[MAX_OPERANDS] = {op.out[0]};
    record_tap(p, &probe, (TapAccess){0}, values);
    return values[0];
}

static Value tap_router(Plan *p, Value *shares)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_ROUTER, op);
    probe.points[ROUTER_SCORES] =
        add_point(p, "mlp.hook_router_scores", (Axes){{plan_width(p, op.route.logits)}}, 0);
    probe.points[ROUTER_INDICES] =
        add_point(p, "mlp.hook_expert_indices", (Axes){{op.route.routing.chosen}}, INTEGERS);
    Value values[MAX_OPERANDS] = {op.out[OUT_CHOSEN], op.out[OUT_SHARES], op.route.logits};
    record_tap(p, &probe, (TapAccess){0}, values);
    *shares = tap(p, "mlp.hook_topk_weights", values[1]);
    return values[0];
}

/* Comes before a recurrence, which is not yet recorded. Returns the index of its probe. */
static size_t tap_recurrence_in(Plan *p, const Op *op)
{
    const RecurrenceOp *r = &op->recurrence;
    Axes matrix = {{r->heads, r->key_size, r->value_size}}, vector = {{r->heads, r->value_size}};
    unsigned aside = BY_HEADS | ON_REQUEST, shown = aside | READ_ONLY;
    Probe probe = new_probe(PROBE_RECURRENCE_IN, *op);
    probe.first_head = p->n_recurrent_heads;
    p->n_recurrent_heads += r->heads;
    size_t *points = probe.points;
    points[SCAN_WRITE] = add_point(p, "linear_attn.hook_write", matrix, shown);
    if (r->rule & (RULE_ERASE_KEY | RULE_ERASE_DELTA))
        points[SCAN_ERASE] = add_point(p, "linear_attn.hook_erase", matrix, shown);
    if (r->rule & RULE_ERASE_DELTA)
        points[SCAN_DELTA] = add_point(p, "linear_attn.hook_delta", vector, aside | STEPWISE);
    points[SCAN_STATE] = add_point(p, "linear_attn.hook_state", matrix, aside | STEPWISE);
    points[SCAN_READ_STATE] = add_point(p, "linear_attn.hook_ssm_state", matrix, aside);
    points[SCAN_ATTENTION] = add_point(p, "linear_attn.hook_effective_attention",
                                       (Axes){{r->heads}}, shown | HEADS_FIRST | OVER_KEYS);
    points[SCAN_CARRIED] = add_point(p, "linear_attn.hook_carried", vector, shown);
    Value values[MAX_OPERANDS] = {r->r, r->log_decay, r->k, r->v, r->rate, r->erase_key};
    size_t index = p->n_probes;
    record_tap(p, &probe, (TapAccess){op->slot}, values);
    return index;
}

static Value tap_recurrence_out(Plan *p, size_t index)
{
    Op op = last_op(p);
    Value values[MAX_OPERANDS] = {op.out[0]};
    if (index < p->n_probes && !p->out_of_memory) {
        Probe probe = p->probes[index];
        probe.kind = PROBE_RECURRENCE_OUT;
        record_tap(p, &probe, (TapAccess){op.slot, .writes_slot = true}, values);
    }
    return tap_heads(p, "linear_attn.hook_recurrence_out", values[0], op.recurrence.heads);
}

void tap_results(Plan *p, const char *name, const Weight *matrix, const Weight *factors, Value x,
                 size_t heads, size_t key_heads)
{
    Probe probe = new_probe(PROBE_RESULTS, (Op){0});
    probe.results = (HeadResults){matrix, factors, heads, key_heads};
    probe.points[0] =
        add_point(p, name, (Axes){{heads, matrix->rows}}, BY_HEADS | READ_ONLY | ON_REQUEST);
    record_tap(p, &probe, (TapAccess){0}, (Value[MAX_OPERANDS]){x});
}

void tap_latent_heads(Plan *p, LatentInputs *x)
{
    size_t heads = x->latent_to_value->count;
    Axes key = {{heads, x->query_to_latent->columns + plan_width(p, x->rotated_k)}};
    unsigned unformed = HEADS_FIRST | READ_ONLY | ON_REQUEST;
    Op op = {OP_LATENT_ATTENTION, .attention = {.rotated_queries = x->rotated_q,
                                                x->query_to_latent,
                                                x->latent_to_value,
                                                .heads = heads}};
    Probe probe = new_probe(PROBE_LATENT_HEADS, op);
    probe.points[LATENT_Q] = add_point(p, "attn.hook_q", key, HEADS_FIRST);
    probe.points[LATENT_K] = add_point(p, "attn.hook_k", key, unformed);
    probe.points[LATENT_V] =
        add_point(p, "attn.hook_v", (Axes){{heads, x->latent_to_value->rows}}, unformed);
    Value values[MAX_OPERANDS] = {x->q, x->rotated_q, x->latent, x->rotated_k};
    record_tap(p, &probe, (TapAccess){0}, values);
    x->q = values[0];
    x->rotated_q = values[1];
}

/* ---- Ops ---- */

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

Value op_lookup(Plan *p, const Weight *table, const NgramHash *ngrams)
{
    size_t heads = ngrams ? (ngrams->longest - 1) * ngrams->heads_per_order : 1;
    return record(p, (Op){OP_LOOKUP, .lookup = {table, ngrams}}, heads * table->columns);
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

Value op_times(Plan *p, Value x, float factor)
{
    return factor == 1 ? x : record_elementwise(p, (Op){OP_TIMES, .times = {x, factor}});
}

Value op_scale_heads(Plan *p, Value x, Value factors)
{
    return record_elementwise(p, (Op){OP_SCALE_HEADS, .scale_heads = {x, factors}});
}

Value op_gather(Plan *p, const Weight *vector, Value chosen)
{
    return record_elementwise(p, (Op){OP_GATHER, .by_vector = {chosen, vector}});
}

Value op_slice(Plan *p, Value x, size_t first, size_t count)
{
    return record(p, (Op){OP_SLICE, .slice = {x, first, count}}, count);
}

Value op_repeat(Plan *p, Value x, size_t copies)
{
    size_t width = plan_width(p, x);
    return record(p, (Op){OP_SLICE, .slice = {x, 0, width}}, copies * width);
}

Value op_sum_heads(Plan *p, Value x, size_t heads)
{
    return record(p, (Op){OP_SUM_HEADS, .sum = {x, heads}}, heads);
}

Value op_sum_parts(Plan *p, Value x, size_t parts)
{
    return record(p, (Op){OP_SUM_PARTS, .sum = {x, parts}}, plan_width(p, x) / parts);
}

Value op_rms_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon)
{
    Op op = {OP_RMS_NORM, .norm = {x, norm.gain, norm.bias, heads, epsilon}};
    return record_elementwise(p, op);
}

Value op_layer_norm(Plan *p, Value x, Norm norm, size_t heads, float epsilon)
{
    Op op = {OP_LAYER_NORM, .norm = {x, norm.gain, norm.bias, heads, epsilon}};
    return record_elementwise(p, op);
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

Value op_angles(Plan *p, AnglesOp angles)
{
    return record(p, (Op){OP_ANGLES, .angles = angles}, 2 * angles.frequencies->columns);
}

Value op_rope(Plan *p, Value x, Value angles, size_t heads)
{
    return record_elementwise(p, (Op){OP_ROPE, .rope = {x, angles, heads}});
}

/* A page is freed once a window has passed it, so the caches of a group must have one window. */
static bool fits_group(const Plan *p, const Cache *cache)
{
    for (size_t i = 0; i < p->n_caches; i++)
        if (p->caches[i].group == cache->group && p->caches[i].window != cache->window)
            return false;
    return true;
}

/* Gives the sequence a cache in the current layer, and returns its index. */
static size_t add_cache(Plan *p, Cache cache, const char *keys, const char *values)
{
    while (cache.group != SOURCE_GROUP && !fits_group(p, &cache))
        cache.group++;
    cache.layer = p->layer;
    cache.names[0] = plan_name(p, "%s.%zu", keys, p->layer);
    cache.names[1] = plan_name(p, "%s.%zu", values, p->layer);
    if (cache.group != SOURCE_GROUP)
        p->n_cache_groups = max_size(p->n_cache_groups, cache.group + 1);
    p->out_of_memory |= !RESERVE(p->caches, p->cache_capacity, p->n_caches + 1);
    if (p->out_of_memory)
        return 0;
    p->caches[p->n_caches] = cache;
    return p->n_caches++;
}

static Cache cache_for(const Plan *p, Value k, Value v, size_t heads)
{
    return (Cache){heads, plan_width(p, k) / heads, plan_width(p, v) / heads,
                   .group = p->cache_group};
}

/* The write is an op of its own so that a layer can cache every token, but attend only for those
 * whose logits are wanted. */
static Cached write_cache(Plan *p, size_t cache, Value k, Value v)
{
    return (Cached){cache, record(p, (Op){OP_CACHE_WRITE, .cache_write = {k, v, cache}}, 0)};
}

Cached op_cache(Plan *p, Value k, Value v, size_t kv_heads, size_t window)
{
    Cache cache = cache_for(p, k, v, kv_heads);
    cache.window = window;
    return write_cache(p, add_cache(p, cache, "keys", "values"), k, v);
}

Cached op_cache_again(Plan *p, Cached old, Value k, Value v)
{
    return write_cache(p, old.cache, k, v);
}

Cached empty_cache(Plan *p, size_t kv_heads, size_t key_size, size_t value_size)
{
    Cache cache = {kv_heads, key_size, value_size, .group = p->cache_group};
    return (Cached){add_cache(p, cache, "keys", "values"), NO_VALUE};
}

Cached source_cache(Plan *p, size_t kv_heads, size_t key_size, size_t value_size)
{
    Cache cache = {kv_heads, key_size, value_size, .group = SOURCE_GROUP};
    return (Cached){add_cache(p, cache, "source_keys", "source_values"), NO_VALUE};
}

Value op_choose_blocks(Plan *p, Value q, Value k, size_t block_size, size_t n_chosen)
{
    Cache cache = cache_for(p, k, NO_VALUE, 1);
    cache.block_size = block_size;
    cache.block_start = p->skipped_keys;
    Cached keys = write_cache(p, add_cache(p, cache, "block_keys", "block_values"), k, NO_VALUE);
    size_t heads = plan_width(p, q) / max_size(cache.key_size, 1);
    Op op = {OP_CHOOSE_BLOCKS, .choose_blocks = {q, keys.written, keys.cache, heads}};
    record(p, op, n_chosen);
    return tap_chosen_blocks(p);
}

Value op_attend(Plan *p, Value q, Cached cached, AttentionOptions options)
{
    if (p->out_of_memory)
        return NO_VALUE;
    Op op = {OP_ATTENTION,
             .attention = {q, cached.written, options.chosen_blocks, .cache = cached.cache,
                           .heads = options.heads, .scale = options.scale,
                           .skipped_keys = p->skipped_keys, .unmasked = options.unmasked,
                           .position_bias = options.position_bias,
                           .block_size = options.block_size}};
    p->caches[cached.cache].sparse |= options.chosen_blocks != NO_VALUE;
    record(p, op, options.heads * p->caches[cached.cache].value_size);
    return tap_attention(p);
}

Value op_attention(Plan *p, Value q, Value k, Value v, size_t heads, size_t kv_heads, float scale)
{
    return op_attend(p, q, op_cache(p, k, v, kv_heads, 0), (AttentionOptions){heads, scale});
}

Value op_latent_attention(Plan *p, const LatentInputs *x, float scale)
{
    const Weight *to_value = x->latent_to_value;
    Cache cache = cache_for(p, x->latent, x->rotated_k, 1);
    cache.latent = true;
    Cached cached =
        write_cache(p, add_cache(p, cache, "latent", "rotated_keys"), x->latent, x->rotated_k);
    Op op = {OP_LATENT_ATTENTION,
             .attention = {x->q, cached.written, .rotated_queries = x->rotated_q,
                           x->query_to_latent, to_value, cached.cache, to_value->count, scale,
                           p->skipped_keys}};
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
    return op_convolve_dilated(p, name, x, taps, bias, activation, 1);
}

Value op_convolve_dilated(Plan *p, const char *name, Value x, const Weight *taps,
                          const Weight *bias, Activation activation, size_t dilation)
{
    gander_tensor window = {.rank = 2, .shape = {(taps->rows - 1) * dilation, taps->columns}};
    Op op = {OP_CONVOLVE, .convolve = {x, taps, bias, activation, dilation}};
    op.slot = add_slot_tensor(p, name, window);
    return record_elementwise(p, op);
}

void op_rwkv7_keys(Plan *p, Recurrence *x, const Weight *k_k, const Weight *k_a, size_t heads)
{
    Op op = {OP_RWKV7_KEYS, .rwkv7_keys = {x->k, x->rate, k_k, k_a, heads}};
    op.out[OUT_ERASE_KEY] = x->erase_key = plan_add_value(p, plan_width(p, x->k));
    x->k = record_elementwise(p, op);
}

Value op_recurrence(Plan *p, RecurrenceRule rule, const Recurrence *x, size_t heads,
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
