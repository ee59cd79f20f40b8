#include "models/blocks/feed_forward.h"

#include "models/binding.h"
#include "models/blocks/linear.h"
#include "models/settings.h"

typedef struct Dense {
    Linear gate, up, down;
} Dense;

/* `names` are those of the hook points. */
static Value gated(Plan *p, const Dense *w, Value x, const char *const names[3])
{
    Value gate = op_activate(p, ACT_SILU, tap(p, names[0], linear(p, w->gate, x)));
    Value up = tap(p, names[1], linear(p, w->up, x));
    return linear(p, w->down, tap(p, names[2], op_multiply(p, gate, up)));
}

#define POINTS_OF(part) \
    ((const char *const[]){part ".hook_pre", part ".hook_pre_linear", part ".hook_post"})

static Value dense(Plan *p, Scope *s, const void *weights, Value x)
{
    (void)s;
    return gated(p, weights, x, POINTS_OF("mlp"));
}

/* clang-format off */
#define FIELD(name) offsetof(Dense, name)
static const WeightSpec dense_weights[] = {
    LINEAR(gate, DIM_FFN, DIM_WIDTH, "mlp.gate_proj", "ffn_gate", 0, HAS_FFN_BIAS),
    LINEAR(up,   DIM_FFN, DIM_WIDTH, "mlp.up_proj",   "ffn_up",   0, HAS_FFN_BIAS),
    LINEAR(down, DIM_WIDTH, DIM_FFN, "mlp.down_proj", "ffn_down", WEIGHT_FAVOURED, HAS_FFN_BIAS),
};
#undef FIELD
/* clang-format on */

const Block dense_block = {sizeof(Dense), TABLE(dense_weights), .record = dense};

typedef struct Experts {
    const Weight *router, *router_bias, *gate, *up, *down;
    Dense shared;
    const Weight *shared_gate;
} Experts;

static Value experts(Plan *p, Scope *s, const void *weights, Value x)
{
    const Experts *w = weights;
    Value logits = tap(p, "mlp.hook_router_logits", op_matmul(p, w->router, x)), shares;
    Value chosen = op_route(p, logits, w->router_bias, s->network->routing, &shares);
    Value gate = op_activate(p, ACT_SILU, op_experts(p, w->gate, x, chosen));
    Value hidden = op_multiply(p, gate, op_experts(p, w->up, x, chosen));
    Value parts = tap_parts(p, "mlp.hook_expert_out", op_experts(p, w->down, hidden, chosen),
                            s->network->routing.chosen, READ_ONLY | ON_REQUEST);
    Value routed = tap(p, "mlp.hook_routed_out", op_combine(p, parts, shares));
    if (!w->shared.up.matrix)
        return routed;

    Value shared = gated(p, &w->shared, x, POINTS_OF("mlp.shared_expert"));
    if (w->shared_gate)
        shared =
            op_combine(p, shared, op_activate(p, ACT_SIGMOID, op_matmul(p, w->shared_gate, x)));
    return op_add(p, routed, tap(p, "mlp.hook_shared_out", shared));
}

/* clang-format off */
#define FIELD(name) offsetof(Experts, name)
#define ROUTED(name, rows, columns, flags) \
    {FIELD(name), ROLE_MATRIX, rows, columns, \
     {"mlp.experts.@." #name "_proj.weight", "ffn_" #name "_exps.weight"}, flags, \
     .count = DIM_EXPERTS}
/* Every token passes through these, and they are few beside the routed experts. */
#define SHARED(name, rows, columns) \
    {FIELD(shared.name.matrix), ROLE_MATRIX, rows, columns, \
     {"mlp.shared_expert." #name "_proj.weight", "ffn_" #name "_shexp.weight"}, \
     WEIGHT_PRECISE, HAS_SHARED_EXPERT}

static const WeightSpec experts_weights[] = {
    {FIELD(router), ROLE_ROUTER, DIM_EXPERTS, DIM_WIDTH, {"mlp.gate.weight", "ffn_gate_inp.weight"}},
    {FIELD(router_bias), ROLE_VECTOR, DIM_EXPERTS, DIM_ONE,
     {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"}, .features = HAS_ROUTER_BIAS},
    ROUTED(gate, DIM_EXPERT_FFN, DIM_WIDTH, 0),
    ROUTED(up, DIM_EXPERT_FFN, DIM_WIDTH, 0),
    ROUTED(down, DIM_WIDTH, DIM_EXPERT_FFN, WEIGHT_FAVOURED),
    SHARED(gate, DIM_SHARED_FFN, DIM_WIDTH),
    SHARED(up, DIM_SHARED_FFN, DIM_WIDTH),
    SHARED(down, DIM_WIDTH, DIM_SHARED_FFN),
    {FIELD(shared_gate), ROLE_ROUTER, DIM_ONE, DIM_WIDTH,
     {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"}, .features = HAS_SHARED_GATE},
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

const Block experts_block = {sizeof(Experts), TABLE(experts_weights), TABLE(experts_fusions),
                             experts};

gander_status experts_configure(Network *n, const char *count_key, gander_error *err)
{
    enum { MOST_EXPERTS = 1 << 24 }; /* Their numbers travel as floats. */
    Routing *routing = &n->routing;
    size_t *count = &n->dims[DIM_EXPERTS];
    static const char *const aliases[] = {"num_local_experts", "num_experts"};
    for (size_t i = 0; i < COUNT_OF(aliases); i++) /* transformers saves some under these. */
        if (!config_states(n, count_key) && config_states(n, aliases[i]))
            count_key = aliases[i];
    TRY(setting_count(n, "expert_count", count_key, count, err));
    TRY(setting_count(n, "expert_used_count", "num_experts_per_tok", &routing->chosen, err));
    TRY(setting_count(n, "expert_feed_forward_length", "moe_intermediate_size",
                      &n->dims[DIM_EXPERT_FFN], err));
    if (*count > MOST_EXPERTS || *count % routing->groups ||
        routing->chosen_groups > routing->groups ||
        routing->chosen > *count / routing->groups * routing->chosen_groups)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "a router cannot choose %zu of %zu experts from %zu of %zu groups; " CORRECT_SETTINGS,
            routing->chosen, *count, routing->chosen_groups, routing->groups);
    return GANDER_OK;
}

bool layer_has_dense_weights(const Network *n, size_t layer)
{
    return LAYER_TENSOR(n, layer, "mlp.up_proj.weight", "ffn_up.weight");
}

gander_status experts_configure_qwen(Network *n, gander_error *err)
{
    size_t step = 1;
    n->routing = (Routing){.groups = 1, .chosen_groups = 1, .normalize = true, .scale = 1};
    TRY(experts_configure(n, "num_experts", err));
    TRY(setting_flag(n, "expert_weights_norm", "norm_topk_prob", &n->routing.normalize, err));
    TRY(setting_count(n, NULL, "decoder_sparse_step", &step, err));
    for (size_t i = 0; i < n->n_layers; i++)
        if ((i + 1) % step || setting_lists(find_setting(n, NULL, "mlp_only_layers"), i) ||
            layer_has_dense_weights(n, i))
            n->layers[i].feed_forward.block = &dense_block;
    return GANDER_OK;
}
