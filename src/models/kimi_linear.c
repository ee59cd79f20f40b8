/* Kimi Linear: most layers mix tokens by Kimi delta attention (KDA), which is the gated delta rule
 * with a decay for each key channel. The rest have latent attention without positions. Its experts
 * are DeepSeek V3's. (Kimi Team, 2025, arXiv:2510.26692.) */
#include "models/blocks/decoder.h"
#include "models/blocks/latent.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>
#include <string.h>

typedef struct Kda {
    size_t width, heads, head_size, taps;
    size_t channels; /* Of all heads together. */
    float epsilon;
    const Weight *q, *k, *v, *q_taps, *k_taps, *v_taps, *beta, *o;
    const Weight *step_down, *step_up, *step_bias, *gate_down, *gate_up;
    const Weight *decay_rate, *decay_rate_by_channel; /* The rate is negative. */
    Norm q_norm, k_norm, norm;                        /* The first two have constant gains. */
} Kda;

typedef struct Layer {
    Norms norms;
    bool attends;
    Kda kda;
    Latent attention;
    FeedForward ffn;
} Layer;

typedef struct Kimi {
    Layer each; /* The sizes and settings that every layer starts from. */
    Layer layers[];
} Kimi;

static Value kda(Plan *p, const Kda *w, Value x)
{
    size_t heads = w->heads;
    Value q = tap_heads(p, "linear_attn.hook_q_pre_conv", op_matmul(p, w->q, x), heads);
    Value k = tap_heads(p, "linear_attn.hook_k_pre_conv", op_matmul(p, w->k, x), heads);
    Value v = tap_heads(p, "linear_attn.hook_v_pre_conv", op_matmul(p, w->v, x), heads);
    q = tap_heads(p, "linear_attn.hook_q", op_convolve(p, "conv_q", q, w->q_taps, NULL, ACT_SILU),
                  heads);
    k = tap_heads(p, "linear_attn.hook_k", op_convolve(p, "conv_k", k, w->k_taps, NULL, ACT_SILU),
                  heads);
    v = tap_heads(p, "linear_attn.hook_v", op_convolve(p, "conv_v", v, w->v_taps, NULL, ACT_SILU),
                  heads);

    /* x / sqrt(sum(x^2) + 1e-6) is an RMS norm, with that constant and its gain rescaled. */
    float epsilon = 1e-6f / (float)w->head_size;
    Recurrence in = {.v = v};
    in.r = tap_heads(p, "linear_attn.hook_q_normed", op_rms_norm(p, q, w->q_norm, heads, epsilon),
                     heads);
    in.k = tap_heads(p, "linear_attn.hook_k_normed", op_rms_norm(p, k, w->k_norm, heads, epsilon),
                     heads);
    Value beta = tap_gates(p, "linear_attn.hook_beta_logit", op_matmul(p, w->beta, x));
    in.rate = tap_gates(p, "linear_attn.hook_beta", op_activate(p, ACT_SIGMOID, beta));
    Value step = op_bias(p, op_matmul(p, w->step_up, op_matmul(p, w->step_down, x)), w->step_bias);
    Value log_decay = op_scale(p, op_activate(p, ACT_SOFTPLUS, step), w->decay_rate_by_channel);
    in.log_decay = tap_heads(p, "linear_attn.hook_log_decay", log_decay, heads);
    Value y = op_recurrence(p, RULE_KDA, &in, heads, heads);

    Value gate = op_matmul(p, w->gate_up, op_matmul(p, w->gate_down, x));
    gate = op_activate(p, ACT_SIGMOID, tap_heads(p, "linear_attn.hook_gate_input", gate, heads));
    y = op_multiply(p, op_rms_norm(p, y, w->norm, heads, w->epsilon), gate);
    tap_results(p, "linear_attn.hook_result", w->o, NULL, y, heads, heads);
    return op_matmul(p, w->o, y);
}

static Value forward(Plan *p, const Network *n)
{
    const Kimi *m = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value u = mixer_norm(p, &w->norms, x);
        u = w->attends ? latent_attention(p, &w->attention, u, NO_VALUE) : kda(p, &w->kda, u);
        x = add_mixer(p, x, u);
        x = add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* clang-format off */
#define SELF Kda
#define NAMES(hf, gguf) {"self_attn." hf ".weight", gguf ".weight"}
#define CONVOLVED(name, flags) \
    MATRIX(name, ROLE_MATRIX, channels, width, NAMES(#name "_proj", "attn_" #name), flags), \
    MATRIX(name##_taps, ROLE_VECTOR, channels, taps, NAMES(#name "_conv1d", "ssm_conv1d_" #name), \
           WEIGHT_INPUT_AXIS_IN_GGUF)
#define LOW_RANK(name, c) \
    MATRIX(name##_down, ROLE_SENSITIVE, head_size, width, NAMES(c "_a_proj", "ssm_" c "_a")), \
    MATRIX(name##_up, ROLE_SENSITIVE, channels, head_size, NAMES(c "_b_proj", "ssm_" c "_b"))

static const WeightSpec kda_rows[] = {
    CONVOLVED(q, WEIGHT_FAVOURED),
    CONVOLVED(k, WEIGHT_FAVOURED),
    CONVOLVED(v, WEIGHT_FAVOURED),
    MATRIX(beta, ROLE_SENSITIVE, heads, width, NAMES("b_proj", "ssm_beta")),
    LOW_RANK(step, "f"),
    VECTOR(step_bias, channels, {"self_attn.dt_bias", "ssm_dt.bias"}),
    VECTOR(decay_rate, heads, {"self_attn.A_log", "ssm_a"},
           WEIGHT_LOGARITHM | WEIGHT_BROADCAST | WEIGHT_BY_HEAD),
    LOW_RANK(gate, "g"),
    VECTOR(norm.gain, head_size, NAMES("o_norm", "ssm_norm"), WEIGHT_GAIN),
    MATRIX(o, ROLE_MATRIX, width, channels, NAMES("o_proj", "attn_output"), WEIGHT_PRECISE),
};
/* clang-format on */

static gander_status bind_kda(Network *n, Kda *w, size_t layer, gander_error *err)
{
    static const WeightTable table = {TABLE(kda_rows), .head_size = ONE}; /* For `decay_rate`. */
    size_t size = w->head_size;
    TRY(bind_block(n, &table, w, layer, err));
    if (!bind_computed(n, size, 1 / (float)size, &w->q_norm.gain) ||
        !bind_computed(n, size, 1 / sqrtf((float)size), &w->k_norm.gain))
        return FAIL_MEMORY(err);
    return bind_repeated(n, w->decay_rate, size, &w->decay_rate_by_channel, err);
}

#define LINEAR_KEY(name) "linear_attn_config." name

/* llama.cpp takes attention's heads for KDA's, so the GGUF key for those is gander's own. */
static gander_status configure_kda(Network *n, Kda *w, size_t attention_heads, gander_error *err)
{
    *w = (Kda){n->width, attention_heads, .epsilon = n->epsilon};
    TRY(setting_count(n, "kda.head_count",
                      key_or_alias(n, "linear_num_heads", LINEAR_KEY("num_heads")), &w->heads,
                      err));
    TRY(setting_count(n, "kda.head_dim", key_or_alias(n, "linear_head_dim", LINEAR_KEY("head_dim")),
                      &w->head_size, err));
    const char *taps =
        key_or_alias(n, "linear_conv_kernel_dim", LINEAR_KEY("short_conv_kernel_size"));
    TRY(setting_count(n, "ssm.conv_kernel", taps, &w->taps, err));
    w->channels = w->heads * w->head_size;
    return GANDER_OK;
}

static bool names(const Setting *item, const char *name)
{
    return item->kind == SETTING_STRING && strcmp(item->string, name) == 0;
}

/* GGUF gives a KDA layer no key heads. A config lists each layer's type, or else the layers of each
 * type, counted from 1. */
static gander_status layer_attends(const Network *n, const Setting *list, size_t layer,
                                   bool *attends, gander_error *err)
{
    if (is_gguf(n)) {
        *attends = !list || size_in_list(list, layer) > 0;
        return GANDER_OK;
    }
    const Setting *full = find_setting(n, NULL, LINEAR_KEY("full_attn_layers"));
    const Setting *linear = find_setting(n, NULL, LINEAR_KEY("kda_layers"));
    *attends = list ? names(&list->items[layer], "full_attention") : setting_lists(full, layer + 1);
    if (*attends ==
        (list ? names(&list->items[layer], "linear_attention") : setting_lists(linear, layer + 1)))
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "setting %s does not give layer %zu either KDA or full attention; " CORRECT_SETTINGS,
            list ? "layer_types" : "linear_attn_config", layer + !list);
    return GANDER_OK;
}

static gander_status configure_mixers(Network *n, Kimi *m, gander_error *err)
{
    const Setting *list;
    size_t attending = 0;
    TRY(setting_by_layer(n, "attention.head_count_kv", "layer_types", &list, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        TRY(layer_attends(n, list, i, &m->layers[i].attends, err));
        attending = m->layers[i].attends ? i : attending;
    }
    m->each.attention.lacks_rope = true;
    TRY(latent_configure(n, &m->each.attention, attending, err));
    Setting *kv_heads;
    TRY(note_sizes_by_layer(n, "attention.head_count_kv", &kv_heads, err));
    for (size_t i = 0; i < n->n_layers; i++)
        kv_heads[i].integer = m->layers[i].attends;
    return configure_kda(n, &m->each.kda, m->each.attention.heads, err);
}

static gander_status configure_experts(Network *n, Experts *w, gander_error *err)
{
    size_t n_shared = 0;
    w->biased = PRESENT;
    w->routing.normalize = true; /* GGUF has no key for it. */
    TRY(routing_configure_sigmoid(n, &w->routing, key_or_alias(n, "n_group", "num_expert_group"),
                                  key_or_alias(n, "norm_topk_prob", "moe_renormalize"), err));
    TRY(setting_size(n, NULL, "num_experts_per_token", &w->routing.chosen, err));
    TRY(experts_configure(n, w, "num_experts", err));
    TRY(setting_size(n, "expert_shared_count",
                     key_or_alias(n, "n_shared_experts", "num_shared_experts"), &n_shared, err));
    w->has_shared = n_shared > 0;
    w->shared.hidden = n_shared * w->hidden;
    return GANDER_OK;
}

/* Kimi K3 states this model_type too, but is another architecture. */
static gander_status refuse_variants(Network *n, gander_error *err)
{
    TRY(require_absent(n, NULL, "attn_res_block_size", "attention over the residual stream", err));
    TRY(require_absent(n, NULL, "routed_expert_hidden_size", "the experts a latent space", err));
    TRY(require_absent(n, NULL, key_or_alias(n, "gate_lower_bound", LINEAR_KEY("gate_lower_bound")),
                       "the decay a bound", err));
    TRY(require_flag(n, key_or_alias(n, "use_full_rank_gate", LINEAR_KEY("use_full_rank_gate")),
                     false, err));
    TRY(require_flag(n, "mla_use_output_gate", false, err));
    TRY(require_flag(n, "mla_use_nope", true, err));
    TRY(require_size(n, "moe_layer_freq", 1, err));
    return require_text(n, "moe_router_activation_func", "sigmoid", err);
}

static gander_status load(Network *n, gander_error *err)
{
    Layer start = {0};
    TRY(refuse_variants(n, err));
    TRY(transformer_configure(n, &start.norms, &start.ffn.dense, err));
    TRY(setting_count(n, "context_length", "model_max_length", &n->context, err));
    Kimi *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    Layer *each = &m->each;
    *each = start;
    TRY(configure_mixers(n, m, err));
    TRY(configure_experts(n, &each->ffn.experts, err));
    size_t n_dense = 0, n_leading = 0;
    const Setting *kinds;
    TRY(setting_size(n, "leading_dense_block_count", "first_k_dense_replace", &n_dense, err));
    TRY(setting_by_layer(n, NULL, "mlp_layer_types", &kinds, err));

    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = (Layer){each->norms, w->attends, each->kda, each->attention, each->ffn};
        TRY(bind_block(n, &rms_norms, &w->norms, i, err));
        TRY(w->attends ? bind_block(n, &latent_weights, &w->attention, i, err)
                       : bind_kda(n, &w->kda, i, err));
        bool is_dense = kinds ? !names(&kinds->items[i], "sparse")
                              : i < n_dense || layer_has_dense_weights(n, i);
        TRY(feed_forward_bind(n, &w->ffn, is_dense, i, err));
        n_leading += !n->has_experts;
    }
    note_size(n, "leading_dense_block_count", n_leading);
    latent_hash(n, &each->attention, each->kda.heads);
    experts_hash(n, &each->ffn.experts);
    return GANDER_OK;
}

/* clang-format off */
#define HF_NAMES \
    {"mlp.gate.", "block_sparse_moe.gate."}, {"mlp.experts.", "block_sparse_moe.experts."}, \
    {"mlp.shared_expert.", "block_sparse_moe.shared_experts."}, \
    {"@.gate_proj", "@.w1"}, {"@.down_proj", "@.w2"}, {"@.up_proj", "@.w3"}
/* clang-format on */

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF, .renames = {HF_NAMES}},
    {BASE_MODEL_LAYOUT(HF_NAMES)},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

const Architecture kimi_linear_architecture = {
    "kimi-linear",
    {{"kimi_linear",
      "'num_hidden_layers': 27, 'hidden_size': 2304, 'num_attention_heads': 32,"
      "'max_position_embeddings': 1048576, 'rms_norm_eps': 1e-5, 'kv_lora_rank': 512,"
      "'qk_rope_head_dim': 64, 'qk_nope_head_dim': 128, 'v_head_dim': 128, 'linear_num_heads': 32,"
      "'linear_head_dim': 128, 'linear_conv_kernel_dim': 4, 'first_k_dense_replace': 1,"
      "'num_experts': 256, 'num_experts_per_token': 8, 'n_shared_experts': 1,"
      "'moe_intermediate_size': 1024, 'routed_scaling_factor': 2.446"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['KimiLinearForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 256, 'num_attention_heads': 4, 'num_key_value_heads': 4,"
    "'kv_lora_rank': 64, 'qk_nope_head_dim': 32, 'qk_rope_head_dim': 16, 'v_head_dim': 64,"
    "'linear_attn_config': {'kda_layers': [2], 'full_attn_layers': [1], 'num_heads': 4,"
    "'head_dim': 64, 'short_conv_kernel_size': 4}, 'num_experts': 4, 'num_experts_per_token': 2,"
    "'moe_intermediate_size': 64, 'model_max_length': 4096, 'vocab_size': 320}",
    {.temperature = 0.6f, .top_p = 0.95f},
};
