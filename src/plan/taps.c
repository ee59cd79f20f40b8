#include "plan/taps.h"

#include "plan/ops.h"

#include <stdio.h>

/* An axis of length 0 is the last, unless it is over keys. */
typedef struct Axes {
    size_t length[3];
} Axes;

static size_t add_point(Plan *p, const char *name, Axes axes, unsigned flags)
{
    gander_point point = {
        .token = {.element = flags & INTEGERS ? GANDER_I32 : GANDER_F32},
        .layer = p->layer,
        .has_heads = flags & BY_HEADS,
        .heads_first = (flags & HEADS_FIRST) == HEADS_FIRST,
        .over_keys = flags & OVER_KEYS,
        .writable = !(flags & READ_ONLY),
        .on_request = flags & ON_REQUEST,
        .stepwise = flags & STEPWISE,
    };
    point.token.name = p->layer == NO_LAYER ? plan_name(p, "%s", name)
                                            : plan_name(p, "blocks.%zu.%s", p->layer, name);
    for (size_t i = 0; i < COUNT_OF(axes.length) && axes.length[i]; i++)
        point.token.shape[point.token.rank++] = axes.length[i];
    point.token.rank += point.over_keys;
    p->out_of_memory |= !RESERVE(p->points, p->point_capacity, p->n_points + 1);
    if (p->out_of_memory)
        return NO_POINT;
    p->points[p->n_points] = point;
    return p->n_points++;
}

static Probe new_probe(ProbeKind kind, Op subject)
{
    Probe probe = {kind, subject};
    for (size_t i = 0; i < MAX_PROBE_POINTS; i++)
        probe.points[i] = NO_POINT;
    return probe;
}

static Op last_op(const Plan *p)
{
    return p->out_of_memory ? (Op){.heads = 1} : p->ops[p->n_ops - 1];
}

static bool is_hooked(const Plan *p, const Probe *probe)
{
    for (size_t i = 0; p->hooked && i < MAX_PROBE_POINTS; i++)
        if (probe->points[i] != NO_POINT && p->hooked[probe->points[i]])
            return true;
    return false;
}

/* Replaces `values`, which end at NO_VALUE, with the tap's copies. */
static void record_tap(Plan *p, const Probe *probe, Reach reach, Value values[MAX_OPERANDS])
{
    if (!is_hooked(p, probe))
        return;
    p->out_of_memory |= !RESERVE(p->probes, p->probe_capacity, p->n_probes + 1);
    if (p->out_of_memory)
        return;
    Op op = {OP_TAP, .slot = p->n_probes, .reach = reach};
    p->probes[p->n_probes++] = *probe;
    for (size_t i = 0; i < MAX_OPERANDS && values[i]; i++) {
        op.in[i] = values[i];
        op.out[i] = values[i] = plan_add_value(p, plan_width(p, values[i]));
    }
    plan_add_op(p, &op);
}

static Value tap_value(Plan *p, const char *name, Value x, Axes axes, unsigned flags)
{
    Probe probe = new_probe(PROBE_VALUE, (Op){0});
    probe.points[0] = add_point(p, name, axes, flags);
    Value values[MAX_OPERANDS] = {x};
    record_tap(p, &probe, (Reach){0}, values);
    return values[0];
}

Value tap(Plan *p, const char *name, Value x)
{
    return tap_value(p, name, x, (Axes){{plan_width(p, x)}}, 0);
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
    Op norm = last_op(p);
    Probe probe = new_probe(PROBE_NORM, norm);
    char full[64];
    snprintf(full, sizeof full, "%s.hook_scale", name);
    probe.points[NORM_SCALE] = add_point(p, full, (Axes){{1}}, 0);
    snprintf(full, sizeof full, "%s.hook_normalized", name);
    probe.points[NORM_NORMALIZED] = add_point(p, full, (Axes){{plan_width(p, norm.in[0])}}, 0);
    Value values[MAX_OPERANDS] = {norm.out[0], norm.in[0]};
    record_tap(p, &probe, (Reach){0}, values);
    snprintf(full, sizeof full, "%s.hook_out", name);
    return tap(p, full, values[0]);
}

Value tap_attention(Plan *p)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_ATTENTION, op);
    unsigned flags = HEADS_FIRST | OVER_KEYS | ON_REQUEST;
    probe.points[ATTENTION_SCORES] =
        add_point(p, "attn.hook_attn_scores", (Axes){{op.heads}}, flags);
    probe.points[ATTENTION_PATTERN] = add_point(p, "attn.hook_pattern", (Axes){{op.heads}}, flags);
    Value values[MAX_OPERANDS] = {op.out[0], op.in[0], op.in[2]};
    record_tap(p, &probe, (Reach){REACH_READS_CACHE, op.slot, 1}, values);
    return values[0];
}

Value tap_router(Plan *p, Value *shares)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_ROUTER, op);
    probe.points[ROUTER_SCORES] =
        add_point(p, "mlp.hook_router_scores", (Axes){{plan_width(p, op.in[0])}}, 0);
    probe.points[ROUTER_INDICES] =
        add_point(p, "mlp.hook_expert_indices", (Axes){{op.routing.chosen}}, INTEGERS);
    Value values[MAX_OPERANDS] = {op.out[0], op.out[1], op.in[0]};
    record_tap(p, &probe, (Reach){0}, values);
    *shares = tap(p, "mlp.hook_topk_weights", values[1]);
    return values[0];
}

static Reach reach_state(const Plan *p, const Op *op, bool writes)
{
    return (Reach){writes ? REACH_WRITES_SLOT : REACH_READS_SLOT, op->slot, op_slot_floats(p, op)};
}

size_t tap_recurrence_in(Plan *p, const Op *op)
{
    size_t heads = op->heads, size = plan_width(p, op->in[3]) / heads;
    Axes matrix = {{heads, plan_width(p, op->in[2]) / op->key_heads, size}};
    Axes vector = {{heads, size}};
    unsigned aside = BY_HEADS | ON_REQUEST, shown = aside | READ_ONLY;
    Probe probe = new_probe(PROBE_RECURRENCE_IN, *op);
    size_t *points = probe.points;
    points[SCAN_WRITE] = add_point(p, "linear_attn.hook_write", matrix, shown);
    if (op->kind != OP_WKV6)
        points[SCAN_ERASE] = add_point(p, "linear_attn.hook_erase", matrix, shown);
    if (op->kind == OP_DELTA_RULE)
        points[SCAN_DELTA] = add_point(p, "linear_attn.hook_delta", vector, aside | STEPWISE);
    points[SCAN_STATE] = add_point(p, "linear_attn.hook_state", matrix, aside | STEPWISE);
    points[SCAN_READ_STATE] = add_point(p, "linear_attn.hook_ssm_state", matrix, aside);
    points[SCAN_ATTENTION] = add_point(p, "linear_attn.hook_effective_attention", (Axes){{heads}},
                                       shown | HEADS_FIRST | OVER_KEYS);
    points[SCAN_CARRIED] = add_point(p, "linear_attn.hook_carried", vector, shown);
    Value values[MAX_OPERANDS];
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        values[i] = op->in[i];
    size_t index = p->n_probes;
    record_tap(p, &probe, reach_state(p, op, false), values);
    return index;
}

Value tap_recurrence_out(Plan *p, size_t index)
{
    Op op = last_op(p);
    Value values[MAX_OPERANDS] = {op.out[0]};
    if (index < p->n_probes && !p->out_of_memory) {
        Probe probe = p->probes[index];
        probe.kind = PROBE_RECURRENCE_OUT;
        record_tap(p, &probe, reach_state(p, &op, true), values);
    }
    return tap_heads(p, "linear_attn.hook_recurrence_out", values[0], op.heads);
}

void tap_results(Plan *p, const char *name, const Weight *matrix, const Weight *factors, Value x,
                 size_t heads, size_t key_heads)
{
    Op product = {OP_MATMUL, .weight = {matrix, factors}, .heads = heads, .key_heads = key_heads};
    Probe probe = new_probe(PROBE_RESULTS, product);
    probe.points[0] =
        add_point(p, name, (Axes){{heads, matrix->rows}}, BY_HEADS | READ_ONLY | ON_REQUEST);
    record_tap(p, &probe, (Reach){0}, (Value[MAX_OPERANDS]){x});
}

void tap_latent_heads(Plan *p, LatentInputs *x)
{
    size_t heads = x->latent_to_value->count;
    Axes key = {{heads, x->query_to_latent->columns + plan_width(p, x->rotated_k)}};
    unsigned unformed = HEADS_FIRST | READ_ONLY | ON_REQUEST;
    Op op = {OP_LATENT_ATTENTION, .in = {x->q, x->rotated_q, x->latent, x->rotated_k},
             .weight = {x->query_to_latent, x->latent_to_value}, .heads = heads};
    Probe probe = new_probe(PROBE_LATENT_HEADS, op);
    probe.points[LATENT_Q] = add_point(p, "attn.hook_q", key, HEADS_FIRST);
    probe.points[LATENT_K] = add_point(p, "attn.hook_k", key, unformed);
    probe.points[LATENT_V] =
        add_point(p, "attn.hook_v", (Axes){{heads, x->latent_to_value->rows}}, unformed);
    record_tap(p, &probe, (Reach){0}, op.in);
    x->q = op.in[0];
    x->rotated_q = op.in[1];
}
