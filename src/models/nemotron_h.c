/* Nemotron-H and Nemotron 3: each layer is one block, which is Mamba-2, attention without
 * positions, an MLP, or experts. The MLPs have a squared ReLU and no gate. Experts may work in a
 * latent space that is narrower than the residual stream. (NVIDIA, 2025, arXiv:2504.03624.) */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/mamba2.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

typedef struct Mlp {
    size_t width, hidden;
    const Weight *up, *down;
} Mlp;

typedef struct Moe {
    Experts routed; /* They have no gate, and their shared expert is below. */
    size_t latent;  /* The width of their inputs and outputs. */
    Presence has_latent;
    const Weight *to_latent, *from_latent;
    Mlp shared;
} Moe;

typedef enum Kind { MAMBA, ATTENTION, MLP, MOE, KIND_COUNT } Kind;

typedef struct Layer {
    Kind kind;
    Norms norms; /* It has only the one that its kind reads through. */
    Mamba2 mamba;
    Attention attention;
    Mlp mlp;
    Moe moe;
} Layer;

typedef struct Nemotron {
    Layer each; /* The sizes and settings that every layer starts from. */
    Layer layers[];
} Nemotron;

/* `pre` and `post` name the hook points. */
static Value mlp(Plan *p, const Mlp *w, Value x, const char *pre, const char *post)
{
    Value hidden = op_activate(p, ACT_RELU_SQUARED, tap(p, pre, op_matmul(p, w->up, x)));
    return op_matmul(p, w->down, tap(p, post, hidden));
}

static Value moe(Plan *p, const Moe *w, Value x)
{
    const Experts *e = &w->routed;
    Value logits = tap(p, "mlp.hook_router_logits", op_matmul(p, e->router, x)), shares;
    Value chosen = op_route(p, logits, e->router_bias, e->routing, &shares);
    Value y = w->to_latent ? tap(p, "mlp.hook_latent", op_matmul(p, w->to_latent, x)) : x;
    y = op_activate(p, ACT_RELU_SQUARED, op_experts(p, e->up, y, chosen));
    y = tap_parts(p, "mlp.hook_expert_out", op_experts(p, e->down, y, chosen), e->routing.chosen,
                  READ_ONLY | ON_REQUEST);
    y = op_combine(p, y, shares);
    y = tap(p, "mlp.hook_routed_out", w->from_latent ? op_matmul(p, w->from_latent, y) : y);
    Value shared =
        mlp(p, &w->shared, x, "mlp.shared_expert.hook_pre", "mlp.shared_expert.hook_post");
    return op_add(p, y, tap(p, "mlp.hook_shared_out", shared));
}

static bool mixes_tokens(const Layer *w)
{
    return w->kind == MAMBA || w->kind == ATTENTION;
}

/* To hooks, a layer is one half of the usual layer. */
static Value block(Plan *p, const Layer *w, Value x)
{
    if (mixes_tokens(w)) {
        Value u = mixer_norm(p, &w->norms, x);
        u = w->kind == MAMBA ? mamba2(p, &w->mamba, u) : attention(p, &w->attention, u, NO_VALUE);
        return tap(p, "hook_resid_post", add_mixer(p, x, u));
    }
    x = tap(p, "hook_resid_mid", x);
    Value u = feed_forward_norm(p, &w->norms, x);
    u = w->kind == MLP ? mlp(p, &w->mlp, u, "mlp.hook_pre", "mlp.hook_post") : moe(p, &w->moe, u);
    return add_feed_forward(p, x, u);
}

static Value forward(Plan *p, const Network *n)
{
    const Nemotron *m = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < n->n_layers; p->layer++)
        x = block(p, &m->layers[p->layer], tap(p, "hook_resid_pre", x));
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* clang-format off */
#define NAMES(hf, gguf) {"mixer." hf ".weight", "ffn_" gguf ".weight"}
#define NORM(field) VECTOR(field, width, {"norm.weight", "attn_norm.weight"}, WEIGHT_GAIN)

#define SELF Norms
static const WeightSpec mixer_norm_rows[] = {NORM(mixer.gain)};
static const WeightSpec mlp_norm_rows[] = {NORM(feed_forward.gain)};
#undef SELF

#define SELF Mlp
static const WeightSpec mlp_rows[] = {
    MATRIX(up, ROLE_MATRIX, hidden, width, NAMES("up_proj", "up")),
    MATRIX(down, ROLE_MATRIX, width, hidden, NAMES("down_proj", "down"), WEIGHT_FAVOURED),
};
#undef SELF

#define SELF Moe
static const WeightSpec moe_rows[] = {
    MATRIX(routed.router, ROLE_UNQUANTISED, routed.count, routed.width, NAMES("gate", "gate_inp")),
    VECTOR(routed.router_bias, routed.count,
           {"mixer.gate.e_score_correction_bias", "exp_probs_b.bias"}),
    MATRIX(to_latent, ROLE_SENSITIVE, latent, routed.width,
           NAMES("fc1_latent_proj", "latent_down"), 0, WHEN(has_latent)),
    MATRIX(routed.up, ROLE_MATRIX, routed.hidden, latent, NAMES("experts.@.up_proj", "up_exps"),
           .count = SIZE(routed.count)),
    MATRIX(routed.down, ROLE_MATRIX, latent, routed.hidden,
           NAMES("experts.@.down_proj", "down_exps"), WEIGHT_FAVOURED, .count = SIZE(routed.count)),
    MATRIX(from_latent, ROLE_SENSITIVE, routed.width, latent,
           NAMES("fc2_latent_proj", "latent_up"), 0, WHEN(has_latent)),
    MATRIX(shared.up, ROLE_MATRIX, shared.hidden, routed.width,
           NAMES("shared_experts.up_proj", "up_shexp"), WEIGHT_PRECISE),
    MATRIX(shared.down, ROLE_MATRIX, routed.width, shared.hidden,
           NAMES("shared_experts.down_proj", "down_shexp"), WEIGHT_PRECISE),
};

static const Fusion stacked_experts[] = {
    {{"mixer.experts.up_proj"}, PARTS(FIELD(routed.up))},
    {{"mixer.experts.down_proj"}, PARTS(FIELD(routed.down))},
};
/* clang-format on */

static const WeightTable mixer_norm_weights = {TABLE(mixer_norm_rows)},
                         mlp_norm_weights = {TABLE(mlp_norm_rows)}, mlp_weights = {TABLE(mlp_rows)},
                         moe_weights = {TABLE(moe_rows), TABLE(stacked_experts)};

extern const Architecture nemotron_h_architecture, nemotron_h_moe_architecture;

/* A config gives the layers' kinds as a list of names, or as a string of letters. */
#define LIST_KEY "layers_block_type"
#define PATTERN_KEY "hybrid_override_pattern"

static const char *const spellings[KIND_COUNT][3] = {
    [MAMBA] = {"M", "mamba", "linear_attention"},
    [ATTENTION] = {"*", "attention", "full_attention"},
    [MLP] = {"-", "mlp"},
    [MOE] = {"E", "moe"},
};

static gander_status read_kind(const char *key, Text name, Kind *out, gander_error *err)
{
    for (*out = 0; *out < KIND_COUNT; ++*out)
        for (size_t i = 0; i < COUNT_OF(*spellings) && spellings[*out][i]; i++)
            if (text_is(name, spellings[*out][i]))
                return GANDER_OK;
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "setting %s has \"%.*s\", which gander cannot run in Nemotron-H; choose another "
                "model",
                key, TEXT_SHOWN(name));
}

/* GGUF's lists do not tell an MLP from experts, but its tensors tell every kind. A dummy that is
 * given no kinds has each of its architecture's in turn. */
static Kind unstated_kind(const Network *n, size_t layer)
{
    static const Kind dense[] = {MAMBA, ATTENTION, MLP}, sparse[] = {MAMBA, MOE, ATTENTION};
    if (n->invented)
        return (n->architecture == &nemotron_h_architecture ? dense : sparse)[layer % 3];
    return LAYER_TENSOR(n, layer, "mixer.gate.weight", "ffn_gate_inp.weight")    ? MOE
           : LAYER_TENSOR(n, layer, "mixer.up_proj.weight", "ffn_up.weight")     ? MLP
           : LAYER_TENSOR(n, layer, "mixer.o_proj.weight", "attn_output.weight") ? ATTENTION
                                                                                 : MAMBA;
}

static gander_status choose_kinds(Network *n, Nemotron *m, const char *pattern, gander_error *err)
{
    const Setting *list;
    TRY(setting_by_layer(n, NULL, LIST_KEY, &list, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Kind *kind = &m->layers[i].kind;
        if (list)
            TRY(read_kind(
                LIST_KEY,
                text_of(list->items[i].kind == SETTING_STRING ? list->items[i].string : ""), kind,
                err));
        else if (*pattern)
            TRY(read_kind(PATTERN_KEY, (Text){pattern + i, 1}, kind, err));
        else
            *kind = unstated_kind(n, i);
    }
    return GANDER_OK;
}

static bool has_kind(const Network *n, const Nemotron *m, Kind kind)
{
    for (size_t i = 0; i < n->n_layers; i++)
        if (m->layers[i].kind == kind)
            return true;
    return false;
}

/* As in transformers, the kinds decide how many layers there are. */
static gander_status configure_network(Network *n, const char *pattern, gander_error *err)
{
    const Setting *list = find_setting(n, NULL, LIST_KEY);
    n->n_layers = list && list->kind == SETTING_LIST ? list->length : strlen(pattern);
    if (n->n_layers)
        note_size(n, "block_count", n->n_layers);
    else
        TRY(count_layers(n, err));
    n->tied = is_gguf(n);
    TRY(decoder_configure(n, &transformer_ends, err));
    n->context = 4096;
    TRY(setting_count(n, "context_length", "max_position_embeddings", &n->context, err));
    /* Some GGUFs have only the first key, although every norm is an RMS norm. */
    TRY(setting_real(n, "attention.layer_norm_epsilon", "layer_norm_epsilon", &n->epsilon, err));
    return setting_positive(n, "attention.layer_norm_rms_epsilon", "layer_norm_epsilon",
                            &n->epsilon, err);
}

static gander_status refuse_variants(Network *n, gander_error *err)
{
    TRY(require_flag(n, "attention_bias", false, err));
    TRY(require_flag(n, "mlp_bias", false, err));
    TRY(require_flag(n, "use_bias", false, err));
    TRY(require_text(n, "mlp_hidden_act", "relu2", err));
    TRY(require_silu(n, "mamba_hidden_act", err));
    TRY(require_absent(n, NULL, "block_configs", "each layer its own sizes", err));
    return require_absent(n, "attention.sliding_window", "sliding_window", "attention a window",
                          err);
}

static gander_status configure_mixers(Network *n, Layer *each, gander_error *err)
{
    Attention *a = &each->attention;
    a->lacks_rope = true;
    a->head_size = is_gguf(n) ? 0 : 128;
    TRY(setting_size(n, NULL, "attention_head_dim", &a->head_size, err)); /* Early configs. */
    TRY(attention_configure(n, a, 1, err));
    note(n, "rope.scaling.finetuned", (Setting){SETTING_BOOL}); /* llama.cpp's switch for RoPE. */
    Mamba2Keys keys = {"mamba_num_heads",
                       "mamba_head_dim",
                       "ssm_state_size",
                       key_or_alias(n, "n_groups", "mamba_n_groups"),
                       key_or_alias(n, "conv_kernel", "mamba_d_conv"),
                       key_or_alias(n, "use_conv_bias", "mamba_conv_bias")};
    return mamba2_configure(n, &each->mamba, keys, err);
}

static gander_status configure_moe(Network *n, Moe *w, gander_error *err)
{
    size_t n_shared = 1;
    w->routed.routing.normalize = !is_gguf(n);
    TRY(routing_configure_sigmoid(n, &w->routed.routing, "n_group", "norm_topk_prob", err));
    TRY(experts_configure(n, &w->routed, "n_routed_experts", err));
    TRY(setting_size(n, "expert_shared_count", NULL, &n_shared, err));
    TRY(setting_count(n, "expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size",
                      &w->shared.hidden, err));
    if (find_setting(n, "moe_latent_size", "moe_latent_size"))
        TRY(setting_size(n, "moe_latent_size", "moe_latent_size", &w->latent, err));
    w->has_latent = w->latent > 0;
    w->latent = w->latent ? w->latent : n->width;
    return GANDER_OK;
}

/* GGUF has each layer's key heads and feed-forward width, with 0 where it has none. */
static gander_status size_layers(Network *n, Nemotron *m, gander_error *err)
{
    const Setting *stated;
    Setting *kv_heads, *widths;
    TRY(setting_by_layer(n, "feed_forward_length", NULL, &stated, err));
    if (!stated && has_kind(n, m, MLP))
        TRY(setting_count(n, "feed_forward_length", "intermediate_size", &m->each.mlp.hidden, err));
    TRY(note_sizes_by_layer(n, "attention.head_count_kv", &kv_heads, err));
    TRY(note_sizes_by_layer(n, "feed_forward_length", &widths, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        Kind kind = w->kind;
        *w = m->each;
        w->kind = kind;
        w->mlp = (Mlp){n->width, stated ? size_in_list(stated, i) : w->mlp.hidden};
        size_t hidden = kind == MLP ? w->mlp.hidden : kind == MOE ? w->moe.routed.hidden : 0;
        widths[i].integer = (int64_t)hidden;
        kv_heads[i].integer = kind == ATTENTION ? (int64_t)w->attention.kv_heads : 0;
    }
    return GANDER_OK;
}

static gander_status bind_layer(Network *n, Layer *w, size_t layer, gander_error *err)
{
    const WeightTable *norm = mixes_tokens(w) ? &mixer_norm_weights : &mlp_norm_weights;
    TRY(bind_block(n, norm, &w->norms, layer, err));
    switch (w->kind) {
    case MAMBA:
        return mamba2_bind(n, &w->mamba, layer, err);
    case ATTENTION:
        return bind_block(n, &attention_weights, &w->attention, layer, err);
    case MLP:
        return bind_block(n, &mlp_weights, &w->mlp, layer, err);
    default:
        TRY(bind_block(n, &moe_weights, &w->moe, layer, err));
        experts_note_use(n, &w->moe.routed);
        return GANDER_OK;
    }
}

static gander_status load(Network *n, gander_error *err)
{
    const char *pattern = "";
    TRY(refuse_variants(n, err));
    TRY(setting_text(n, NULL, PATTERN_KEY, &pattern, err));
    TRY(configure_network(n, pattern, err));
    Nemotron *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    Layer *each = &m->each;
    each->norms = (Norms){n->width, n->epsilon};
    TRY(choose_kinds(n, m, pattern, err));
    TRY(configure_mixers(n, each, err));
    if (has_kind(n, m, MOE))
        TRY(configure_moe(n, &each->moe, err));
    TRY(size_layers(n, m, err));

    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++)
        TRY(bind_layer(n, &m->layers[i], i, err));
    settle_architecture(n,
                        n->has_experts ? &nemotron_h_moe_architecture : &nemotron_h_architecture);
    attention_hash(n, &each->attention, each->mamba.heads);
    experts_hash(n, &each->moe.routed);
    HASH_SETTINGS(n, each->mamba.groups);
    return GANDER_OK;
}

/* clang-format off */
#define HF_NAMES \
    {"embed_tokens", "embeddings"}, {"model.norm", "model.norm_f"}, \
    {"self_attn.", "mixer."}, {"mamba.", "mixer."}
/* clang-format on */

static const Layout layouts[] = {
    {"Hugging Face", "backbone.layers.0.norm.weight", NAMING_HF,
     .renames = {HF_NAMES, {"model.", "backbone."}}},
    {"Hugging Face (saved again)", "model.layers.0.norm.weight", NAMING_HF, .renames = {HF_NAMES}},
    {"Hugging Face (base model)", "layers.0.norm.weight", NAMING_HF, .may_lack_head = true,
     .renames = {HF_NAMES, {"model.", ""}}},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .interleaves_rotation = true},
};

static const char defaults[] =
    "'hidden_size': 4096, 'num_attention_heads': 32, 'num_key_value_heads': 8,"
    "'intermediate_size': 21504, 'layer_norm_epsilon': 1e-5, 'mamba_num_heads': 128,"
    "'mamba_head_dim': 64, 'ssm_state_size': 128, 'n_groups': 8, 'conv_kernel': 4,"
    "'n_routed_experts': 8, 'num_experts_per_tok': 2, 'moe_intermediate_size': 7688,"
    "'moe_shared_expert_intermediate_size': 7688";

#define DUMMY_SIZES                                                                          \
    "'architectures': ['NemotronHForCausalLM'], 'num_hidden_layers': 3, 'hidden_size': 256," \
    "'num_attention_heads': 4, 'num_key_value_heads': 2, 'head_dim': 64, 'vocab_size': 320," \
    "'mamba_num_heads': 8, 'mamba_head_dim': 32, 'ssm_state_size': 32, 'n_groups': 2,"

const Architecture nemotron_h_architecture = {
    "nemotron_h",
    {{"nemotron_h", defaults}},
    TABLE(layouts),
    load,
    forward,
    "{" DUMMY_SIZES "'hybrid_override_pattern': '*M-', 'intermediate_size': 256}",
    {.temperature = 0.6f, .top_p = 0.95f},
};

const Architecture nemotron_h_moe_architecture = {
    "nemotron_h_moe",
    {{"nemotron_h", defaults}},
    TABLE(layouts),
    load,
    forward,
    "{" DUMMY_SIZES "'hybrid_override_pattern': '*ME', 'n_routed_experts': 4,"
    "'moe_intermediate_size': 64, 'moe_latent_size': 64,"
    "'moe_shared_expert_intermediate_size': 64, 'routed_scaling_factor': 1.5}",
    {.temperature = 0.6f, .top_p = 0.95f},
};
