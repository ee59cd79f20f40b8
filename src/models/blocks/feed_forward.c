#include "models/blocks/feed_forward.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

/* `names` are those of the hook points. */
static Value gated(Plan *p, const Dense *w, Value x, const char *const names[3])
{
    Value gate = tap(p, names[0], linear(p, w->gate, x));
    gate = op_activate(p, w->uses_gelu ? ACT_GELU : ACT_SILU, gate);
    Value up = tap(p, names[1], linear(p, w->up, x));
    return linear(p, w->down, tap(p, names[2], op_multiply(p, gate, up)));
}

#define POINTS_OF(part) \
    ((const char *const[]){part ".hook_pre", part ".hook_pre_linear", part ".hook_post"})

Value dense(Plan *p, const Dense *w, Value x)
{
    return gated(p, w, x, POINTS_OF("mlp"));
}

Value routed_experts(Plan *p, const Experts *w, Value to_route, Value x)
{
    Value logits = tap(p, "mlp.hook_router_logits", op_matmul(p, w->router, to_route)), shares;
    Value chosen = op_route(p, logits, w->router_bias, w->routing, &shares);
    if (w->scales)
        shares = op_multiply(p, shares, op_gather(p, w->scales, chosen));
    Value gate = op_experts(p, w->gate, x, chosen);
    gate = op_activate(p, w->uses_gelu ? ACT_GELU : ACT_SILU, gate);
    Value hidden = op_multiply(p, gate, op_experts(p, w->up, x, chosen));
    Value parts = tap_parts(p, "mlp.hook_expert_out", op_experts(p, w->down, hidden, chosen),
                            w->routing.chosen, READ_ONLY | ON_REQUEST);
    return tap(p, "mlp.hook_routed_out", op_combine(p, parts, shares));
}

static Value experts(Plan *p, const Experts *w, Value x)
{
    Value routed = routed_experts(p, w, x, x);
    if (!w->shared.up.matrix)
        return routed;

    Value shared = gated(p, &w->shared, x, POINTS_OF("mlp.shared_expert"));
    if (w->shared_gate)
        shared =
            op_combine(p, shared, op_activate(p, ACT_SIGMOID, op_matmul(p, w->shared_gate, x)));
    return op_add(p, routed, tap(p, "mlp.hook_shared_out", shared));
}

Value feed_forward(Plan *p, const FeedForward *w, Value x)
{
    return w->is_dense ? dense(p, &w->dense, x) : experts(p, &w->experts, x);
}

/* clang-format off */
#define SELF Dense
static const WeightSpec dense_rows[] = {
    LINEAR(gate, hidden, width, "mlp.gate_proj", "ffn_gate", 0, bias),
    LINEAR(up,   hidden, width, "mlp.up_proj",   "ffn_up",   0, bias),
    LINEAR(down, width, hidden, "mlp.down_proj", "ffn_down", WEIGHT_FAVOURED, bias),
};
#undef SELF

#define SELF Experts
#define ROUTED(name, rows, columns, flags) \
    MATRIX(name, ROLE_MATRIX, rows, columns, \
           {"mlp.experts.@." #name "_proj.weight", "ffn_" #name "_exps.weight"}, flags, \
           .count = SIZE(count))
/* Every token passes through these, and they are few beside the routed experts. */
#define SHARED(name, rows, columns) \
    MATRIX(shared.name.matrix, ROLE_MATRIX, rows, columns, \
           {"mlp.shared_expert." #name "_proj.weight", "ffn_" #name "_shexp.weight"}, \
           WEIGHT_PRECISE, WHEN(has_shared))

static const WeightSpec experts_rows[] = {
    MATRIX(router, ROLE_UNQUANTISED, count, width, {"mlp.gate.weight", "ffn_gate_inp.weight"}),
    VECTOR(router_bias, count, {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
           .when = WHEN(biased)),
    ROUTED(gate, hidden, width, 0),
    ROUTED(up, hidden, width, 0),
    ROUTED(down, width, hidden, WEIGHT_FAVOURED),
    SHARED(gate, shared.hidden, width),
    SHARED(up, shared.hidden, width),
    SHARED(down, width, shared.hidden),
    {FIELD(shared_gate), ROLE_UNQUANTISED, ONE, SIZE(width),
     {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"}, .when = WHEN(gates_shared)},
};

static const Fusion experts_fusions[] = {
    {{"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"}, PARTS(FIELD(gate), FIELD(up))},
    {{"mlp.experts.down_proj"}, PARTS(FIELD(down))},
    /* MLX */
    {{"mlp.switch_mlp.gate_proj.weight"}, PARTS(FIELD(gate))},
    {{"mlp.switch_mlp.up_proj.weight"}, PARTS(FIELD(up))},
    {{"mlp.switch_mlp.down_proj.weight"}, PARTS(FIELD(down))},
};
/* clang-format on */

const WeightTable dense_weights = {TABLE(dense_rows)};
const WeightTable experts_weights = {TABLE(experts_rows), TABLE(experts_fusions)};

void experts_note_use(Network *n, const Experts *w)
{
    binding_of(w->up)->n_chosen = binding_of(w->down)->n_chosen = w->routing.chosen;
    if (w->gate)
        binding_of(w->gate)->n_chosen = w->routing.chosen;
    n->has_experts = true;
}

gander_status experts_bind(Network *n, const WeightTable *table, Experts *w, size_t layer,
                           gander_error *err)
{
    TRY(bind_block(n, table, w, layer, err));
    experts_note_use(n, w);
    return GANDER_OK;
}

gander_status feed_forward_bind(Network *n, FeedForward *w, bool is_dense, size_t layer,
                                gander_error *err)
{
    w->is_dense = is_dense;
    if (is_dense)
        return bind_block(n, &dense_weights, &w->dense, layer, err);
    return experts_bind(n, &experts_weights, &w->experts, layer, err);
}

gander_status routing_configure_sigmoid(Network *n, Routing *r, const char *groups_key,
                                        const char *normalize_key, gander_error *err)
{
    enum { GATING_SIGMOID = 2 }; /* GGUF's number. */
    size_t gating = GATING_SIGMOID;
    *r = (Routing){.groups = 1, .chosen_groups = 1, .sigmoid = true, r->normalize, .scale = 1};
    TRY(setting_size(n, "expert_gating_func", NULL, &gating, err));
    if (gating != GATING_SIGMOID)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting expert_gating_func is %zu; gander runs %s only with %d", gating,
                    n->architecture->name, GATING_SIGMOID);
    if (groups_key) {
        TRY(setting_count(n, "expert_group_count", groups_key, &r->groups, err));
        TRY(setting_count(n, "expert_group_used_count", "topk_group", &r->chosen_groups, err));
    }
    TRY(setting_flag(n, "expert_weights_norm", normalize_key, &r->normalize, err));
    return setting_positive(n, "expert_weights_scale", "routed_scaling_factor", &r->scale, err);
}

gander_status experts_configure(Network *n, Experts *w, const char *count_key, gander_error *err)
{
    enum { MOST_EXPERTS = 1 << 24 }; /* Their numbers are held in floats. */
    Routing *routing = &w->routing;
    w->width = n->width;
    static const char *const aliases[] = {"num_local_experts", "num_experts"};
    /* transformers saves some counts under these keys. */
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (!config_states(n, count_key) && config_states(n, aliases[i]))
            count_key = aliases[i];
    TRY(setting_count(n, "expert_count", count_key, &w->count, err));
    TRY(setting_count(n, "expert_used_count", "num_experts_per_tok", &routing->chosen, err));
    TRY(setting_count(n, "expert_feed_forward_length", "moe_intermediate_size", &w->hidden, err));
    if (w->count > MOST_EXPERTS || w->count % routing->groups ||
        routing->chosen_groups > routing->groups ||
        routing->chosen > w->count / routing->groups * routing->chosen_groups)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "a router cannot choose %zu of %zu experts from %zu of %zu groups; " CORRECT_SETTINGS,
            routing->chosen, w->count, routing->chosen_groups, routing->groups);
    return GANDER_OK;
}

void experts_hash(Network *n, const Experts *w)
{
    const Routing *r = &w->routing;
    if (r->chosen)
        HASH_SETTINGS(n, r->chosen, r->groups, r->chosen_groups, r->sigmoid, r->normalize,
                      coarse(r->scale));
}

bool layer_has_dense_weights(const Network *n, size_t layer)
{
    return LAYER_TENSOR(n, layer, "mlp.up_proj.weight", "ffn_up.weight");
}

gander_status experts_configure_qwen(Network *n, Experts *w, gander_error *err)
{
    w->routing = (Routing){.groups = 1, .chosen_groups = 1, .normalize = true, .scale = 1};
    TRY(experts_configure(n, w, "num_experts", err));
    return setting_flag(n, "expert_weights_norm", "norm_topk_prob", &w->routing.normalize, err);
}

gander_status feed_forward_bind_qwen(Network *n, FeedForward *w, size_t layer, gander_error *err)
{
    size_t step = 1;
    TRY(setting_count(n, NULL, "decoder_sparse_step", &step, err));
    bool is_dense = (layer + 1) % step ||
                    setting_lists(find_setting(n, NULL, "mlp_only_layers"), layer) ||
                    layer_has_dense_weights(n, layer);
    return feed_forward_bind(n, w, is_dense, layer, err);
}
