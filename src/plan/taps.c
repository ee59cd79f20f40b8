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

static Value record_port(Plan *p, const char *name, Value x, size_t width)
{
    Probe probe = new_probe(PROBE_VALUE, (Op){0});
    probe.points[0] = add_point(p, name, (Axes){{width}}, 0);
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

Value tap_attention(Plan *p)
{
    Op op = last_op(p);
    Probe probe = new_probe(PROBE_ATTENTION, op);
    unsigned flags = HEADS_FIRST | OVER_KEYS | ON_REQUEST;
    Axes heads = {{op.attention.heads}};
    probe.points[ATTENTION_SCORES] = add_point(p, "attn.hook_attn_scores", heads, flags);
    probe.points[ATTENTION_PATTERN] = add_point(p, "attn.hook_pattern", heads, flags);
    Value values[MAX_OPERANDS] = {op.out[0], op.attention.queries, op.attention.rotated_queries};
    record_tap(p, &probe, (TapAccess){.reads_cache = true, .cache = op.attention.cache}, values);
    return values[0];
}

Value tap_router(Plan *p, Value *shares)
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

size_t tap_recurrence_in(Plan *p, const Op *op)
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

Value tap_recurrence_out(Plan *p, size_t index)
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
